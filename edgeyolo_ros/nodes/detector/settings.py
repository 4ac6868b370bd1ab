"""The detector node's parameters."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

from edgeyolo_core.common.detector_settings import BackendSettings, IntervalSettings, MaskSettings, PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import BOOLEAN, STRING, Settings, define_setting
from edgeyolo_core.model_zoo.registry import STARTER
from edgeyolo_core.tracking.tracker import TrackingSettings
from edgeyolo_ros.common.camera_names import CameraNamespaceSettings
from edgeyolo_ros.nodes.common.image_subscriber import ImageInputSettings
from edgeyolo_ros.nodes.common.source_settings import SourceSettings
from edgeyolo_ros.nodes.detector.annotated_image_publisher import JpegSettings
from edgeyolo_ros.nodes.detector.camera_channel import RateLimitSettings


@dataclass(frozen=True)
class ModelSettings(Settings):
    """The parameter that selects the model."""

    model: str = define_setting(STARTER, STRING, "Path of a model file, or the name of a model in the model zoo.")


@dataclass(frozen=True)
class TileSkippingSettings(Settings):
    """The parameter that selects which tiles of a frame run."""

    skip_tiles: bool = define_setting(
        True, BOOLEAN, "Skip the tiles that are empty and unchanged; if false, every tile runs in every frame."
    )


@dataclass(frozen=True)
class LifecycleSettings(Settings):
    """The parameter that selects how the node is activated."""

    autostart: bool = define_setting(
        True, BOOLEAN, "Configure and activate the node at startup; if false, a lifecycle manager must do so."
    )


# In the order of the parameters of `DetectorNode._apply_settings`.
DYNAMIC_SETTINGS = (ModelSettings, PostprocessSettings, RateLimitSettings, JpegSettings)
ALL_SETTINGS = (
    *DYNAMIC_SETTINGS,
    BackendSettings,
    TileSkippingSettings,
    TrackingSettings,
    IntervalSettings,
    MaskSettings,
    CameraNamespaceSettings,
    ImageInputSettings,
    SourceSettings,
    LifecycleSettings,
)


def validate_camera_topics(
    camera_settings: CameraNamespaceSettings, input_settings: ImageInputSettings, node_namespace: str
) -> None:
    """Raise `UserError` if two cameras of the node in `node_namespace` would have the same topics."""
    namespaces = [posixpath.join(node_namespace, name) for name in camera_settings.cameras]
    if duplicates := [namespace for namespace in namespaces if namespaces.count(namespace) > 1]:
        raise UserError(f"cameras contains {duplicates[0]} twice. Use a different namespace for each camera.")
    if camera_settings.cameras and input_settings.image_topic.startswith("/"):
        raise UserError(
            f"image_topic is {input_settings.image_topic}, but must be relative when `cameras` is set. Remove the "
            "leading /."
        )
