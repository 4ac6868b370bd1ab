"""Parses the rows of YOLO label files: a box, a polygon, or a box followed by keypoints."""

from __future__ import annotations

from array import array
from pathlib import Path
from typing import Sequence

from edgeyolo_core.datasets.formats.raw_annotations import Label, RawAnnotations, parse_numbers

# Boxes may extend slightly past the image, but a coordinate above this is in pixels or in percent.
_MAX_COORDINATE = 1.5
_VISIBILITY_FLAGS = frozenset((0, 1, 2))


class RowParser:
    """Parses all rows of one dataset.

    Label Studio writes keypoints as x, y, visibility and declares no `kpt_shape`. If their count is even and no
    visibility is 2, the row is also a valid polygon that touches the image border, so the other rows decide.

    Args:
        names_file: The file that defines the classes, for error messages.
        class_count: The number of classes.
        declares_keypoints: Whether data.yaml has `kpt_shape`, in which case no row is a polygon.
    """

    def __init__(self, names_file: Path, class_count: int, declares_keypoints: bool) -> None:
        self._names_file = names_file
        self._class_count = class_count
        self._declares_keypoints = declares_keypoints
        self._keypoint_row_lengths: set[int] = set()
        self._has_polygons = False
        # Maps the polygon interpretation of an ambiguous row to the row's values.
        self._ambiguous_rows: dict[Label, list[float]] = {}

    def parse_row(self, row: str, line_number: int) -> Label:
        """Parse `row`, at `line_number` of its file, to a label with normalized coordinates.

        Raise `ValueError` with a user-facing message.
        """
        class_value, *values = parse_numbers(row.split())
        if not (class_value.is_integer() and 0 <= class_value < self._class_count):
            raise ValueError(
                f"class {class_value:g}, but {self._names_file.name} names {self._class_count} classes "
                f"(0 to {self._class_count - 1}). Fix the label or add the class."
            )
        class_id = int(class_value)
        value_count = len(values)
        if value_count == 4 or (value_count > 4 and self._declares_keypoints):
            return _create_box(class_id, values, line_number)
        visibilities = values[6::3]
        may_be_keypoints = value_count > 4 and value_count % 3 == 1 and _VISIBILITY_FLAGS.issuperset(visibilities)
        if may_be_keypoints and (value_count % 2 or 2 in visibilities or not any(values[4:])):
            self._keypoint_row_lengths.add(value_count)
            return _create_box(class_id, values, line_number)
        label = _create_polygon(class_id, values, line_number)
        if may_be_keypoints:
            self._ambiguous_rows[label] = values
        else:
            self._has_polygons = True
        return label

    def resolve_ambiguous_rows(self, annotations: RawAnnotations) -> None:
        """Reinterpret or report the ambiguous rows in `annotations`. Call this after all rows have been parsed."""
        if not self._ambiguous_rows:
            return
        for entry in annotations.iterate_entries():
            for index, label in enumerate(entry.labels):
                if not (values := self._ambiguous_rows.get(label)):
                    continue
                if len(values) in self._keypoint_row_lengths:
                    entry.labels[index] = _create_box(label.class_id, values, label.location)
                elif not self._has_polygons:
                    annotations.problems.errors.append(
                        f"{entry.label_file}, line {label.location}: the row could be a polygon or a box with "
                        f"keypoints. For keypoints, add `kpt_shape: [{(len(values) - 4) // 3}, 3]` to data.yaml. "
                        "For a polygon, repeat its first point at the end."
                    )


def _create_box(class_id: int, values: list[float], location: object) -> Label:
    _check_normalized(values[:4])
    x, y, width, height = values[:4]
    return Label(class_id, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), location)


def _create_polygon(class_id: int, values: list[float], line_number: int) -> Label:
    if len(values) == 5:
        raise ValueError(
            "6 numbers, but a box has 5, and the last could be an angle, a score or a track id. Export rotated boxes "
            "as four corners (YOLO OBB), or remove the score or track id."
        )
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"{len(values) + 1} numbers, but a row is a class with center x, center y, width, height and optional "
            "keypoints (x, y, visibility), or with a polygon's x, y pairs. Fix the label."
        )
    xs, ys = values[::2], values[1::2]
    xyxy = (min(xs), min(ys), max(xs), max(ys))
    _check_normalized(xyxy)
    return Label(class_id, xyxy, line_number, polygon=array("f", values).tobytes())


def _check_normalized(values: Sequence[float]) -> None:
    if max(values) > _MAX_COORDINATE or min(values) < -_MAX_COORDINATE:
        raise ValueError(
            f"{max(values, key=abs):g} is not a normalized coordinate from 0 to 1. "
            "Divide pixel coordinates by the image width and height."
        )
