"""Runs a detector on every image of a dataset split."""

from __future__ import annotations

import threading
from collections import defaultdict
from functools import partial

from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.imaging.letterbox import compute_adaptive_input_wh
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.pipeline import Pipeline, PipelineResult, raise_bad_frame
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.structures.detections import Detections


def detect_in_split(detector: Detector, split: Split, stop: threading.Event) -> list[Detections]:
    """Return the result of `detector` for each image of `split`. Decoding and NMS overlap with inference.

    Args:
        detector: The detector to run.
        split: The images.
        stop: The `stop` event of `detector`. Networks load on another thread, which `KeyboardInterrupt` cannot cancel.

    Raises:
        BadFrame: An image cannot be decoded, or needs too many tiles.
        Cancelled: `stop` was set.
    """
    detections: dict[int, Detections] = {}

    def store_result(result: PipelineResult[int]) -> None:
        if stop.is_set():
            raise Cancelled("Detecting")
        detections[result.frame] = result.detections

    # With static shapes, the first image selects the input size, so another order would change the results.
    is_reorderable = not detector.backend.requires_static_shapes
    image_indices = _group_by_input_size(split, detector.model.info) if is_reorderable else range(len(split))
    decode = partial(read_split_image, split)
    with Pipeline(detector, store_result, decode=decode, on_bad_frame=raise_bad_frame) as pipeline:
        for image_index in ProgressBar(image_indices, "Detecting", leave=False, disable=None):
            pipeline.submit(image_index)
    return [detections[image_index] for image_index in range(len(split))]


def _group_by_input_size(split: Split, info: ModelInfo) -> list[int]:
    """Return the image indices grouped by input size, with the largest group first.

    A backend optimizes a network for each of the first shapes, and replans its dynamic network at every change.
    """
    groups = defaultdict(list)
    for index in range(len(split)):
        groups[compute_adaptive_input_wh(split.get_size_wh(index), info.default_wh, info.stride)].append(index)
    return [index for group in sorted(groups.values(), key=len, reverse=True) for index in group]
