"""Arithmetic on bounding boxes in xyxy format: (n, 4) arrays of left, top, right and bottom."""

from __future__ import annotations

import numpy as np

_EPSILON = 1e-30


def compute_box_centers(xyxy: np.ndarray) -> np.ndarray:
    """Return the (n, 2) x and y of the centers of the boxes `xyxy`."""
    return (xyxy[:, :2] + xyxy[:, 2:]) / 2


def compute_box_sizes(xyxy: np.ndarray) -> np.ndarray:
    """Return the (n, 2) widths and heights of the boxes `xyxy`."""
    return xyxy[:, 2:] - xyxy[:, :2]


def compute_pairwise_intersection(xyxy_a: np.ndarray, xyxy_b: np.ndarray) -> np.ndarray:
    """Return the (n, m) areas of the intersections of the n boxes `xyxy_a` with the m boxes `xyxy_b`."""
    return _compute_intersection(xyxy_a[:, None], xyxy_b)


def compute_pairwise_iou(xyxy_a: np.ndarray, xyxy_b: np.ndarray) -> np.ndarray:
    """Return the (n, m) IoU matrix of the n boxes `xyxy_a` and the m boxes `xyxy_b`."""
    intersection = compute_pairwise_intersection(xyxy_a, xyxy_b)
    union = compute_box_sizes(xyxy_a).prod(1)[:, None] + compute_box_sizes(xyxy_b).prod(1) - intersection
    return intersection / np.maximum(union, _EPSILON)


def compute_paired_iou(xyxy_a: np.ndarray, xyxy_b: np.ndarray) -> np.ndarray:
    """Return the (n,) IoU of each of the n boxes `xyxy_a` with the box at the same index of `xyxy_b`."""
    intersection = _compute_intersection(xyxy_a, xyxy_b)
    union = compute_box_sizes(xyxy_a).prod(1) + compute_box_sizes(xyxy_b).prod(1) - intersection
    return intersection / np.maximum(union, _EPSILON)


def _compute_intersection(xyxy_a: np.ndarray, xyxy_b: np.ndarray) -> np.ndarray:
    overlap_wh = np.minimum(xyxy_a[..., 2:], xyxy_b[..., 2:]) - np.maximum(xyxy_a[..., :2], xyxy_b[..., :2])
    return np.maximum(overlap_wh[..., 0], 0) * np.maximum(overlap_wh[..., 1], 0)
