"""The scored boxes that a zero-shot detector proposes in one frame."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edgeyolo_core.inference.nms import run_nms
from edgeyolo_core.structures.boxes import compute_box_sizes
from edgeyolo_core.structures.frame_mask import FrameMask

# A score of 0.002. These limits bound the memory, since the candidates of all frames are kept.
_MIN_LOGIT = -6.2
_MAX_CANDIDATES = 300


class Candidates(NamedTuple):
    """Boxes as parallel arrays, in descending order of `logit`.

    Attributes:
        xyxy: (n, 4) boxes in source pixels.
        logit: (n,) log-odds that the box matches the prompt of its class.
        class_id: (n,) indices of the prompts.
        embeddings: (n, d) float16 unit vectors of the boxes' appearance. d is 0 if the model has none.
    """

    xyxy: np.ndarray
    logit: np.ndarray
    class_id: np.ndarray
    embeddings: np.ndarray


def select_candidates(
    cxcywh: np.ndarray,
    logits: np.ndarray,
    embeddings: np.ndarray,
    size_wh: tuple[int, int],
    nms_iou: float,
    mask: FrameMask | None = None,
) -> Candidates:
    """Convert a network's outputs to candidates, with NMS within each class.

    Args:
        cxcywh: (n, 4) centers and sizes, as fractions of the image.
        logits: (n, class count) log-odds.
        embeddings: (n, d) unit vectors.
        size_wh: The size of the source image.
        nms_iou: The NMS threshold.
        mask: The image's excluded regions.
    """
    centers, half_sizes = cxcywh[:, :2], cxcywh[:, 2:] / 2
    xyxy = np.hstack([centers - half_sizes, centers + half_sizes]).clip(0, 1) * np.tile(size_wh, 2).astype(np.float32)
    is_valid = (compute_box_sizes(xyxy) >= 1).all(1)
    if mask:
        is_valid &= ~mask.find_masked_boxes(xyxy)
    rows, class_id = np.nonzero((logits >= _MIN_LOGIT) & is_valid[:, None])
    order = np.argsort(-logits[rows, class_id], kind="stable")
    kept = order[run_nms(xyxy[rows[order]], class_id[order], nms_iou, _MAX_CANDIDATES)]
    rows, class_id = rows[kept], class_id[kept]
    return Candidates(xyxy[rows], logits[rows, class_id], class_id, embeddings[rows].astype(np.float16))
