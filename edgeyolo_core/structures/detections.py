"""The 2D detections of one frame."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import repeat
from typing import Any, Iterator, List, overload

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.structures.frame_mask import FrameMask
from edgeyolo_core.structures.parallel_arrays import ArrayRecord, ParallelArrays, format_vector

_ONE_IMAGE_HINT = "Pass the detector's result for one image."


class ClassNames(List[str]):
    """A list of class names whose `==` and `!=` with one name give a boolean mask, as those of an array do."""

    @overload
    def __eq__(self, other: str) -> np.ndarray: ...  # type: ignore[overload-overlap]

    @overload
    def __eq__(self, other: object) -> bool: ...

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.frombuffer(bytearray([name == other for name in self]), bool)
        return super().__eq__(other)

    @overload
    def __ne__(self, other: str) -> np.ndarray: ...  # type: ignore[overload-overlap]

    @overload
    def __ne__(self, other: object) -> bool: ...

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(eq=False, repr=False)
class Detection(ArrayRecord):
    """One row of `Detections`. `xyxy` is a (4,) view of its array, and the other values have built-in types."""

    __slots__ = ("class_id", "name", "score", "track_id", "xyxy")

    name: str
    score: float
    xyxy: np.ndarray
    class_id: int
    track_id: int | None

    def __repr__(self) -> str:
        track = "" if self.track_id is None else f", track_id={self.track_id}"
        return f"Detection(name={self.name!r}, score={self.score:.2f}, xyxy={format_vector(self.xyxy, 1)}{track})"


@dataclass(frozen=True, eq=False, repr=False)
class Detections(ParallelArrays[Detection]):
    """The objects in one frame as parallel arrays, in descending order of score.

    Iteration and an integer index give a `Detection`. A slice, a boolean mask or a list of indices gives `Detections`.

    Attributes:
        xyxy: (n, 4) float32 bounding boxes: left, top, right and bottom in source pixels, clipped to the image.
        score: (n,) confidences from 0 to 1.
        class_id: (n,) indices into `classes`.
        classes: All of the model's class names.
        track_id: (n,) track IDs, or None without tracking.
        saturated: Every candidate that the model can return passed the score threshold, so objects with lower scores
            may be missing.
        truncated: `max_detections` discarded the detections with the lowest scores.
        flow_variance: None if the network ran on this frame. If optical flow carried the boxes from an earlier frame,
            the (n,) variances in square pixels that this has added to their centers, on each axis.
        image_wh: The size of the image that `xyxy` refers to, or None if it is unknown.
        excluded_regions: The mask that was applied to the frame, or None.
    """

    _COLUMN_NAMES = ("xyxy", "score", "class_id", "track_id", "flow_variance")
    _FLAG_NAMES = ("saturated", "truncated", "carried")

    xyxy: np.ndarray
    score: np.ndarray
    class_id: np.ndarray
    classes: tuple[str, ...]
    track_id: np.ndarray | None = None
    saturated: bool = False
    truncated: bool = False
    flow_variance: np.ndarray | None = None
    image_wh: tuple[int, int] | None = None
    excluded_regions: FrameMask | None = None

    def __len__(self) -> int:
        return len(self.score)

    def __iter__(self) -> Iterator[Detection]:
        class_ids = self.class_id.tolist()
        names = map(self.classes.__getitem__, class_ids)
        track_ids = repeat(None) if self.track_id is None else self.track_id.tolist()
        return map(Detection, names, self.score.tolist(), self.xyxy, class_ids, track_ids)

    def _get_row(self, index: int) -> Detection:
        class_id = self.class_id.item(index)
        track_id = None if self.track_id is None else self.track_id.item(index)
        return Detection(self.classes[class_id], self.score.item(index), self.xyxy[index], class_id, track_id)

    @property
    def carried(self) -> bool:
        """Whether the boxes were carried from an earlier frame by optical flow, rather than detected in this one."""
        return self.flow_variance is not None

    @property
    def names(self) -> ClassNames:
        """The class name of each detection, as a list. `names == "person"` is a mask."""
        classes = self.classes
        return ClassNames([classes[index] for index in self.class_id.tolist()])

    def iter_rows(self) -> Iterator[tuple[list[float], str, float, str]]:
        """Yield (xyxy, class name, score, track ID) tuples of built-in types. Without tracking, the ID is ""."""
        track_ids = [""] * len(self) if self.track_id is None else map(str, self.track_id.tolist())
        return zip(self.xyxy.tolist(), self.names, self.score.tolist(), track_ids)

    def to_records(self) -> list[dict[str, Any]]:
        """Return a JSON-serializable dict for each detection, with "class", "score", "xyxy" and any "track"."""
        records: list[dict[str, Any]] = [
            {"class": name, "score": round(score, 5), "xyxy": [round(coordinate, 2) for coordinate in box]}
            for name, score, box in zip(self.names, self.score.tolist(), self.xyxy.tolist())
        ]
        if self.track_id is not None:
            for record, track_id in zip(records, self.track_id.tolist()):
                record["track"] = track_id
        return records


def check_detections(detections: object) -> None:
    """Raise `UserError` unless `detections`, an argument from a user's script, is `Detections`."""
    if not isinstance(detections, Detections):
        hint = "For one row, pass detections[[index]]." if isinstance(detections, Detection) else _ONE_IMAGE_HINT
        raise UserError(f"detections is of type {type(detections).__name__}, but must be Detections. {hint}")
