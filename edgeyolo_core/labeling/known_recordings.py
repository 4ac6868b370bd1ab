"""Recognizes a recording of which the dataset already has frames, so that more of them do not leak across splits.

Pixels identify it, since files are renamed and labeling tools discard metadata. In this module, `matches` is
`DiverseFrameSelector.existing_matches`, whose image indices refer to `DatasetLayout.image_paths`.
"""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.frame_names import UNNAMED_RECORDING, FrameName, parse_frame_name, sanitize_name_component
from edgeyolo_core.datasets.frame_sequences import find_frame_sequences
from edgeyolo_core.labeling.existing_dataset import DatasetLayout
from edgeyolo_core.labeling.recordings import Recording, SelectedFrame

log = logging.getLogger(__name__)

# Fewer equal frames, such as a black first frame, do not identify a recording that has another name.
_MIN_MATCHING_FRAMES = 3


def find_existing_name(recording: Recording, layout: DatasetLayout, matches: set[tuple[int, int]]) -> str | None:
    """Return the name under which `layout` has frames of `recording` with the same frame indices, or None."""
    match_flags = defaultdict(list)
    for image_index, path in enumerate(layout.image_paths):
        if frame_name := _parse_existing_name(path, recording):
            is_match = (recording.first_index + frame_name.frame_index, image_index) in matches
            match_flags[frame_name.recording].append(is_match and frame_name.frame_index < recording.frame_count)
    for name, flags in match_flags.items():
        has_same_name = re.fullmatch(rf"{recording.default_name}(-\d+)?", name)
        if 2 * sum(flags) > len(flags) and (has_same_name or sum(flags) >= _MIN_MATCHING_FRAMES):
            return name
    return None


def remove_leaking_frames(
    frames: Sequence[SelectedFrame],
    layout: DatasetLayout,
    matches: set[tuple[int, int]],
    existing_names: Mapping[Recording, str | None],
) -> list[SelectedFrame]:
    """Return `frames` without those that could be in another split than an adjacent frame of `layout`.

    New frames are training data. So they must not be adjacent to a val or test image, nor, if `train` holds out val
    itself, to an image that it cannot relate to them by name. `existing_names` has each `find_existing_name`.

    Raises:
        UserError: No frame remains.
    """
    if not (matches and "train" in layout.splits):
        return list(frames)
    evaluation_paths = {
        split.get_image_path(index)
        for name, split in layout.splits.items()
        if name != "train"
        for index in range(len(split))
    }
    leaking_frames: set[tuple[Recording, int]] = set()
    messages = []
    for recording, existing_name in existing_names.items():
        known_paths = _locate_existing_frames(recording, layout, matches)
        indices = [frame.frame_index for frame in frames if frame.recording is recording]
        unrelated_paths = {
            path
            for path in known_paths.values()
            if "val" not in layout.splits and not _has_recording_name(path, recording, existing_name)
        }
        adjacent_paths = _find_adjacent_paths(indices, known_paths, evaluation_paths | unrelated_paths)
        if adjacent_paths:
            leaking_frames.update((recording, index) for index in adjacent_paths)
            path = min(adjacent_paths.values())
            reason = (
                "val or test images, and would be trained on"
                if path in evaluation_paths
                else "images that are numbered differently, and `train` could hold out either. A dataset with its own "
                "val split accepts them"
            )
            messages.append(
                f"The dataset has frames of {recording.source_name}, such as {path.name}. {len(adjacent_paths)} "
                f"candidate frame(s) are not added, since they are adjacent to {reason}."
            )
    if len(leaking_frames) == len(frames):
        raise UserError(" ".join([*messages, "Append another recording."]))
    for message in messages:
        log.warning("%s", message)
    return [frame for frame in frames if (frame.recording, frame.frame_index) not in leaking_frames]


def _parse_existing_name(path: Path, recording: Recording) -> FrameName | None:
    """Call `parse_frame_name`. The result has `UNNAMED_RECORDING` if `path` is STEM_INDEX.jpg for `recording`."""
    frame_name = parse_frame_name(path.name)
    if frame_name and frame_name.frame_index < recording.frame_count:
        image_path = SelectedFrame(recording, frame_name.frame_index).image_path
        if image_path and sanitize_name_component(image_path.stem) == frame_name.recording:
            return FrameName(UNNAMED_RECORDING, frame_name.frame_index)
    return frame_name


def _has_recording_name(path: Path, recording: Recording, recording_name: str | None) -> bool:
    frame_name = _parse_existing_name(path, recording)
    return frame_name is not None and frame_name.recording == recording_name


def _locate_existing_frames(
    recording: Recording, layout: DatasetLayout, matches: set[tuple[int, int]]
) -> dict[int, Path]:
    """Map frame indices of `recording` to the existing images that they duplicate.

    An image counts only if most frames of its sequence are duplicated, since two recordings of a stationary camera
    have some frames in common.
    """
    matched_paths = {
        key - recording.first_index: layout.image_paths[image_index]
        for key, image_index in matches
        if 0 <= key - recording.first_index < recording.frame_count
    }
    duplicated_paths = set(matched_paths.values())
    paths = [split.get_image_path(index) for split in layout.splits.values() for index in range(len(split))]
    sizes_wh = np.concatenate([split.sizes_wh for split in layout.splits.values()])
    known_paths: set[Path] = set()
    # The splits may be in different directories.
    for sequence in find_frame_sequences([path.name for path in paths], sizes_wh):
        # Augmented copies have the number of their frame.
        match_count = len({number for number, index in sequence.frames if paths[index] in duplicated_paths})
        if match_count >= _MIN_MATCHING_FRAMES and 2 * match_count > len(dict(sequence.frames)):
            known_paths.update(paths[index] for _, index in sequence.frames)
    return {index: path for index, path in matched_paths.items() if path in known_paths}


def _find_adjacent_paths(indices: Sequence[int], known_paths: dict[int, Path], paths: set[Path]) -> dict[int, Path]:
    """Map each of the frame `indices` whose previous or next frame in `known_paths` is one of `paths` to that path."""
    known_indices = sorted(known_paths)
    # Beyond the first and last known frames, a source may continue with other content.
    max_distance = np.diff(known_indices).max(initial=0)
    return {
        index: known_paths[neighbor]
        for index, rank in zip(indices, np.searchsorted(known_indices, indices))
        for neighbor in known_indices[max(0, rank - 1) : rank + 1]
        if known_paths[neighbor] in paths and abs(index - neighbor) <= max_distance
    }
