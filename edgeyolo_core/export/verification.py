"""Verification that an exported model computes the same outputs as its source."""

from __future__ import annotations

from typing import Callable

import cv2
import numpy as np
import onnx

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.common.errors import UserError

# Maps a batch of uint8 BGR images to predictions of shape (batch, cells, 5 + classes): box center, box size,
# objectness and class probabilities.
Reference = Callable[[np.ndarray], np.ndarray]

# The tolerances cover only FP32 rounding. A score's is mainly relative, since the probe images score near zero.
_BOX_ABSOLUTE_TOLERANCE_PX = 0.1
_BOX_RELATIVE_TOLERANCE = 0.002
_SCORE_ABSOLUTE_TOLERANCE = 1e-6
_SCORE_RELATIVE_TOLERANCE = 0.005


def create_probe_images(count: int, size_wh: tuple[int, int]) -> np.ndarray:
    """Return `count` deterministic uint8 images of multi-scale noise, independent across images and channels."""
    random = np.random.RandomState(0)
    width, height = size_wh

    def create_noise(block_size: int) -> np.ndarray:
        blocks = random.randint(0, 86, (height // block_size + 1, width // block_size + 1, 3), dtype=np.uint8)
        return cv2.resize(blocks, size_wh, interpolation=cv2.INTER_NEAREST)

    return np.stack([create_noise(2) + create_noise(12) + create_noise(64) for _ in range(count)])


def verify_model(model: onnx.ModelProto, reference: Reference, batch_size: int, size_wh: tuple[int, int]) -> None:
    """Raise `UserError` unless `model` matches `reference` on `batch_size` probe images of `size_wh`."""
    images = create_probe_images(batch_size, size_wh)
    verify_outputs(model, images, reference(images))


def verify_outputs(model: onnx.ModelProto, images: np.ndarray, predictions: np.ndarray) -> None:
    """Raise `UserError` unless the outputs of `model` for `images` match a `Reference`'s `predictions`."""
    batch_size, height, width, _ = images.shape
    outputs = load_graph(model, "the exported model")(images)
    if len(outputs) != batch_size:
        mismatch = f"the input has batch size {batch_size}, but the output has {len(outputs)}"
    else:
        mismatch = next(filter(None, map(describe_mismatch, outputs, predictions)), "")
    if mismatch:
        raise UserError(
            f"The exported model differs from its source at {width}x{height}: {mismatch}. Nothing was written."
        )


def describe_mismatch(candidates: np.ndarray, predictions: np.ndarray) -> str:
    """Return how `candidates` differs from the top K of `predictions`, or "" if they match.

    Args:
        candidates: The exported model's (K, 6) output for one image.
        predictions: The `Reference`'s (cells, 5 + classes) output for the same image.
    """
    class_scores = predictions[:, 4:5] * predictions[:, 5:]
    max_scores = class_scores.max(1)
    rows, padding = np.split(candidates, [len(predictions)])
    if np.isnan(predictions).any():
        return "the source outputs NaN"
    if (padding[:, 4] >= 0).any():
        return "it has more candidates than the source has cells"
    if not _is_score_close(rows[:, 4], np.sort(max_scores)[::-1][: len(rows)]).all():
        return "its scores are not the source's highest scores"

    # The order of nearly equal scores is arbitrary, so a row may match any cell that has its score.
    center = predictions[:, :2]
    size = predictions[:, 2:4]
    xyxy = np.concatenate([center - size / 2, center + size / 2], 1)
    tolerance = _BOX_ABSOLUTE_TOLERANCE_PX + _BOX_RELATIVE_TOLERANCE * np.tile(np.abs(size), 2)
    # Contiguous copies, since the loop scans them for each row.
    left = xyxy[:, 0].copy()
    left_tolerance = tolerance[:, 0].copy()
    for rank, row in enumerate(rows):
        indices = np.flatnonzero(np.abs(left - row[0]) <= left_tolerance)
        has_same_box = (np.abs(xyxy[indices] - row[:4]) <= tolerance[indices]).all(1)
        has_same_score = _is_score_close(row[4], max_scores[indices])
        has_same_class = _is_score_close(class_scores[indices, int(row[5])], max_scores[indices])
        if not (has_same_box & has_same_score & has_same_class).any():
            return f"candidate {rank} has a box or class that the source does not predict"
    return ""


def _is_score_close(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.abs(actual - expected) <= _SCORE_ABSOLUTE_TOLERANCE + _SCORE_RELATIVE_TOLERANCE * expected
