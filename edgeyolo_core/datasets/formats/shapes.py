"""Converts the shapes of drawing tools, LabelMe and CVAT, to labels."""

from __future__ import annotations

import math
from array import array
from typing import Iterable, NamedTuple, Sequence

from edgeyolo_core.common.text_io import normalize_name
from edgeyolo_core.datasets.formats.coco_annotations import join_polygons
from edgeyolo_core.datasets.formats.raw_annotations import ImageEntry, Label, RawAnnotations

_UNIT_CIRCLE = [(math.cos(index * math.pi / 16), math.sin(index * math.pi / 16)) for index in range(32)]
# Validation clips a region of this size to the image.
_UNKNOWN_SIZE_WH = (1e9, 1e9)


class UnboxedShape(NamedTuple):
    """A point, line or skeleton, which does not define its object's extent."""

    entry: ImageEntry
    class_name: str
    point: Sequence[float]
    """Its first x and y, or empty if unknown."""
    location: object


def convert_polygon(coordinates: Sequence[float]) -> tuple[Sequence[float], bytes]:
    """Return the enclosing xyxy of the alternating x and y `coordinates`, and these as a `Label.polygon`."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return (min(xs), min(ys), max(xs), max(ys)), array("f", coordinates).tobytes()


def convert_ellipse(
    center_x: float, center_y: float, radius_x: float, radius_y: float, clockwise_degrees: float = 0
) -> tuple[Sequence[float], bytes]:
    """Return the exact enclosing xyxy of an ellipse, and an inscribed `Label.polygon`."""
    cos, sin = math.cos(math.radians(clockwise_degrees)), math.sin(math.radians(clockwise_degrees))
    half_width, half_height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    offsets = [(radius_x * x, radius_y * y) for x, y in _UNIT_CIRCLE]
    polygon = [value for x, y in offsets for value in (center_x + cos * x - sin * y, center_y + sin * x + cos * y)]
    xyxy = (center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height)
    return xyxy, array("f", polygon).tobytes()


def merge_groups(labels: list[Label], group_ids: dict[int, object]) -> None:
    """Replace the `labels` of one class and group by their union, as the COCO exports of both tools do.

    `group_ids` maps the index of each grouped label to its group.
    """
    groups: dict[object, list[Label]] = {}
    for index, label in enumerate(labels):
        key = (label.class_id, label.ignored, group_ids[index]) if index in group_ids else index
        groups.setdefault(key, []).append(label)
    labels[:] = [parts[0] if len(parts) == 1 else _merge_labels(parts) for parts in groups.values()]


def create_unlabeled_region(entry: ImageEntry, class_id: int, location: object) -> Label:
    """Return the ignored region that marks `class_id` as unlabeled in the image of `entry`."""
    size_wh = entry.declared_wh if entry.declared_wh and all(entry.declared_wh) else _UNKNOWN_SIZE_WH
    return Label(class_id, (0, 0, *size_wh), location, ignored=True)


def resolve_unboxed_shapes(shapes: Sequence[UnboxedShape], annotations: RawAnnotations) -> None:
    """Warn about `shapes`, and keep the objects that have only such a shape from being background.

    The classes of `annotations` must be stored already.
    """
    if not shapes:
        return
    first = shapes[0]
    annotations.problems.warnings.append(
        f"{len(shapes)} point(s), line(s) or skeleton(s) have no box, and are skipped, such as {first.class_name!r} in "
        f"{first.entry.label_file}. Where one is outside every box of its class, that class is ignored in the image."
    )
    label_ids = {annotations.classes[final]: raw for raw, final in enumerate(annotations.class_id_mapping or ())}
    for entry, class_name, point, location in shapes:
        class_id = label_ids.get(normalize_name(class_name))
        if class_id is None:
            continue
        boxes = [label.xyxy for label in entry.labels if label.class_id == class_id]
        region = create_unlabeled_region(entry, class_id, location)
        if region.xyxy not in boxes and not (point and _is_in_any_box(point, boxes)):
            entry.labels.append(region)


def _is_in_any_box(point: Sequence[float], boxes: Iterable[Sequence[float]]) -> bool:
    return any(left <= point[0] <= right and top <= point[1] <= bottom for left, top, right, bottom in boxes)


def _merge_labels(parts: Sequence[Label]) -> Label:
    lefts, tops, rights, bottoms = zip(*(part.xyxy for part in parts))
    polygons = [array("f", part.polygon).tolist() for part in parts]
    polygon = array("f", join_polygons(polygons)).tobytes() if all(polygons) else b""
    return parts[0]._replace(xyxy=(min(lefts), min(tops), max(rights), max(bottoms)), polygon=polygon)
