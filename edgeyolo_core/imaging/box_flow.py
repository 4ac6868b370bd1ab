"""Measures the motion of bounding boxes between two frames, after Median Flow (Kalal et al., ICPR 2010)."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes

# The points of a box are a square grid. It has fewer points in a crowded frame, whose boxes are small.
_MAX_GRID_SIDE = 4
_MIN_GRID_SIDE = 2
_POINT_BUDGET = 400
# The fraction of a box's width and height that the grid spans. The margin is mostly background.
_INTERIOR_EXTENT = 0.6
_WINDOW_PX = 11
_PYRAMID_LEVELS = 3
_TERMINATION = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)
_MAX_ROUND_TRIP_ERROR_PX = 1.0
_MIN_VALID_FRACTION = 0.125
_MAX_SCALE_CHANGE = 0.05
# Keeps the scale near 1 where the points are so close together that their noise would dominate it.
_SCALE_PRIOR_PX = 10.0


class BoxMotion(NamedTuple):
    """The motion of n boxes.

    Attributes:
        shift: The (n, 2) displacements of their centers in pixels.
        scale: The (n,) ratios of their new sizes to their old ones.
        is_measured: (n,) False where too few points could be tracked, so that `shift` and `scale` are meaningless.
    """

    shift: np.ndarray
    scale: np.ndarray
    is_measured: np.ndarray


def create_flow_image(image: LazyImage, size_wh: tuple[int, int]) -> np.ndarray:
    """Return `image` in grayscale at `size_wh`. Decoding may raise `BadFrame`."""
    pixels = image.decode_at_least(size_wh)
    return cv2.cvtColor(pixels if pixels.shape[1::-1] == size_wh else cv2.resize(pixels, size_wh), cv2.COLOR_BGR2GRAY)


def measure_box_motion(previous_gray: np.ndarray, gray: np.ndarray, xyxy: np.ndarray) -> BoxMotion:
    """Return the motion of the boxes `xyxy`, at least one, from `previous_gray` to `gray`, which has the same size."""
    side = int(np.clip(np.sqrt(_POINT_BUDGET / len(xyxy)), _MIN_GRID_SIDE, _MAX_GRID_SIDE))
    motion = _track_grids(previous_gray, gray, xyxy, side, _INTERIOR_EXTENT)
    (failed_rows,) = (~motion.is_measured).nonzero()
    if len(failed_rows):
        # An object without texture can still be tracked by its outline.
        for values, retried_values in zip(motion, _track_grids(previous_gray, gray, xyxy[failed_rows], side, 1.0)):
            values[failed_rows] = retried_values
    return motion


def _track_grids(previous_gray: np.ndarray, gray: np.ndarray, xyxy: np.ndarray, side: int, extent: float) -> BoxMotion:
    """Track a grid of `side` x `side` points that spans the fraction `extent` of each box."""
    steps = np.linspace(-extent / 2, extent / 2, side)
    offsets = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) * compute_box_sizes(xyxy)[:, None]
    points = (compute_box_centers(xyxy)[:, None] + offsets).astype(np.float32)
    moved_points, is_valid = _track_points(previous_gray, gray, points)
    returned_points, has_returned = _track_points(gray, previous_gray, moved_points)
    is_valid &= has_returned & (np.linalg.norm(returned_points - points, axis=2) < _MAX_ROUND_TRIP_ERROR_PX)
    flow = np.where(is_valid[..., None], moved_points - points, 0)

    # The expansion between two points is their relative flow along the line that joins them, over their distance.
    first, second = np.triu_indices(side * side, 1)
    separations = offsets[:, first] - offsets[:, second]
    expansions = ((flow[:, first] - flow[:, second]) * separations).sum(2) / (
        (separations**2).sum(2) + _SCALE_PRIOR_PX**2
    )
    # The size changes only as far as three quarters of the pairs agree, since limbs and occluders also move apart.
    lower, upper = _compute_quantiles(expansions, is_valid[:, first] & is_valid[:, second], (0.25, 0.75))
    expansion = (np.maximum(lower, 0) + np.minimum(upper, 0)).clip(-_MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE)
    center_flow = flow - expansion[:, None, None] * offsets
    shift = np.stack([_compute_quantiles(center_flow[..., axis], is_valid, (0.5,))[0] for axis in range(2)], 1)
    return BoxMotion(shift, 1 + expansion, is_valid.mean(1) >= _MIN_VALID_FRACTION)


def _track_points(source: np.ndarray, target: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in `target` of the (n, k, 2) `points` of `source`, and the (n, k) mask of those found."""
    flat_points = points.reshape(-1, 2)
    moved_points, status, _ = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        flat_points,
        flat_points.copy(),
        winSize=(_WINDOW_PX, _WINDOW_PX),
        maxLevel=_PYRAMID_LEVELS,
        criteria=_TERMINATION,
    )
    return moved_points.reshape(points.shape), status.reshape(points.shape[:2]) == 1


def _compute_quantiles(values: np.ndarray, is_valid: np.ndarray, quantiles: tuple[float, ...]) -> np.ndarray:
    """Return the (quantiles, rows) `quantiles` of the valid `values`, or 0 for a row without any.

    `np.nanquantile` loops over the rows in Python.
    """
    counts = is_valid.sum(1)
    ordered = np.sort(np.where(is_valid, values, np.inf), 1)
    positions = np.outer(quantiles, np.maximum(counts - 1, 0))
    below, above = (ordered[np.arange(len(values)), bound(positions).astype(int)] for bound in (np.floor, np.ceil))
    return np.where(counts > 0, (below + above) / 2, 0)
