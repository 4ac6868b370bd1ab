"""Selects the validation images of a dataset that has no validation split.

Resuming a run and evaluating a model depend on the selection, so any change to it needs a new `HOLDOUT_VERSION`.
"""

from __future__ import annotations

import hashlib
import math
import os
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple, Sequence

import numpy as np

from edgeyolo_core.datasets.frame_sequences import FrameSequence, find_frame_sequences

if TYPE_CHECKING:
    from edgeyolo_core.datasets.dataset import Split

HOLDOUT_VERSION = 2
NAME_HASH_VERSION = 1
"""The version that assigned each image by a hash of its name, even a frame of a video."""
_HOLDOUT_FRACTION = 0.15
# A holdout outside these limits is replaced by another method's.
_MIN_FRACTION = 0.06
_MAX_FRACTION = 0.34

# A frame is held out if its index is in this range times a power of two: 45 to 50, 90 to 100, 180 to 201 and so on.
# That is 6 to 22% of a recording of any length, and does not depend on which other frames the dataset has.
_BLOCK_RANGE = (1.4, 1.575)
_MIN_BLOCK_INDEX = 32
# A shorter sequence is assigned as a whole. The second limit applies if the dataset has too few sequences for that.
_MIN_DIVISIBLE_FRAME_COUNTS = (10, 3)
# The gap beside a block, in frames: a fraction of the frame index within limits, and at most a fraction of the span.
_GAP_INDEX_FRACTION = 0.025
_GAP_LIMITS = (3, 30)
_GAP_SPAN_FRACTION = 0.05
# Frames that `label` selected have numbers below this, and a median distance above this multiple of the smallest.
_MAX_FRAME_INDEX = 10**6
_MIN_IRREGULARITY = 1.5
# The examples of a rarer class are all needed for training.
_MIN_UNITS_FOR_CLASS = 3
_MAX_ADJUSTMENT_ROUNDS = 4
_MAX_FRACTION_WITH_RARE_CLASSES = 0.25
# Distances between `_Units.positions`. The tolerance covers the rounding of their cumulative sum.
_NEIGHBOR_DISTANCE = 1 + 1e-6
_UNRELATED_DISTANCE = 2.0


class _Units(NamedTuple):
    """The indivisible groups of images: a frame or photograph with its augmented copies, or a short sequence.

    They are ordered by their priority for the holdout: by the hash of their name, then by descending frame index.
    """

    image_units: np.ndarray
    """(images,) each image's unit index."""
    positions: np.ndarray
    """(units,) ascending coordinates. Two units within `_NEIGHBOR_DISTANCE` must not be in different splits."""
    is_held_out: np.ndarray
    """(units,) the assignment by name alone."""


def select_holdout(split: Split, version: int = HOLDOUT_VERSION) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the training images and of the validation images of `split`, by the algorithm `version`.

    The frames in the gaps between them are in neither mask. One mask is empty if `split` cannot be divided.
    """
    # Roboflow names the augmented copies of one image NAME.rf.HASH, and they must stay in one split.
    hashes = np.array([_hash_name(name.partition(b".rf.")[0]) for name in split.get_file_names()])
    is_labeled = np.isin(np.arange(len(split)), split.box_image_indices[~split.ignored])
    if version != NAME_HASH_VERSION:
        sequences = find_frame_sequences(list(map(os.fsdecode, split.files)), split.sizes_wh)
        is_required = is_labeled | ~is_labeled.any()
        candidates = []
        for min_frame_count in _MIN_DIVISIBLE_FRAME_COUNTS:
            is_train, is_val = _assign_units(_create_units(hashes, sequences, min_frame_count), split, is_labeled)
            if is_train[is_required].any() and is_val[is_required].any():
                if is_val.mean() <= _MAX_FRACTION:
                    return is_train, is_val
                candidates.append((is_train, is_val))
        if candidates:
            return min(candidates, key=lambda masks: masks[1].sum())
    is_val = _select_by_name_hash(hashes, is_labeled)
    return ~is_val, is_val


def _hash_name(name: bytes) -> float:
    """Return a hash of `name` that is uniform from 0 to 1."""
    return int(hashlib.sha256(name).hexdigest()[:8], 16) / 16**8


def _select_by_name_hash(hashes: np.ndarray, is_labeled: np.ndarray) -> np.ndarray:
    is_val = ((hashes < _HOLDOUT_FRACTION) | (hashes == hashes.min())) & (hashes < hashes.max())
    # mAP is undefined without ground truth, so hold out a labeled image if there is more than one.
    if is_labeled.sum() > 1 and not is_val[is_labeled].any():
        is_val |= hashes == hashes[is_labeled].min()
    return is_val


def _create_units(name_hashes: np.ndarray, sequences: Sequence[FrameSequence], min_frame_count: int) -> _Units:
    """Group the images. Only the `sequences` with at least `min_frame_count` frames are divided into their frames."""
    hashes = name_hashes.copy()
    is_held_out = hashes < _HOLDOUT_FRACTION
    ranks_from_end = np.zeros(len(hashes), np.int64)
    steps = np.full(len(hashes), _UNRELATED_DISTANCE)
    sequence_numbers = np.zeros(len(hashes), np.int64)
    for sequence_number, (sequence, name) in enumerate(zip(sequences, _get_unique_names(sequences)), 1):
        image_indices = [image_index for _, image_index in sequence.frames]
        sequence_hash = _hash_name(os.fsencode(name))
        hashes[image_indices] = sequence_hash
        sequence_numbers[image_indices] = sequence_number
        if len({frame_index for frame_index, _ in sequence.frames}) < min_frame_count:
            is_held_out[image_indices] = sequence_hash < _HOLDOUT_FRACTION
            continue
        frame_indices, ranks = np.unique([frame_index for frame_index, _ in sequence.frames], return_inverse=True)
        is_held_out[image_indices] = _select_blocks(frame_indices)[ranks]
        ranks_from_end[image_indices] = len(frame_indices) - 1 - ranks
        steps[image_indices] = _compute_steps(frame_indices)[ranks]
    keys = np.column_stack([hashes, sequence_numbers, ranks_from_end])
    _, first_images, image_units = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return _Units(image_units.ravel(), np.cumsum(steps[first_images]), is_held_out[first_images])


def _get_unique_names(sequences: Sequence[FrameSequence]) -> list[str]:
    """Return each sequence's prefix, with a relative directory if another has the same prefix, as in MOT."""
    prefix_counts = Counter(sequence.prefix for sequence in sequences)
    directories = [sequence.directory for sequence in sequences if prefix_counts[sequence.prefix] > 1]
    root_length = len(os.path.commonpath(directories)) if directories else 0
    return [
        f"{directory[root_length:]}/{prefix}" if prefix_counts[prefix] > 1 else prefix
        for directory, prefix, _ in sequences
    ]


def _select_blocks(frame_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the held-out frames among the ascending `frame_indices` of one sequence."""
    mantissas = 2 * np.frexp(frame_indices)[0]
    is_in_block = (frame_indices >= _MIN_BLOCK_INDEX) & (mantissas >= _BLOCK_RANGE[0]) & (mantissas < _BLOCK_RANGE[1])
    if _MIN_FRACTION <= is_in_block.mean() <= _MAX_FRACTION:
        return is_in_block
    # The sequence is short, or its numbers start far from 0, as timestamps do.
    frame_count = len(frame_indices)
    return np.arange(frame_count) >= frame_count - math.ceil(_HOLDOUT_FRACTION * frame_count)


def _compute_steps(frame_indices: np.ndarray) -> np.ndarray:
    """Return each frame's distance to the next, in gap widths.

    It is at most 1, so a gap has at least one image, unless the numbers are known to count frames.
    """
    distances = np.diff(frame_indices)
    max_gap = _GAP_SPAN_FRACTION * (frame_indices[-1] - frame_indices[0])
    gaps = np.minimum(np.clip(_GAP_INDEX_FRACTION * frame_indices[:-1], *_GAP_LIMITS), max_gap)
    steps = np.minimum(distances / gaps, 1)
    # Consecutive frames that are named by timestamp are far apart too, but have large or evenly spaced numbers.
    if frame_indices[-1] < _MAX_FRAME_INDEX and np.median(distances) > _MIN_IRREGULARITY * distances.min():
        steps[distances > _GAP_LIMITS[1]] = _UNRELATED_DISTANCE
    return np.append(steps, _UNRELATED_DISTANCE)


def _assign_units(units: _Units, split: Split, is_labeled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the image masks for `units`, adjusted so that each class is in train and, if possible, in val."""
    unit_count = len(units.positions)
    # Background images count as one more class, with id 0.
    image_indices = np.concatenate([split.box_image_indices[~split.ignored], np.flatnonzero(~is_labeled)])
    class_ids = np.concatenate([split.class_id[~split.ignored] + 1, np.zeros((~is_labeled).sum(), np.int64)])
    # The distinct (class, unit) pairs, sorted by class and then by priority.
    pair_keys = np.unique(class_ids * unit_count + units.image_units[image_indices])
    pair_classes, pair_units = np.divmod(pair_keys, unit_count)

    def find_pairs_of_missing_classes(unit_mask: np.ndarray) -> np.ndarray:
        return np.bincount(pair_classes, unit_mask[pair_units])[pair_classes] == 0

    def restore_training_classes(is_val: np.ndarray) -> np.ndarray:
        is_needed = np.zeros(unit_count, bool)
        is_needed[pair_units[find_pairs_of_missing_classes(~_add_neighbors(is_val, units.positions))]] = True
        return is_val & ~_add_neighbors(is_needed, units.positions)

    is_val = restore_training_classes(units.is_held_out)
    class_sizes = np.bincount(pair_classes)[pair_classes]
    class_starts = np.searchsorted(pair_classes, pair_classes)
    is_eligible = class_sizes >= _MIN_UNITS_FOR_CLASS
    for _ in range(_MAX_ADJUSTMENT_ROUNDS):
        preceding_counts = np.cumsum(is_eligible) - is_eligible
        is_first_of_class = preceding_counts - preceding_counts[class_starts] < _HOLDOUT_FRACTION * class_sizes
        is_added = find_pairs_of_missing_classes(is_val) & is_eligible & is_first_of_class
        # With many rare classes, the more frequent ones take precedence.
        added_units = pair_units[is_added][np.argsort(-class_sizes[is_added], kind="stable")]
        is_val[added_units[: max(0, math.ceil(_MAX_FRACTION_WITH_RARE_CLASSES * unit_count) - is_val.sum())]] = True
        # Another class may need these units for training, and then the next round tries others.
        is_eligible &= ~is_val[pair_units]
        is_val = restore_training_classes(is_val)
    return ~_add_neighbors(is_val, units.positions)[units.image_units], is_val[units.image_units]


def _add_neighbors(unit_mask: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `unit_mask`, extended to every unit within `_NEIGHBOR_DISTANCE` of it."""
    selected = positions[unit_mask]
    starts = np.searchsorted(selected, positions - _NEIGHBOR_DISTANCE)
    return starts < np.searchsorted(selected, positions + _NEIGHBOR_DISTANCE)
