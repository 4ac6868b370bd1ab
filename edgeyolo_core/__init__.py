"""Object detection without ROS: `Detector("model.onnx")(bgr_image)`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgeyolo_core.common.errors import BadFrame, UserError
    from edgeyolo_core.inference.detector import Detector
    from edgeyolo_core.inference.pipeline.pipeline import Pipeline, PipelineResult
    from edgeyolo_core.localization.camera_model import CameraModel
    from edgeyolo_core.localization.pose import Pose
    from edgeyolo_core.localization.single_frame import locate_in_depth, locate_on_ground
    from edgeyolo_core.streams.frames import Frame, FrameSource
    from edgeyolo_core.streams.sources import open_source
    from edgeyolo_core.structures.detections import Detection, Detections
    from edgeyolo_core.structures.detections_3d import Detection3D, Detections3D
    from edgeyolo_core.tracking.tracker import Tracker
    from edgeyolo_core.visualization.annotation import annotate

__all__ = [
    "BadFrame",
    "CameraModel",
    "Detection",
    "Detection3D",
    "Detections",
    "Detections3D",
    "Detector",
    "Frame",
    "FrameSource",
    "Pipeline",
    "PipelineResult",
    "Pose",
    "Tracker",
    "UserError",
    "annotate",
    "locate_in_depth",
    "locate_on_ground",
    "open_source",
]

# Imported lazily, so that `edgeyolo --help` and a node's signal handlers need not wait for OpenCV and ONNX.
_MODULES = {
    "BadFrame": "common.errors",
    "CameraModel": "localization.camera_model",
    "Detection": "structures.detections",
    "Detection3D": "structures.detections_3d",
    "Detections": "structures.detections",
    "Detections3D": "structures.detections_3d",
    "Detector": "inference.detector",
    "Frame": "streams.frames",
    "FrameSource": "streams.frames",
    "Pipeline": "inference.pipeline.pipeline",
    "PipelineResult": "inference.pipeline.pipeline",
    "Pose": "localization.pose",
    "Tracker": "tracking.tracker",
    "UserError": "common.errors",
    "annotate": "visualization.annotation",
    "locate_in_depth": "localization.single_frame",
    "locate_on_ground": "localization.single_frame",
    "open_source": "streams.sources",
}

# A type checker that sees a module's `__getattr__` accepts any name, even a misspelled one.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"edgeyolo_core.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
