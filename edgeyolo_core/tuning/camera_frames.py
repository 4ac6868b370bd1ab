"""The throughput and AP of a detector on dataset images that are converted to the camera's frame size."""

from __future__ import annotations

import time
from dataclasses import replace
from itertools import cycle
from typing import Sequence

import numpy as np

from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.imaging.letterbox import Letterbox, apply_letterbox
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.pipeline import Pipeline
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.tuning.search import Timing
from edgeyolo_core.tuning.transport_cost import add_transport_time

_TIMING_FRAME_COUNT = 4


def create_timing_frames(split: Split, camera_wh: tuple[int, int]) -> list[np.ndarray]:
    """Return the images of `split` with the most objects, for which NMS is slowest, stretched to `camera_wh`."""
    indices = np.argsort(-np.diff(split.box_offsets), kind="stable")[:_TIMING_FRAME_COUNT]
    return [_create_frame(split, index, camera_wh, "stretch")[0] for index in indices]


def time_pipeline(detector: Detector, frames: Sequence[np.ndarray], duration_s: float) -> Timing:
    """Saturate a `Pipeline` with `frames` for at least `duration_s`, after loading the network for their size.

    The frames are submitted as independent images, so every tile runs, as in the node's worst case.
    """
    height, width = frames[0].shape[:2]
    detector.warm_up([(width, height)])
    delivery_times: list[float] = []
    deadline = time.perf_counter() + duration_s
    pipeline: Pipeline[np.ndarray] = Pipeline(detector, lambda _: delivery_times.append(time.perf_counter()))
    with pipeline:
        for frame_count, frame in enumerate(cycle(frames)):
            if frame_count > _TIMING_FRAME_COUNT and time.perf_counter() >= deadline:
                break
            pipeline.submit(frame)
    statistics = pipeline.statistics
    # Not `latency_s`, which includes the time in the saturated queues.
    stages_s = statistics.preprocess_s + statistics.inference_s + statistics.postprocess_s
    pipeline_period_s = float(np.diff(delivery_times).mean())
    period_s = add_transport_time(pipeline_period_s, frames[0].nbytes, detector.backend.is_asynchronous)
    return Timing(1 / period_s, 1000 * stages_s / statistics.processed)


def detect_in_camera_frames(detector: Detector, split: Split, camera_wh: tuple[int, int]) -> list[Detections]:
    """Letterbox each image of `split` into a frame of `camera_wh`, and return its detections in the image's pixels.

    So the input size and the tiles scale objects as they will the camera's, and TensorRT runs the engines that were
    timed.
    """
    results = []
    for index in ProgressBar(range(len(split)), "Evaluating", leave=False, disable=None):
        frame, letterbox = _create_frame(split, index, camera_wh, "letterbox")
        detections = detector(frame)
        results.append(replace(detections, xyxy=letterbox.unscale_boxes(detections.xyxy)))
    return results


def _create_frame(split: Split, index: int, camera_wh: tuple[int, int], fit: str) -> tuple[np.ndarray, Letterbox]:
    frame = np.empty((camera_wh[1], camera_wh[0], 3), np.uint8)
    return frame, apply_letterbox(read_split_image(split, index), frame, fit)
