"""Finds the points inside each of many boxes, in time that is about linear in the inputs and the result."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.structures.index_pairs import expand_ranges

# Up to this many combinations, testing them all is faster than sorting.
_MAX_DENSE_PAIR_COUNT = 4096


def find_points_in_boxes(points_xy: np.ndarray, xyxy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the point indices and the box indices of all pairs where one of `points_xy` is inside one of `xyxy`."""
    if len(points_xy) * len(xyxy) <= _MAX_DENSE_PAIR_COUNT:
        is_inside = _is_inside(points_xy[:, None], xyxy)
        point_indices, box_indices = np.nonzero(is_inside)
        return point_indices, box_indices
    # The points are sorted by y into strips of equal count, and by x within each. A box covers one range per strip.
    point_count = len(points_xy)
    y_order, x_order = np.argsort(points_xy[:, 1]), np.argsort(points_xy[:, 0])
    sorted_y, sorted_x = points_xy[y_order, 1], points_xy[x_order, 0]
    y_starts, y_stops = np.searchsorted(sorted_y, xyxy[:, 1]), np.searchsorted(sorted_y, xyxy[:, 3], "right")
    x_starts, x_stops = np.searchsorted(sorted_x, xyxy[:, 0]), np.searchsorted(sorted_x, xyxy[:, 2], "right")
    strip_length = max(int(np.median(y_stops - y_starts)), int(point_count**0.5))
    keys = np.empty(point_count, np.int64)
    keys[y_order] = np.arange(point_count) // strip_length * point_count
    keys[x_order] += np.arange(point_count)
    order = np.argsort(keys)
    keys = keys[order]

    box_indices, strips = expand_ranges(y_starts // strip_length, (y_stops - 1) // strip_length + 1)
    range_indices, positions = expand_ranges(
        np.searchsorted(keys, strips * point_count + x_starts[box_indices]),
        np.searchsorted(keys, strips * point_count + x_stops[box_indices]),
    )
    point_indices, box_indices = order[positions], box_indices[range_indices]
    is_inside = _is_inside(points_xy[point_indices], xyxy[box_indices])
    return point_indices[is_inside], box_indices[is_inside]


def _is_inside(points_xy: np.ndarray, xyxy: np.ndarray) -> np.ndarray:
    x, y = points_xy[..., 0], points_xy[..., 1]
    return (x >= xyxy[:, 0]) & (y >= xyxy[:, 1]) & (x <= xyxy[:, 2]) & (y <= xyxy[:, 3])
