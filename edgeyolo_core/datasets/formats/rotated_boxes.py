"""Converts a rotated box to a polygon and its enclosing axis-aligned box."""

from __future__ import annotations

import math
from array import array
from typing import Sequence

from edgeyolo_core.datasets.formats.raw_annotations import parse_numbers


def parse_rotation_degrees(value: object) -> float:
    """Parse the `value` of a `rotation` attribute. Raise `ValueError` with a user-facing message if it is invalid."""
    try:
        return parse_numbers([str(value)])[0]
    except ValueError as error:
        raise ValueError(
            f"rotation is {str(value)[:40]!r}, but must be a number of degrees, such as 12.5. Fix the label."
        ) from error


def rotate_box(xyxy: Sequence[float], clockwise_degrees: float) -> tuple[Sequence[float], bytes]:
    """Rotate `xyxy` about its center by `clockwise_degrees`.

    Return the enclosing box, and the four corners as a `Label.polygon`. The box is returned unchanged, without corners,
    if the rotation maps it onto itself or its size is not positive: rotating an invalid box would hide it from
    validation.
    """
    left, top, right, bottom = xyxy
    if clockwise_degrees % 180 == 0 or not (0 < right - left < math.inf and 0 < bottom - top < math.inf):
        return xyxy, b""
    angle = math.radians(clockwise_degrees)
    cos, sin = math.cos(angle), math.sin(angle)
    center_x, center_y = (left + right) / 2, (top + bottom) / 2
    offsets = [(x - center_x, y - center_y) for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))]
    # The y axis points down, so the standard rotation matrix rotates clockwise.
    polygon = [value for x, y in offsets for value in (center_x + cos * x - sin * y, center_y + sin * x + cos * y)]
    xs, ys = polygon[::2], polygon[1::2]
    return (min(xs), min(ys), max(xs), max(ys)), array("f", polygon).tobytes()
