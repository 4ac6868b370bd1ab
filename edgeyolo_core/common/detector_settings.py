"""The settings of a detector. Each default, description and limit is defined here, once."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Mapping

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import (
    BOOLEAN,
    MAX_INPUT_SIDE,
    NAME_LIST,
    SIZE_OR_AUTO,
    STRING,
    Constraint,
    Settings,
    define_setting,
    require_choice,
    require_integer,
    require_number,
)

NO_DLA = -1
MODEL_TILE = -1
MAX_BATCH = 32
MAX_DETECT_INTERVAL = 30
TILE_BATCH = 4
DETECTIONS_PER_IMAGE = 300
PRECISIONS = ("fp32", "fp16", "int8")
NMS_KINDS = ("iou", "diou", "none")

_MIN_TILE_SIZE = 32
TILE_SIZE = Constraint(
    f"0, or an integer from {_MIN_TILE_SIZE} to {MAX_INPUT_SIDE}",
    lambda value: require_integer(0, MAX_INPUT_SIDE).accepts(value) and (value == 0 or value >= _MIN_TILE_SIZE),
    int,
)
TILE_SIZE_OR_MODEL = Constraint(
    f"{MODEL_TILE}, {TILE_SIZE.description}",
    lambda value: require_integer(MODEL_TILE, MODEL_TILE).accepts(value) or TILE_SIZE.accepts(value),
    int,
)
_SCORE = require_number(0, 1)


def _parse_class_threshold(item: Any) -> tuple[str, float]:
    """Return the class name and the score of `item`, which is "NAME=SCORE" or a pair. Raise `UserError` if invalid."""
    name, score = item if isinstance(item, (tuple, list)) and len(item) == 2 else ("", "")
    if isinstance(item, str):
        # A class name may contain "=", but a number cannot.
        name, _, score = map(str.strip, item.rpartition("="))
        with suppress(ValueError):
            score = float(score)
    if name == "":
        raise UserError(f"class_thresholds contains {item!r}, but each item must be NAME=SCORE, such as cone=0.4.")
    if not _SCORE.accepts(score):
        raise UserError(f"class_thresholds sets {name!r} to {score!r}, but a score must be {_SCORE.description}.")
    return str(name), float(score)


def _normalize_class_thresholds(value: Any) -> tuple[tuple[str, float], ...]:
    items = value.items() if isinstance(value, Mapping) else [value] if isinstance(value, str) else value
    scores_by_name: dict[str, float] = {}
    # ROS cannot infer the type of an empty list, so users write [""].
    for name, score in (_parse_class_threshold(item) for item in items if item != ""):
        if name in scores_by_name:
            raise UserError(f"class_thresholds sets {name!r} twice. Remove one of the items.")
        scores_by_name[name] = score
    return tuple(scores_by_name.items())


_CLASS_THRESHOLDS = Constraint(
    'a list of NAME=SCORE, such as ["cone=0.4", "traffic light=0.6"]',
    lambda value: hasattr(value, "__iter__"),
    _normalize_class_thresholds,
)


@dataclass(frozen=True)
class PostprocessSettings(Settings):
    """Confidence thresholds, class filter and NMS. They can be replaced between any two frames."""

    association_score: ClassVar[float] = 1.0
    """From this score, a box below its threshold is kept too. The subclass for a tracker's input lowers it."""

    score_threshold: float = define_setting(
        0.25, _SCORE, "Confidence threshold: detections with a lower score are discarded."
    )
    nms_iou: float = define_setting(
        0.5, require_number(0, 1), "NMS threshold: of two boxes with a higher IoU, the lower-scoring one is suppressed."
    )
    agnostic_nms: bool = define_setting(
        False, BOOLEAN, "Class-agnostic NMS: boxes of different classes suppress each other."
    )
    classes: tuple[str, ...] = define_setting((), NAME_LIST, "Names of the classes to report; all classes if empty.")
    max_detections: int = define_setting(
        0,
        require_integer(0, 100_000),
        f"Maximum detections per frame; 0 is {DETECTIONS_PER_IMAGE}, plus {DETECTIONS_PER_IMAGE} per tile.",
    )
    nms_kind: str = define_setting(
        "auto",
        require_choice("auto", *NMS_KINDS),
        "NMS overlap metric: diou subtracts a center-distance penalty, none disables NMS; auto is the model's.",
    )
    class_thresholds: tuple[tuple[str, float], ...] = define_setting(
        (), _CLASS_THRESHOLDS, "Confidence thresholds by class, as NAME=SCORE; other classes use score_threshold."
    )

    def resolve_max_detections(self, image_count: int = 1) -> int:
        """Return the limit for a frame that runs as `image_count` images: itself and its tiles."""
        return self.max_detections or DETECTIONS_PER_IMAGE * image_count

    def resolve_nms_kind(self, model_nms_kind: str) -> PostprocessSettings:
        """Return these settings with `nms_kind="auto"` replaced by `model_nms_kind`.

        An NMS-free model still gets IoU NMS if `agnostic_nms` is set.
        """
        if self.nms_kind != "auto":
            return self
        if self.agnostic_nms and model_nms_kind == "none":
            return replace(self, nms_kind="iou")
        return replace(self, nms_kind=model_nms_kind)


class TrackerInputSettings(PostprocessSettings):
    """Post-processing that also keeps the low-confidence boxes that continue tracks."""

    association_score = 0.1


@dataclass(frozen=True)
class IntervalSettings(Settings):
    """The parameter that selects the frames on which the network runs."""

    detect_interval: int = define_setting(
        1,
        require_integer(1, MAX_DETECT_INTERVAL),
        "Run the network on every Nth frame, and carry its boxes through the others by optical flow.",
    )


_MASK = Constraint(
    "a file or polygons, or a list with one of these for each camera",
    lambda value: hasattr(value, "__iter__"),
    lambda value: value if isinstance(value, str) else tuple(value),
)


@dataclass(frozen=True)
class MaskSettings(Settings):
    """The parameter that excludes regions of each camera's frames."""

    mask: str | tuple[Any, ...] = define_setting(
        "",
        _MASK,
        "Regions to exclude: an image in which they are black, a LabelMe file, or polygons such as 0,0.8,1,0.8,0.5,1.",
    )


@dataclass(frozen=True)
class BackendSettings(Settings):
    """Backend, precision, input size, tiling and batching. They are fixed for the lifetime of a detector."""

    backend: str = define_setting(
        "auto",
        require_choice("auto", "tensorrt", "openvino", "onnxruntime"),
        "Inference backend; auto selects the fastest that is installed.",
    )
    precision: str = define_setting(
        "auto",
        require_choice("auto", *PRECISIONS),
        "auto is the model file's, but TensorRT runs an fp32 file in fp16, or in int8 with calibration_images.",
    )
    input_size: str = define_setting(
        "auto", SIZE_OR_AUTO, "Network input size; auto is the model's, reduced to the camera's aspect ratio."
    )
    tile: int = define_setting(
        MODEL_TILE,
        TILE_SIZE_OR_MODEL,
        "Nominal long side, in pixels, of overlapping tiles for small objects; -1 is the model's, and 0 is off.",
    )
    tile_overlap: float = define_setting(
        0.2, require_number(0.05, 0.5), "Minimum overlap of adjacent tiles, as a fraction of the nominal tile size."
    )
    batch: int = define_setting(
        0,
        require_integer(0, MAX_BATCH),
        f"Inference batch size; 0 is {TILE_BATCH} with tiling, and otherwise the number of cameras.",
    )
    threads: int = define_setting(
        0, require_integer(0, 1024), "Thread count of a CPU backend; 0 uses all available cores."
    )
    dla_core: int = define_setting(NO_DLA, require_integer(NO_DLA, 7), "Index of the Jetson DLA core; -1 is the GPU.")
    calibration_images: str = define_setting(
        "", STRING, "Directory of images on which TensorRT calibrates an fp32 model for int8."
    )
    fallback_tile: int = define_setting(
        0, TILE_SIZE, "The tile size that tile=-1 selects if the model was not trained for tiles."
    )

    def resolve_tile(self, model_tile: int) -> BackendSettings:
        """Return these settings with `tile=-1` replaced by `model_tile`, or by `fallback_tile` if that is 0."""
        return replace(self, tile=model_tile or self.fallback_tile) if self.tile == MODEL_TILE else self

    def resolve_batch_size(self, camera_count: int) -> BackendSettings:
        """Return these settings with `batch=0` replaced by the default for `camera_count` cameras."""
        default_batch_size = TILE_BATCH if self.tile > 0 else min(camera_count, MAX_BATCH)
        return replace(self, batch=self.batch or default_batch_size)
