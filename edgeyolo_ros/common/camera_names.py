"""The detector node's `cameras` parameter, which the `build` verb also reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from edgeyolo_core.common.detector_settings import MAX_BATCH
from edgeyolo_core.common.settings import NAME_LIST, Constraint, Settings, define_setting
from edgeyolo_core.ros_messages.fields import is_ros_name


def _normalize_namespaces(value: Any) -> tuple[str, ...]:
    return tuple(name.rstrip("/") for name in NAME_LIST.normalize(value))


def _is_namespace_list(value: Any) -> bool:
    if not NAME_LIST.accepts(value):
        return False
    namespaces = _normalize_namespaces(value)
    return len(namespaces) <= MAX_BATCH and all(map(is_ros_name, namespaces))


_NAMESPACE_LIST = Constraint(
    f"a list of up to {MAX_BATCH} namespaces, such as [front, /rover/rear]",
    _is_namespace_list,
    _normalize_namespaces,
)


@dataclass(frozen=True)
class CameraNamespaceSettings(Settings):
    """The topic namespaces of the cameras that one detector serves."""

    cameras: tuple[str, ...] = define_setting(
        (), _NAMESPACE_LIST, "A namespace for each camera's topics; empty for one camera."
    )

    @property
    def namespaces(self) -> tuple[str, ...]:
        """One namespace per camera. The single default camera has the empty namespace."""
        return self.cameras or ("",)
