"""Validates raw annotations against their images and converts them to a `Dataset`."""

from __future__ import annotations

import json
import os
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.datasets.dataset import Dataset, Split
from edgeyolo_core.datasets.formats.raw_annotations import ImageEntry, RawAnnotations
from edgeyolo_core.datasets.frame_names import parse_frame_name, strip_upload_prefix
from edgeyolo_core.datasets.image_validation import ImageSize, validate_images

# Labeling tools round, and VOC pixel coordinates are 1-based. Clipping by at most this much gives no warning.
_TOLERANCE_PX = 1.5
# The additional tolerance between a box and its polygon's extent, as a fraction of the box size.
_POLYGON_RELATIVE_TOLERANCE = 0.1
_BYTES_PER_POINT = 8
_MAX_AREA = 1e12


def validate_annotations(annotations: RawAnnotations, path: Path, only_split: str | None = None) -> Dataset:
    """Validate every image and box in `annotations`, and return the dataset at `path` with the valid ones.

    Errors and warnings are appended to `annotations.problems`, which the dataset references. If the split
    `only_split` has images, the other splits are omitted.

    Raises:
        UserError: If there are no images and no error explains why.
    """
    if list(annotations.splits) == ["test"]:
        # A directory with a name such as "cones test" is a complete dataset, not a test split.
        annotations.splits = {"train": annotations.splits["test"]}
    _check_duplicate_label_files(annotations)
    _remove_train_val_overlap(annotations)
    if only_split and annotations.splits.get(only_split):
        annotations.splits = {only_split: annotations.splits[only_split]}
    splits = {}
    for split_name in ("train", "val", "test"):
        entries, sizes_wh = _select_valid_images(annotations, split_name)
        if entries:
            split = _create_split(entries, np.array(sizes_wh, np.int32), annotations.is_normalized)
            split = replace(split, category_ids=_find_common_category_ids(entries, annotations))
            # Overflows and NaNs are reported as dataset errors instead of NumPy warnings.
            with np.errstate(over="ignore", invalid="ignore"):
                splits[split_name] = _validate_boxes(split, entries, annotations)
            if annotations.class_id_mapping:
                splits[split_name] = splits[split_name].remap_classes(annotations.class_id_mapping)
    problems = annotations.problems
    if not splits and not problems.errors:
        raise UserError(" ".join([f"{path} has no images.", *problems.warnings[:3]]))
    return Dataset(
        path,
        annotations.format,
        annotations.classes,
        annotations.category_ids,
        splits,
        problems,
        annotations.model_labeling,
        annotations.listed_images,
    )


def _check_duplicate_label_files(annotations: RawAnnotations) -> None:
    """Report the first image of each split that has two label files."""
    for entries in annotations.splits.values():
        if len({entry.label_file for entry in entries}) == 1:
            continue
        label_files: dict[str, str] = {}
        files_by_name = {os.path.basename(entry.image): entry.label_file for entry in entries}
        for entry in entries:
            first_file = label_files.setdefault(entry.image, entry.label_file)
            # Label Studio exports a renamed copy of each frame of `label`, which may be extracted beside the original.
            name = os.path.basename(entry.image)
            if (original_name := strip_upload_prefix(name)) != name and parse_frame_name(name):
                first_file = files_by_name.get(original_name, first_file)
            if first_file != entry.label_file:
                annotations.problems.errors.append(
                    f"{first_file} and {entry.label_file} both label {entry.image}. Keep only one of them."
                )
                break


def _remove_train_val_overlap(annotations: RawAnnotations) -> None:
    train = annotations.splits.get("train", [])
    val_images = {os.path.normpath(entry.image) for entry in annotations.splits.get("val", [])}
    if not (train and val_images):
        return
    train_only = [entry for entry in train if os.path.normpath(entry.image) not in val_images]
    warnings = annotations.problems.warnings
    if not train_only:
        warnings.append("The val split contains all training images, so it is not used.")
        del annotations.splits["val"]
    elif len(train_only) < len(train):
        warnings.append(f"{len(train) - len(train_only)} images are in both train and val. They are used only in val.")
        annotations.splits["train"] = train_only


def _select_valid_images(
    annotations: RawAnnotations, split_name: str
) -> tuple[list[ImageEntry], list[tuple[int, int]]]:
    """Return the split's entries that have a valid image, and their EXIF-oriented sizes. Report the others."""
    entries = annotations.splits.get(split_name, [])
    results = validate_images([entry.image for entry in entries])
    progress = ProgressBar(results, f"Checking {split_name}", len(entries), leave=False, delay=2, disable=None)
    valid_entries, sizes_wh = [], []
    for result, entry in zip(progress, entries):
        if isinstance(result, BadFrame):
            annotations.problems.errors.append(str(result))
        elif mismatch := _describe_size_mismatch(entry, result):
            annotations.problems.errors.append(mismatch)
        else:
            valid_entries.append(entry)
            sizes_wh.append(result.oriented_wh)
    return valid_entries, sizes_wh


def _describe_size_mismatch(entry: ImageEntry, size: ImageSize) -> str | None:
    # Some labeling tools write a size of 0.
    if entry.declared_wh is None or not all(entry.declared_wh) or entry.declared_wh == size.oriented_wh:
        return None
    declared, actual = ("{:g}x{:g}".format(*size_wh) for size_wh in (entry.declared_wh, size.oriented_wh))
    if entry.declared_wh == size.stored_wh:
        hint = "It was labeled without its EXIF orientation: remove that tag."
    else:
        hint = "Use the image that was labeled, or export the labels again."
    return f"{entry.label_file} declares that {entry.image} is {declared}, but it is {actual}. {hint}"


def _find_common_category_ids(entries: list[ImageEntry], annotations: RawAnnotations) -> dict[str, int] | None:
    label_files = {entry.label_file for entry in entries}
    first_ids, *other_ids = (annotations.category_ids_by_file.get(file) for file in label_files)
    return first_ids if all(ids == first_ids for ids in other_ids) else None


def _create_split(entries: list[ImageEntry], sizes_wh: np.ndarray, is_normalized: bool) -> Split:
    box_counts = [len(entry.labels) for entry in entries]
    # A single pass, because a large file's labels are scattered in memory and each access is a cache miss.
    values = array("d")
    polygon_bytes = bytearray()
    for entry in entries:
        for class_id, box, _, ignored, area, polygon in entry.labels:
            values.fromlist([*box, class_id, ignored, area, len(polygon)])
            polygon_bytes += polygon
    rows = np.array(values).reshape(-1, 8)
    xyxy = rows[:, :4]
    point_counts = rows[:, 7].astype(np.int64) // _BYTES_PER_POINT
    points = np.frombuffer(polygon_bytes, np.float32).reshape(-1, 2)
    if is_normalized:
        image_wh = np.repeat(sizes_wh, box_counts, 0).astype(np.float32)
        xyxy = xyxy * np.tile(image_wh, 2)
        points = points * np.repeat(image_wh, point_counts, 0)
    image_ids = [index if entry.image_id is None else entry.image_id for index, entry in enumerate(entries, 1)]
    return Split(
        files=np.array([os.fsencode(entry.image) for entry in entries]),
        image_ids=np.array([json.dumps(image_id).encode() for image_id in image_ids]),
        sizes_wh=sizes_wh,
        box_offsets=np.concatenate([[0], np.cumsum(box_counts)]),
        xyxy=xyxy,
        class_id=rows[:, 4].astype(np.int32),
        ignored=rows[:, 5].astype(bool),
        area=rows[:, 6],
        polygon_spans=np.column_stack([np.cumsum(point_counts) - point_counts, np.cumsum(point_counts)]),
        polygon_points=points,
    )


def _validate_boxes(split: Split, entries: list[ImageEntry], annotations: RawAnnotations) -> Split:
    """Return `split` with only its valid boxes, clipped to their images. Report each dropped or changed box."""
    image_indices = split.box_image_indices
    xyxy = split.xyxy
    clipped = np.clip(xyxy, 0, np.tile(split.sizes_wh[image_indices], 2))
    box_wh = xyxy[:, 2:] - xyxy[:, :2]
    clipped_wh = clipped[:, 2:] - clipped[:, :2]
    is_malformed = ~np.isfinite(xyxy).all(1) | (box_wh < 0).any(1)
    is_empty = ~is_malformed & (box_wh == 0).any(1)
    is_outside = ~is_malformed & ~is_empty & (clipped_wh <= 0).any(1)
    is_valid = ~(is_malformed | is_empty | is_outside)
    is_clipped = is_valid & (np.abs(clipped - xyxy) > _TOLERANCE_PX).any(1)
    has_mismatched_polygon = is_valid & _find_mismatched_polygons(split)
    errors, warnings = annotations.problems.errors, annotations.problems.warnings
    if annotations.has_amodal_boxes and is_valid.any() and (is_clipped | is_outside).any():
        first_entry = entries[image_indices[(is_clipped | is_outside).argmax()]]
        warnings.append(
            f"{is_clipped.sum()} box(es) extend beyond their images and are clipped, and {is_outside.sum()} are "
            f"outside and are skipped, as in {first_entry.label_file}."
        )
        is_clipped = is_outside = np.zeros_like(is_valid)
    for mask, messages, template in (
        (is_malformed, errors, "has a negative or undefined size. Fix the label."),
        (is_outside, errors, "is outside its {}x{} image. Fix the label."),
        (is_empty, warnings, "has zero area, and is skipped."),
        (is_clipped, warnings, "extends beyond its {}x{} image, and is clipped."),
        (has_mismatched_polygon, warnings, "does not match the extent of its polygon, so only the box is used."),
    ):
        for box_index in np.flatnonzero(mask):
            image_index = image_indices[box_index]
            entry = entries[image_index]
            label = entry.labels[box_index - split.box_offsets[image_index]]
            location = f"{entry.label_file}, {annotations.location_label} {label.location}"
            coordinates = ", ".join(f"{value:.5g}" for value in xyxy[box_index])
            messages.append(f"{location}: the box ({coordinates}) {template.format(*split.get_size_wh(image_index))}")
    area = np.where((split.area > 0) & (split.area < _MAX_AREA), split.area, clipped_wh.prod(1))
    polygon_spans = np.where(has_mismatched_polygon[:, None], 0, split.polygon_spans)
    split = replace(split, xyxy=clipped, area=area, polygon_spans=polygon_spans)
    return split.select_subset(np.ones(len(split), bool), is_valid)


def _find_mismatched_polygons(split: Split) -> np.ndarray:
    """Return a mask of the boxes that differ from their polygon's extent.

    Augmentation recomputes a box from its polygon, which is wrong if the polygon is stale or in other units.
    """
    is_mismatched = np.zeros(len(split.xyxy), bool)
    box_indices = np.flatnonzero(np.diff(split.polygon_spans))
    if len(box_indices):
        starts = split.polygon_spans[box_indices, 0]
        xyxy = split.xyxy[box_indices]
        points = split.polygon_points
        extent = np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)])
        tolerance = _TOLERANCE_PX + _POLYGON_RELATIVE_TOLERANCE * np.tile(xyxy[:, 2:] - xyxy[:, :2], 2)
        is_mismatched[box_indices] = ~(np.abs(extent - xyxy) <= tolerance).all(1)
    return is_mismatched
