"""Cuts the best view of each mapped object out of the recorded images."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Iterable

import numpy as np

from edgeyolo_core.streams.frames import Frame
from edgeyolo_core.streams.sinks import write_image

# The context around a box: a fraction of its long side, and at least a number of pixels.
_MARGIN_FRACTION = 0.2
_MIN_MARGIN_PX = 16


def write_crops(output_directory: Path, objects: np.ndarray, frames: Iterable[Frame]) -> dict[int, str]:
    """Write `crops/ID.jpg` in `output_directory` for each of `objects`, and return these relative paths by id.

    `frames` are those from which the map was built. Only the ones with a best view are decoded.
    """
    objects_by_time = defaultdict(list)
    for record in objects:
        objects_by_time[record["view_s"]].append(record)
    paths = {}
    remaining_frames = iter(frames)
    # The bag may be corrupt after the last view.
    while objects_by_time and (frame := next(remaining_frames, None)):
        if records := objects_by_time.pop(frame.time_s, None):
            image = frame.read_image()
            for record in records:
                path = paths[int(record["id"])] = f"crops/{record['id']}.jpg"
                write_image(output_directory / path, _crop_box(image, record["view_xyxy"]))
    return paths


def _crop_box(image: np.ndarray, xyxy: np.ndarray) -> np.ndarray:
    margin = max(_MARGIN_FRACTION * (xyxy[2:] - xyxy[:2]).max(), _MIN_MARGIN_PX)
    left, top, right, bottom = np.maximum(np.rint(xyxy + margin * np.array([-1, -1, 1, 1])), 0).astype(int)
    return image[top:bottom, left:right]
