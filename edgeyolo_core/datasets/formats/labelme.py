"""Reads the JSON files of LabelMe, AnyLabeling and X-AnyLabeling, one per image."""

from __future__ import annotations

import base64
import hashlib
import math
import os
import re
from pathlib import Path
from typing import Any, Callable, Sequence

from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import get_cache_directory
from edgeyolo_core.datasets.dataset import ANY_CLASS
from edgeyolo_core.datasets.formats.class_index import ClassIndex
from edgeyolo_core.datasets.formats.coco import parse_json_file
from edgeyolo_core.datasets.formats.file_discovery import find_files, get_stem, resolve_case_insensitive
from edgeyolo_core.datasets.formats.image_pairing import group_by_directory, index_images, select_image
from edgeyolo_core.datasets.formats.raw_annotations import (
    ImageEntry,
    Label,
    PathCheck,
    RawAnnotations,
    read_file_prefix,
)
from edgeyolo_core.datasets.formats.shapes import (
    UnboxedShape,
    convert_ellipse,
    convert_polygon,
    merge_groups,
    resolve_unboxed_shapes,
)
from edgeyolo_core.datasets.formats.split_names import infer_split_from_directories

_KEY_PATTERN = re.compile(r'"(?:shape_type|imagePath|imageData)"\s*:|"shapes"\s*:\s*\[\s*\{\s*"label"')
_PREFIX_BYTES = 1 << 14
_IGNORED_NAME = "__ignore__"
_BACKGROUND_NAME = "_background_"
_UNBOXED_TYPES = ("point", "points", "line", "linestrip")


def _convert_rectangle(points: Any) -> tuple[Sequence[float], bytes]:
    if len(points) != 2:
        # X-AnyLabeling stores all four corners.
        return _convert_polygon(points)[0], b""
    # The corners are in the order of the mouse drag.
    (left, top), (right, bottom) = points
    left, top, right, bottom = float(left), float(top), float(right), float(bottom)
    if right < left:
        left, right = right, left
    if bottom < top:
        top, bottom = bottom, top
    return (left, top, right, bottom), b""


def _convert_polygon(points: Any) -> tuple[Sequence[float], bytes]:
    coordinates = [float(value) for x, y in points for value in (x, y)]
    if len(points) < 3 or not math.isfinite(sum(coordinates)):
        raise ValueError
    return convert_polygon(coordinates)


def _convert_circle(points: Any) -> tuple[Sequence[float], bytes]:
    center_x, center_y, edge_x, edge_y = (float(value) for x, y in points for value in (x, y))
    radius = math.hypot(edge_x - center_x, edge_y - center_y)
    return convert_ellipse(center_x, center_y, radius, radius)


def _convert_mask(points: Any) -> tuple[Sequence[float], bytes]:
    # The points are the first and the last pixel of the mask, which is cropped to its object.
    left, top, right, bottom = map(math.floor, _convert_rectangle(points)[0])
    return (left, top, right + 1, bottom + 1), b""


_CONVERTERS: dict[str, Callable[[Any], tuple[Sequence[float], bytes]]] = {
    "rectangle": _convert_rectangle,
    "circle": _convert_circle,
    "mask": _convert_mask,
    # The points of a rotated rectangle are its rotated corners.
    **dict.fromkeys(("polygon", "oriented_rectangle", "rotation", "quadrilateral"), _convert_polygon),
    "cuboid": _convert_rectangle,
}


def find_annotation_files(directory: Path) -> list[str]:
    """Return all JSON files under `directory` if any of them is a LabelMe file, else an empty list."""
    files = find_files(directory, [".json"])
    return files if any(map(is_labelme_file, files)) else []


def is_labelme_file(file: str | Path) -> bool:
    """Return whether the start of `file` has one of LabelMe's keys."""
    return bool(_KEY_PATTERN.search(read_file_prefix(file, _PREFIX_BYTES)))


def read_annotations(directory: Path, files: Sequence[str], check_path: PathCheck) -> RawAnnotations:
    """Read the JSON `files` of the dataset in `directory`, calling `check_path` on each before it is read.

    An image that exists only as `imageData` is written to the cache directory.

    Raises:
        UserError: A class name is invalid, there are too many classes, or the cache is not writable.
    """
    annotations = RawAnnotations("LabelMe", (), (), location_label="shape")
    class_index = ClassIndex()
    unboxed_shapes: list[UnboxedShape] = []
    for label_directory, label_files in group_by_directory(files).items():
        stems = [get_stem(file).lower() for file in label_files]
        images_by_stem = index_images(label_directory, stems, directory)
        split = infer_split_from_directories(label_files[0], directory)
        for file, stem in zip(label_files, stems):
            check_path(file)
            images = images_by_stem.get(stem, [])
            if not (images or is_labelme_file(file)):
                continue
            try:
                content, size_wh = _load_file(file)
            except UserError as error:
                annotations.problems.errors.append(str(error))
                continue
            if image := _find_image(file, content, images, directory, annotations):
                entry = ImageEntry(image, file, [], size_wh)
                class_index.source = file
                _add_shapes(content["shapes"], entry, class_index, unboxed_shapes, annotations.problems.errors)
                annotations.splits.setdefault(split, []).append(entry)
    class_index.store_classes(annotations, sort=True)
    resolve_unboxed_shapes(unboxed_shapes, annotations)
    return annotations


def _load_file(file: str) -> tuple[dict[str, Any], tuple[float, float]]:
    """Return the content of `file` and the image size that it declares, or zeros. Raise `UserError` if invalid."""
    content = parse_json_file(file)
    if not (isinstance(content, dict) and isinstance(content.get("shapes"), list)):
        raise UserError(f"{file} is not a LabelMe file: it has no list of shapes. Save it again, or remove it.")
    try:
        # X-AnyLabeling writes -1 for an unknown size.
        size_wh = max(0.0, float(content.get("imageWidth") or 0)), max(0.0, float(content.get("imageHeight") or 0))
    except (TypeError, ValueError) as error:
        raise UserError(f"{file}: imageWidth and imageHeight must be numbers. Save it again.") from error
    return content, size_wh


def _find_image(
    file: str, content: dict[str, Any], images: list[str], root: Path, annotations: RawAnnotations
) -> str | None:
    """Return the image of `file`, or report an error. `images` have its stem.

    `imagePath` is outdated if the files were renamed or copied. So it precedes an image of `images` only if that is in
    another directory than `file`, and `imagePath` has the same stem and is in the dataset directory `root`.
    """
    label_directory = file.rpartition("/")[0]
    if len(images) == 1 and images[0].rpartition("/")[0] == label_directory:
        return images[0]
    image_path = str(content.get("imagePath") or "").replace("\\", "/")
    for path in (image_path, image_path.rpartition("/")[2]):
        image = resolve_case_insensitive(os.path.normpath(os.path.join(label_directory, path)))
        is_current = get_stem(image) == get_stem(file) and image.startswith(f"{root}/")
        if (is_current or len(images) != 1) and os.path.isfile(image):
            return image
    if images:
        return select_image(file, images, annotations)
    if not content.get("imageData"):
        annotations.problems.errors.append(
            f"{file} has no imageData, and its imagePath, {image_path[:200]!r}, does not exist. Put the image beside "
            "it, or remove the labels."
        )
        return None
    try:
        return _extract_image(file, base64.b64decode(content["imageData"]), root)
    except (TypeError, ValueError):
        annotations.problems.errors.append(f"{file}: imageData is not Base64. Put the image beside it.")
        return None


def _extract_image(file: str, image_bytes: bytes, root: Path) -> str:
    """Write the embedded `image_bytes` of `file` to the cache unless they are there, and return their path."""
    # The holdout depends on the file names and on their directories relative to each other, so both are preserved.
    directory = get_cache_directory().absolute() / "labelme" / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
    suffix = ".jpg" if image_bytes.startswith(b"\xff\xd8") else ".png"
    path = directory / Path(file).parent.relative_to(root) / "images" / f"{get_stem(file)}{suffix}"
    if not (path.is_file() and path.read_bytes() == image_bytes):
        write_atomically(path, image_bytes, fsync=False)
    return str(path)


def _add_shapes(
    shapes: list[Any], entry: ImageEntry, class_index: ClassIndex, unboxed: list[UnboxedShape], errors: list[str]
) -> None:
    """Append each of `shapes` to the labels of `entry`, to `unboxed` or, if it is invalid, to `errors`."""
    labels = entry.labels
    group_ids: dict[int, object] = {}
    for number, shape in enumerate(shapes, 1):
        try:
            name, points = shape["label"], shape["points"]
            if type(name) is int:
                name = str(name)
            if not name.strip():
                raise ValueError
            # The first versions had only polygons, and no such key.
            shape_type = shape.get("shape_type") or "polygon"
            if convert := _CONVERTERS.get(shape_type):
                xyxy, polygon = convert(points)
            elif shape_type in _UNBOXED_TYPES:
                unboxed.append(UnboxedShape(entry, name, (float(points[0][0]), float(points[0][1])), number))
                continue
            else:
                errors.append(
                    f"{entry.label_file}, shape {number}: shape_type is {shape_type!r:.40}, but must be one of "
                    f"{', '.join([*_CONVERTERS, *_UNBOXED_TYPES])}. Redraw it as a rectangle or polygon."
                )
                continue
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            errors.append(
                f"{entry.label_file}, shape {number}: it needs a label, and points as [x, y] pairs: 2 for a rectangle "
                "or circle, and 3 or more for a polygon. Fix the label."
            )
            continue
        if name == _IGNORED_NAME:
            labels.append(Label(ANY_CLASS, xyxy, number, True))
        elif name != _BACKGROUND_NAME:
            if (group_id := shape.get("group_id")) not in (None, ""):
                group_ids[len(labels)] = str(group_id)
            labels.append(Label(class_index[name], xyxy, number, False, 0.0, polygon))
    if len(group_ids) > 1:
        merge_groups(labels, group_ids)
