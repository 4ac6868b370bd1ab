"""Merges several datasets into one: classes by name, and images by split."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from edgeyolo_core.common.text_io import normalize_name
from edgeyolo_core.datasets.class_map import apply_class_map, check_class_spellings, format_class_list
from edgeyolo_core.datasets.dataset import GAP_SPLIT, Dataset, DatasetProblems, Split
from edgeyolo_core.datasets.duplicate_images import remove_duplicate_images
from edgeyolo_core.model_file.class_name_files import check_class_count

_CONCATENATED_FIELDS = ("files", "image_ids", "sizes_wh", "xyxy", "class_id", "ignored", "area", "polygon_points")


def merge_datasets(datasets: Sequence[Dataset], class_map: Sequence[str] = (), classes: Sequence[str] = ()) -> Dataset:
    """Return one dataset with the images and problems of all `datasets`. Each image stays in its split.

    A class that a dataset does not define is marked as unlabeled in its images, since they may show such objects.

    Args:
        datasets: One or more datasets. Classes are ordered by their first occurrence.
        class_map: OLD=NEW assignments, which rename and merge classes.
        classes: The class names to keep after `class_map`, or empty for all.

    Raises:
        UserError: `class_map` or `classes` is invalid, or the datasets' class names or labels conflict.
    """
    parts = apply_class_map(datasets, class_map)
    if len(parts) == 1:
        return parts[0].select_classes(classes) if classes else parts[0]
    check_class_spellings(parts, list(map(normalize_name, classes)))
    all_classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    merged = Dataset(
        path=parts[0].path,
        format=" + ".join(dict.fromkeys(part.format for part in parts)),
        classes=all_classes,
        category_ids=tuple(range(1, len(all_classes) + 1)),
        splits={},
        problems=DatasetProblems(
            [message for part in parts for message in part.problems.errors],
            [message for part in parts for message in part.problems.warnings],
        ),
        model_labeling="; ".join(f"{part.name}: {part.model_labeling}" for part in parts if part.model_labeling),
        parts=tuple(parts),
    )
    check_class_count(len(all_classes), merged.name)
    merged = merged.select_classes(classes) if classes else merged
    aligned_parts, duplicate_count = remove_duplicate_images([_align_part(part, merged) for part in parts])
    if duplicate_count:
        merged.problems.warnings.append(f"{duplicate_count} image(s) are in several datasets, and are used once.")
    splits = {}
    for split_name in ("train", "val", "test", GAP_SPLIT):
        if part_splits := [part.splits[split_name] for part in aligned_parts if part.splits.get(split_name)]:
            splits[split_name] = _concatenate_splits(part_splits)
    return replace(merged, splits=splits)


def _align_part(part: Dataset, merged: Dataset) -> Dataset:
    """Return `part` with the classes of `merged`. Mark those that it does not define, and add a warning to `merged`."""
    aligned = part.align_classes(merged.classes)
    defined_classes = set(part.classes)
    missing_ids = {name: class_id for class_id, name in enumerate(merged.classes) if name not in defined_classes}
    # Background images define no class, and show none.
    if not (defined_classes and missing_ids):
        return aligned
    merged.problems.warnings.append(
        f"{part.name} does not define {format_class_list(missing_ids)}, so such detections in its images are ignored. "
        "If it shows no such object, add the name to its class list, which reduces false positives. If it has another "
        "name for the class, add --class-map OLD=NEW."
    )
    class_ids = list(missing_ids.values())
    splits = {name: split.mark_unlabeled_classes(class_ids) for name, split in aligned.splits.items()}
    return replace(aligned, splits=splits)


def _concatenate_splits(splits: Sequence[Split]) -> Split:
    box_counts = np.concatenate([np.diff(split.box_offsets) for split in splits])
    point_offsets = np.cumsum([0, *(len(split.polygon_points) for split in splits)])
    return Split(
        box_offsets=np.concatenate([[0], np.cumsum(box_counts)]),
        polygon_spans=np.concatenate([split.polygon_spans + offset for split, offset in zip(splits, point_offsets)]),
        category_ids=None,
        **{name: np.concatenate([getattr(split, name) for split in splits]) for name in _CONCATENATED_FIELDS},
    )
