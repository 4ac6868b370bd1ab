"""Finds the images that several datasets have in common, by their file content."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from dataclasses import replace
from typing import Callable, Hashable, NamedTuple, Sequence

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import escape_control_characters
from edgeyolo_core.datasets.dataset import GAP_SPLIT, Dataset, Split

# The copy in the first of these splits is kept, so that no dataset's evaluation images are trained on.
_SPLIT_PRECEDENCE = ("test", "val", GAP_SPLIT, "train")
_TAIL_BYTES = 256
# Formats round coordinates differently, and VOC's are 1-based.
_TOLERANCE_PX = 1.5


class _Image(NamedTuple):
    file: bytes
    dataset_index: int
    split_name: str
    image_index: int


def remove_duplicate_images(datasets: Sequence[Dataset]) -> tuple[list[Dataset], int]:
    """Return `datasets` with each image in only one of them, and the number of images that several had.

    The datasets must have the same classes, in the same order.

    Raises:
        UserError: Two datasets label one image differently.
    """
    images = [
        _Image(file, dataset_index, split_name, image_index)
        for split_name in _SPLIT_PRECEDENCE
        for dataset_index, dataset in enumerate(datasets)
        if split_name in dataset.splits
        for image_index, file in enumerate(dataset.splits[split_name].files.tolist())
    ]
    groups = [images]
    # Each key costs more than the previous one, and is computed only for the images that still match.
    for compute_key in (os.path.getsize, _read_file_tail, _hash_file):
        groups = [subgroup for group in groups for subgroup in _group_across_datasets(group, compute_key)]
    masks = [{name: np.ones(len(split), bool) for name, split in dataset.splits.items()} for dataset in datasets]
    conflicts = []
    for kept, *copies in groups:
        for copy in copies:
            if copy.dataset_index != kept.dataset_index:
                masks[copy.dataset_index][copy.split_name][copy.image_index] = False
                if not _have_equal_objects(kept, copy, datasets):
                    conflicts.append((kept, copy))
    if conflicts:
        raise UserError(_format_conflict(conflicts, datasets))
    deduplicated = [
        replace(dataset, splits={name: dataset.splits[name].select_subset(mask) for name, mask in split_masks.items()})
        for dataset, split_masks in zip(datasets, masks)
    ]
    return deduplicated, len(groups)


def _group_across_datasets(images: list[_Image], compute_key: Callable[[bytes], Hashable]) -> list[list[_Image]]:
    """Group `images` by `compute_key` of their files, and return the groups that span several datasets."""
    groups = defaultdict(list)
    for image in images:
        groups[compute_key(image.file)].append(image)
    return [group for group in groups.values() if any(image.dataset_index != group[0].dataset_index for image in group)]


def _read_file_tail(file: bytes) -> bytes:
    with open(file, "rb", buffering=0) as stream:
        stream.seek(max(0, os.fstat(stream.fileno()).st_size - _TAIL_BYTES))
        return stream.read(_TAIL_BYTES)


def _hash_file(file: bytes) -> bytes:
    with open(file, "rb", buffering=0) as stream:
        return hashlib.sha256(stream.read()).digest()


def _have_equal_objects(first: _Image, second: _Image, datasets: Sequence[Dataset]) -> bool:
    first_rows, second_rows = (
        _get_sorted_coordinates(datasets[image.dataset_index].splits[image.split_name], image.image_index)
        for image in (first, second)
    )
    return first_rows.shape == second_rows.shape and bool((np.abs(first_rows - second_rows) <= _TOLERANCE_PX).all())


def _get_sorted_coordinates(split: Split, image_index: int) -> np.ndarray:
    """Return the image's xyxy with a large offset for each class, and each column sorted to ignore the box order."""
    rows = split.get_box_slice(image_index)
    return np.sort((split.xyxy[rows] + 1e6 * split.class_id[rows, None])[~split.ignored[rows]], 0)


def _format_conflict(conflicts: list[tuple[_Image, _Image]], datasets: Sequence[Dataset]) -> str:
    first, second = sorted(conflicts[0], key=lambda image: image.dataset_index)
    files = " and its copy ".join(dict.fromkeys(os.fsdecode(image.file) for image in (first, second)))
    return escape_control_characters(
        f"{datasets[first.dataset_index].name} and {datasets[second.dataset_index].name} label the same image "
        f"differently: {files} ({len(conflicts)} in total). Pass only the dataset with the correct labels, or remove "
        "these images from the other. If only the class names differ, add --class-map OLD=NEW."
    )
