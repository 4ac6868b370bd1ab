"""The parameters with which the camera node and the detector capture frames."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import (
    BOOLEAN,
    STRING,
    Constraint,
    Settings,
    define_setting,
    require_choice,
    require_number,
)
from edgeyolo_ros.nodes.common.image_subscriber import RELIABILITY_POLICIES

_DEFAULT_FRAME_ID = "camera_optical_frame"


def _list_entries(value: Any) -> Sequence[Any]:
    return [value] if STRING.accepts(value) or not hasattr(value, "__iter__") else list(value)


PER_CAMERA = Constraint(
    "a string, or a list with one for each of `cameras`",
    lambda value: all(map(STRING.accepts, _list_entries(value))),
    lambda value: tuple(map(str, _list_entries(value))),
)


class CameraSource(NamedTuple):
    """One camera's values of the `SourceSettings` fields with the same names."""

    source: str
    bag_topic: str
    frame_id: str
    calibration: str
    rate_hz: float
    loop: bool
    reliability: str


@dataclass(frozen=True)
class SourceSettings(Settings):
    """Parameters of the frame sources that a node captures."""

    source: tuple[str, ...] = define_setting(
        "",
        PER_CAMERA,
        "What to capture: an image file, directory, video, bag, webcam index, URL, csi://0 or GStreamer pipeline.",
    )
    bag_topic: tuple[str, ...] = define_setting(
        "", PER_CAMERA, "Image topic to play, if the source is a bag with several."
    )
    rate_hz: float = define_setting(
        0.0, require_number(0, 1000), "Frame rate of the source; 0 uses its own, and 10 for image files."
    )
    loop: bool = define_setting(True, BOOLEAN, "Restart at the end of the source; if false, the node exits there.")
    frame_id: tuple[str, ...] = define_setting(
        _DEFAULT_FRAME_ID, PER_CAMERA, "frame_id of the source's frames; with `cameras`, NAMESPACE_optical_frame."
    )
    calibration: tuple[str, ...] = define_setting(
        "",
        PER_CAMERA,
        "Path of a camera_calibration YAML file with the source's intrinsics; if empty, CameraInfo is uncalibrated.",
    )
    reliability: str = define_setting(
        "reliable",
        require_choice(*RELIABILITY_POLICIES),
        "Reliability QoS of the source's image, image/compressed and camera_info.",
    )

    def split_by_camera(self, namespaces: Sequence[str]) -> list[CameraSource | None]:
        """Return the source of the camera in each of `namespaces`, or None for a camera without one.

        Raises:
            UserError: A parameter that is set has another number of entries than `namespaces`.
        """
        frame_ids = self.frame_id
        if frame_ids == (_DEFAULT_FRAME_ID,):
            frame_ids = tuple(f"{name.strip('/').replace('/', '_') or 'camera'}_optical_frame" for name in namespaces)
        fields = {
            "source": self.source,
            "bag_topic": self.bag_topic,
            "frame_id": frame_ids,
            "calibration": self.calibration,
        }
        for name, entries in fields.items():
            if any(entries) and len(entries) != len(namespaces):
                raise UserError(
                    f"{name} has {len(entries)} value(s), but the node has {len(namespaces)} camera(s). Give one value "
                    "for each namespace in the detector's `cameras`, or '' for a camera that has none."
                )
        columns = [entries if any(entries) else [""] * len(namespaces) for entries in fields.values()]
        return [
            CameraSource(source, bag_topic, frame_id, calibration, self.rate_hz, self.loop, self.reliability)
            if source
            else None
            for source, bag_topic, frame_id, calibration in zip(*columns)
        ]
