"""Detects a given validation split whose video frames are adjacent to training frames."""

from __future__ import annotations

import os
from pathlib import Path

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.common.text_io import escape_control_characters
from edgeyolo_core.datasets.dataset import Dataset
from edgeyolo_core.datasets.frame_sequences import find_frame_sequences
from edgeyolo_core.imaging.image_files import sample_indices_evenly
from edgeyolo_core.imaging.image_reader import read_image_file

# Contiguous blocks have a few adjacent frames at their ends, which affect mAP little.
_MIN_ADJACENT_FRACTION = 0.25
_MIN_SAMPLE_COUNT = 8
_MAX_SAMPLE_COUNT = 16
# Unrelated photographs reach this by chance in 0.2% of datasets, or up to 3.5% with the minimum sample.
_MIN_SIMILAR_FRACTION = 7 / 8
_THUMBNAIL_WH = (32, 32)


def describe_split_leakage(dataset: Dataset) -> str | None:
    """Return a warning if many val images of `dataset` are video frames adjacent to a training frame, else None.

    Names alone do not prove that, since photographs are numbered too. So a sample of those val images must also
    resemble their neighbors more than they resemble a distant training image.
    """
    train, val = dataset.splits.get("train"), dataset.splits.get("val")
    if not (train and val):
        return None
    files = list(map(os.fsdecode, np.concatenate([train.files, val.files])))
    triples = _find_adjacent_frames(files, np.concatenate([train.sizes_wh, val.sizes_wh]), len(train))
    if len(triples) < max(_MIN_SAMPLE_COUNT, _MIN_ADJACENT_FRACTION * len(val)):
        return None
    sample = [triples[index] for index in sample_indices_evenly(len(triples), _MAX_SAMPLE_COUNT)]
    if np.mean([_resembles_neighbor(*triple) for triple in sample]) < _MIN_SIMILAR_FRACTION:
        return None
    val_name, train_name, _ = map(os.path.basename, sample[0])
    return escape_control_characters(
        f"{len(triples)} of the {len(val)} val images of {dataset.name} are video frames adjacent to a training "
        f"frame, such as {val_name} and {train_name}, so mAP will be too high. Reserve whole recordings for val, or "
        "put all images in train, from which blocks of frames are then held out."
    )


def _find_adjacent_frames(files: list[str], sizes_wh: np.ndarray, train_count: int) -> list[tuple[str, str, str]]:
    """Return (val, adjacent train, distant train) files. The first `train_count` of `files` are the train split."""
    triples = []
    # The splits are usually in different directories.
    for sequence in find_frame_sequences(list(map(os.path.basename, files)), sizes_wh):
        image_indices = [image_index for _, image_index in sequence.frames]
        train_indices = [image_index for image_index in image_indices if image_index < train_count]
        preceding_train_count = 0
        for rank, image_index in enumerate(image_indices):
            if image_index < train_count:
                preceding_train_count += 1
            elif neighbors := [index for index in image_indices[max(0, rank - 1) : rank + 2] if index < train_count]:
                distant_index = train_indices[(preceding_train_count + len(train_indices) // 2) % len(train_indices)]
                triples.append((files[image_index], files[neighbors[0]], files[distant_index]))
    return triples


def _resembles_neighbor(file: str, neighbor_file: str, distant_file: str) -> bool:
    try:
        image, neighbor, distant = (
            cv2.resize(read_image_file(Path(path)), _THUMBNAIL_WH, interpolation=cv2.INTER_AREA)
            for path in (file, neighbor_file, distant_file)
        )
    except BadFrame:
        # Validation reads only a JPEG's header and end marker. Training reports a corrupt one.
        return False
    return cv2.norm(image, neighbor, cv2.NORM_L1) < cv2.norm(image, distant, cv2.NORM_L1)
