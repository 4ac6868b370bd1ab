"""Parses one annotation of a COCO file, including the fields that CVAT and Encord add."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, Sequence

from edgeyolo_core.datasets.formats.rotated_boxes import parse_rotation_degrees, rotate_box

IGNORED_INDEX = 4
"""The index of `ignored` in the tuple that `parse_annotation` returns."""
MISSING_FIELDS_MESSAGE = "it needs an image_id, a category_id, and a bbox of four numbers or a polygon of x, y pairs."
_ROTATED_BBOX_MESSAGE = (
    "its bbox has a fifth number. If that is an angle, the file does not state its unit or pivot. "
    "Export the rotated boxes as polygons."
)
_UNKNOWN_PIVOT_MESSAGE = (
    "it has a rotation, but the file does not state its unit or pivot. Export the rotated boxes as polygons, or move "
    "rotation into attributes if it is in degrees, clockwise about the center."
)


@dataclass(frozen=True)
class InvalidAnnotation:
    """The id of an annotation that could not be parsed, and a user-facing description of the problem."""

    annotation_id: object
    problem: str


class CvatMask(tuple):
    """A parsed annotation that is an object although it has `iscrowd: 1`."""


def parse_annotation(item: dict[str, Any]) -> Any:
    """Convert the JSON object `item` to a compact tuple if it is an annotation.

    This is the JSON parser's object hook, because the polygons of COCO train2017 would take 2 GB as Python floats.

    Returns:
        The tuple (image_id, category_id, xyxy, id, ignored, area, packed polygon), an `InvalidAnnotation`, or `item`
        itself if it is not an annotation.
    """
    if "category_id" not in item and "bbox" not in item:
        return item
    annotation_id = item.get("id")
    bbox = item.get("bbox")
    segmentation = item.get("segmentation")
    try:
        # A mask is a dict, and has no vertices to transform.
        polygon = join_polygons(segmentation) if segmentation and isinstance(segmentation, list) else []
        if isinstance(bbox, (str, dict)):
            raise TypeError
        if bbox:
            left, top, width, height = map(float, bbox)
            xyxy: Sequence[float] = (left, top, left + width, top + height)
        else:
            xyxy = (min(polygon[::2]), min(polygon[1::2]), max(polygon[::2]), max(polygon[1::2]))
        is_crowd = int(item.get("iscrowd") or 0) != 0
        is_ignored = "ignore" in item and int(item["ignore"] or 0) != 0
        area = float(item.get("area") or 0)
        packed_polygon = struct.pack(f"{len(polygon)}f", *polygon) if polygon else b""
        image_id = item["image_id"]
        category_id = item["category_id"]
        if type(category_id) is not int:
            category_id = parse_integer(category_id)
    except (KeyError, TypeError, ValueError, OverflowError, struct.error):
        has_five_values = isinstance(bbox, list) and len(bbox) == 5
        return InvalidAnnotation(annotation_id, _ROTATED_BBOX_MESSAGE if has_five_values else MISSING_FIELDS_MESSAGE)
    rotation = item.get("rotation")
    if "attributes" in item and isinstance(attributes := item["attributes"], dict):
        if is_crowd and isinstance(segmentation, dict) and not is_ignored and _is_cvat_object(attributes):
            return CvatMask((image_id, category_id, xyxy, annotation_id, False, area, packed_polygon))
        rotation = attributes.get("rotation", rotation)
    # Encord writes the unrotated corners as the polygon. Any other polygon or mask is already enclosed by the bbox.
    if rotation and (not segmentation or _is_box_polygon(polygon, xyxy)):
        try:
            degrees = parse_rotation_degrees(rotation)
        except ValueError as error:
            return InvalidAnnotation(annotation_id, str(error))
        if degrees % 360 and not segmentation and "rotation" in item:
            return InvalidAnnotation(annotation_id, _UNKNOWN_PIVOT_MESSAGE)
        xyxy, packed_polygon = rotate_box(xyxy, degrees)
    return image_id, category_id, xyxy, annotation_id, is_ignored or is_crowd, area, packed_polygon


def parse_integer(value: Any) -> int:
    """Convert `value` like `int`, but raise `ValueError` for a float with a fractional part."""
    if isinstance(value, float) and not value.is_integer():
        raise ValueError
    return int(value)


def _is_cvat_object(attributes: dict[str, Any]) -> bool:
    """Detect a non-crowd CVAT shape. CVAT sets `occluded` on every shape, and `iscrowd` on every mask and ellipse."""
    crowd_flags = (str(attributes.get(name)).lower() for name in ("iscrowd", "is_crowd"))
    return "occluded" in attributes and {"true", "1", "1.0"}.isdisjoint(crowd_flags)


def _is_box_polygon(polygon: list[float], xyxy: Sequence[float]) -> bool:
    left, top, right, bottom = xyxy
    return polygon == [left, top, right, top, right, bottom, left, bottom]


def join_polygons(segmentation: list[Any]) -> list[float]:
    """Join the polygons of one object's `segmentation` with zero-width edges."""
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    for part in parts:
        if len(part) % 2:
            raise ValueError
    if len(parts) == 1:
        return parts[0]
    # Close each part, and return to the first one along the same edges.
    segments = [*(part + part[:2] for part in parts), *(part[:2] for part in parts[-2:0:-1])]
    return [value for segment in segments for value in segment]
