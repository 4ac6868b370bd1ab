"""Recognizes the frames of videos among a dataset's images, by their numbered file names and constant size."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from typing import NamedTuple, Sequence

import numpy as np

from edgeyolo_core.common.text_io import normalize_unicode
from edgeyolo_core.datasets.frame_names import parse_frame_name, strip_upload_prefix

# Roboflow exports clip_mp4-7.jpg as clip_mp4-7_jpg.rf.HASH.jpg.
_ROBOFLOW_SUFFIX = re.compile(r"[._]rf[._][0-9a-f]{32}|\.rf\..*")
# Applied to the reversed name, so that it needs no backtracking. A timestamp may have a fractional part.
_REVERSED_LAST_NUMBER = re.compile(r"\D*((?:\d+\.)?\d+)(.*)", re.ASCII | re.DOTALL)
# A number that fewer names share a prefix for is not the frame index, as in 0042_cam0.png and 0042_cam1.png.
_MIN_NAMES_FOR_PREFIX = 3
# Consecutive photographs of COCO or VOC rarely have equal sizes, while a video's frames always do.
_MIN_EQUAL_SIZE_FRACTION = 0.8


class FrameSequence(NamedTuple):
    """The images that come from one recording."""

    directory: str
    prefix: str
    """The part of the file names before the frame index."""
    frames: list[tuple[float, int]]
    """Each image's frame index and its index in the caller's list, sorted. Copies of a frame share a frame index."""


def find_frame_sequences(files: Sequence[str], sizes_wh: np.ndarray) -> list[FrameSequence]:
    """Return the sequences of two or more frames among the image paths `files`, whose sizes are `sizes_wh`.

    Numbered photographs of one size cannot be told from frames by this rule, so they form a sequence too.
    """
    sizes = sizes_wh.tolist()
    sequences = []
    for (directory, prefix), frames in _group_by_prefix(files).items():
        frames.sort()
        equal_size_count = sum(sizes[first] == sizes[second] for (_, first), (_, second) in zip(frames, frames[1:]))
        if frames[0][0] < frames[-1][0] and equal_size_count >= _MIN_EQUAL_SIZE_FRACTION * (len(frames) - 1):
            sequences.append(FrameSequence(directory, prefix, frames))
    return sequences


def _group_by_prefix(files: Sequence[str]) -> dict[tuple[str, str], list[tuple[float, int]]]:
    """Map each (directory, prefix) to the (frame index, image index) pairs of its numbered `files`."""
    numbered_files = []
    for image_index, file in enumerate(files):
        directory, _, name = file.rpartition("/")
        if parsed := _parse_file_name(normalize_unicode(name)):
            numbered_files.append((directory, *parsed, image_index))
    name_counts = Counter((directory, prefix) for directory, prefix, _, _ in numbered_files)
    groups = defaultdict(list)
    for directory, prefix, frame_index, image_index in numbered_files:
        parsed = _split_last_number(prefix) if name_counts[directory, prefix] < _MIN_NAMES_FOR_PREFIX else None
        group_prefix, group_index = parsed or (prefix, frame_index)
        groups[directory, group_prefix].append((group_index, image_index))
    return groups


def _parse_file_name(name: str) -> tuple[str, float] | None:
    return parse_frame_name(name) or _split_last_number(os.path.splitext(strip_upload_prefix(name))[0])


def _split_last_number(text: str) -> tuple[str, float] | None:
    """Return the part of `text` before its last number and that number, or None if it has no digit."""
    match = _REVERSED_LAST_NUMBER.match(_ROBOFLOW_SUFFIX.sub("", text)[::-1])
    return (match[2][::-1], float(match[1][::-1])) if match else None
