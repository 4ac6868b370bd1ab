"""The state of a frame inside the pipeline."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.tile_runner import TileOutputs
from edgeyolo_core.structures.frame_mask import FrameMask

NO_PIXELS = np.empty(0, np.uint8)


@dataclass(eq=False)
class Job:
    """One frame's state between the pipeline stages.

    Attributes:
        frame: The object that was submitted.
        camera: Its camera index.
        submit_time: The `time.perf_counter` of its submission.
        time_s: Its capture time.
        image: The decoded frame.
        mask: Its excluded regions, if its camera has a mask.
        is_keyframe: Whether the network runs on it. Otherwise boxes are carried into it by optical flow.
        gray: Its grayscale copy for optical flow, if `detect_interval` is above 1.
        segment: The index of its run of continuous frames. No box is carried from one segment into another.
        letterboxes: The transform of the image in `tensor`.
        tensor: The network input, which the inference stage replaces with the network output.
        preprocess_s: The duration of decoding and resizing.
        inference_s: The inference duration of its batch, including any tiles.
        tile_outputs: The network output for its tiles, if it has any.
    """

    frame: Any
    camera: int
    submit_time: float
    time_s: float
    image: LazyImage
    mask: FrameMask | None = None
    is_keyframe: bool = True
    gray: np.ndarray = field(default_factory=lambda: NO_PIXELS)
    segment: int = 0
    letterboxes: list[Letterbox] = field(default_factory=list)
    tensor: np.ndarray = field(default_factory=lambda: NO_PIXELS)
    preprocess_s: float = 0.0
    inference_s: float = 0.0
    tile_outputs: TileOutputs | None = None
