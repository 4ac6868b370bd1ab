"""K-means clustering of a dataset's bounding box sizes into anchors."""

from __future__ import annotations

import logging

import cv2
import numpy as np
import torch

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.models.heads.anchor_based import AnchorBasedHead
from edgeyolo_core.models.network import Network

log = logging.getLogger(__name__)


def fit_anchors(network: Network, split: Split, size_wh: tuple[int, int], tile: int = 0) -> None:
    """Replace the anchors of `network` with the clustered box sizes of `split`, at the input size `size_wh`.

    With a `tile` size, the boxes have the scale of the tiles.

    Raises:
        UserError: The network is anchor-free, or `split` has fewer distinct box sizes than the network has anchors.
    """
    anchor_buffers = [module.anchors for module in network.modules() if isinstance(module, AnchorBasedHead)]
    if not anchor_buffers:
        raise UserError("fit_anchors is true, but this network is anchor-free. Remove fit_anchors.")
    anchors_wh = _cluster_box_sizes(split, size_wh, tile, anchor_buffers[0].numel() // 2)
    for buffer in anchor_buffers:
        buffer.copy_(torch.from_numpy(anchors_wh).view_as(buffer))
    log.info("Fitted anchors: %s.", ", ".join(f"{width:.0f}x{height:.0f}" for width, height in anchors_wh))


def _cluster_box_sizes(split: Split, size_wh: tuple[int, int], tile: int, anchor_count: int) -> np.ndarray:
    """Return `anchor_count` widths and heights in input pixels, in order of increasing area."""
    box_sizes = np.maximum(split.compute_input_box_sizes(size_wh, tile), 1)
    # A head predicts a size as a multiple of its anchor, so distances are measured in log space.
    log_sizes = np.log(box_sizes)[~split.ignored].astype(np.float32)
    distinct_count = len(np.unique(log_sizes, axis=0))
    if distinct_count < anchor_count:
        raise UserError(
            f"fit_anchors needs at least {anchor_count} distinct box sizes, but the train split has {distinct_count}. "
            "Remove fit_anchors."
        )
    cv2.setRNGSeed(0)
    criteria = (cv2.TERM_CRITERIA_MAX_ITER | cv2.TERM_CRITERIA_EPS, 100, 1e-3)
    _, _, centers = cv2.kmeans(log_sizes, anchor_count, np.empty(0, np.int32), criteria, 5, cv2.KMEANS_PP_CENTERS)
    return np.exp(centers[centers.sum(1).argsort()])
