"""Merging of the detections of a full frame and of its tiles.

Two box representations are used. A signed box is (-left, -top, right, bottom), so that an intersection is an
elementwise minimum. The visibility bounds of a box are a signed box too: the tile edge on each side where that edge
truncates the box, and infinity on the other sides. Arrays of both have the shape (4, n).
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.class_thresholds import get_class_thresholds
from edgeyolo_core.inference.nms import count_neighbors, list_neighbor_pairs, select_detections, suppress_pairs
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.frame_mask import FrameMask

# A box this close to a tile's edge, in input pixels, may be truncated: predicted boxes rarely reach the edge itself.
_EDGE_MARGIN_PX = 16.0
# A truncated box with over this fraction of its area inside a larger box is a fragment of that object.
_FRAGMENT_CONTAINMENT = 0.7
# Box pairs compared at once, which bounds the memory.
_PAIRS_PER_CHUNK = 200_000
# Converts between xyxy and signed boxes.
_SIGNS = np.array([-1, -1, 1, 1], np.float32)


def merge_tile_detections(
    candidates: Sequence[np.ndarray],
    letterboxes: Sequence[Letterbox],
    settings: PostprocessSettings,
    classes: tuple[str, ...],
    max_candidates: int | None = None,
    mask: FrameMask | None = None,
) -> Detections:
    """Return one frame's detections, from the `candidates` and `letterboxes` of the full frame and then of each tile.

    A tile contains only a fragment of an object on its edge, whose IoU with the full box is too low for plain NMS. So
    two boxes are compared only within the region visible to both, and a truncated box is extended by its duplicates.
    Duplicates that are not truncated are averaged. The other parameters and the exception are those of
    `select_detections`. The limit of `settings` is the entire frame's, and a crowd in one tile may use all of it.
    """
    max_detections = settings.resolve_max_detections()
    per_image = [
        select_detections(rows, letterbox, settings, classes, max_candidates, mask)
        for rows, letterbox in zip(candidates, letterboxes)
    ]
    score = np.concatenate([detections.score for detections in per_image])
    class_id = np.concatenate([detections.class_id for detections in per_image])
    order = get_class_thresholds(settings, classes).compute_nms_order(score, class_id)
    score, class_id = score[order], class_id[order]
    image_indices = np.arange(len(per_image)).repeat([len(detections) for detections in per_image])[order]
    boxes = (np.concatenate([detections.xyxy for detections in per_image])[order] * _SIGNS).T.copy()
    bounds = _compute_visibility_bounds(boxes, image_indices, letterboxes)
    group_ids = np.zeros_like(class_id) if settings.agnostic_nms else class_id

    # The full frame's boxes are the least precise, since the variance grows with the square of the pixel size.
    scales = np.array([letterbox.content_wh[0] / letterbox.source_wh[0] for letterbox in letterboxes])
    weights = score * np.square(scales)[image_indices] * np.isinf(bounds).all(0)
    kept, owners, duplicates = _merge_duplicates(boxes, bounds, group_ids, settings.nms_iou)
    _average_duplicates(boxes, weights, owners, duplicates)
    kept = kept[~_find_fragments(boxes[:, kept], bounds[:, kept], group_ids[kept])]
    if mask:
        # Merging has moved and extended the boxes.
        kept = kept[~mask.find_masked_boxes(boxes.T[kept] * _SIGNS)]
    saturated = any(detections.saturated for detections in per_image)
    truncated = len(kept) > max_detections or any(detections.truncated for detections in per_image)
    kept = kept[:max_detections]
    kept = kept[np.argsort(-score[kept], kind="stable")]
    xyxy, frame_wh = boxes.T[kept] * _SIGNS, letterboxes[0].source_wh
    return Detections(xyxy, score[kept], class_id[kept], classes, None, saturated, truncated, None, frame_wh, mask)


def _compute_visibility_bounds(
    boxes: np.ndarray, image_indices: np.ndarray, letterboxes: Sequence[Letterbox]
) -> np.ndarray:
    origins = np.array([letterbox.origin_xy for letterbox in letterboxes], np.float32)
    sizes = np.array([letterbox.source_wh for letterbox in letterboxes], np.float32)
    margins = _EDGE_MARGIN_PX * sizes[:, 0] / [letterbox.content_wh[0] for letterbox in letterboxes]
    edges = np.hstack([-origins, origins + sizes]).T
    # The first image is the full frame, whose edges truncate nothing that another image could show.
    interior_edges = np.where(edges < edges[:, :1], edges, np.inf)[:, image_indices]
    return np.where(boxes > interior_edges - margins[image_indices], interior_edges, np.inf)


def _merge_duplicates(
    boxes: np.ndarray, bounds: np.ndarray, group_ids: np.ndarray, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run NMS on `boxes`, which are in descending order of priority.

    Kept boxes that are truncated are extended in place, in `boxes` and `bounds`, by one duplicate per iteration.

    Returns:
        The kept indices, the kept index that owns each suppressed box, and the suppressed indices.
    """

    def is_duplicate(indices_a: np.ndarray, indices_b: np.ndarray) -> np.ndarray:
        clipped_a = np.minimum(boxes.take(indices_a, 1), bounds.take(indices_b, 1))
        clipped_b = np.minimum(boxes.take(indices_b, 1), bounds.take(indices_a, 1))
        intersection = _compute_area(np.minimum(clipped_a, clipped_b))
        return intersection > iou_threshold * (_compute_area(clipped_a) + _compute_area(clipped_b) - intersection)

    while True:
        earlier, later = _find_pairs(boxes, group_ids, is_duplicate)
        is_kept = suppress_pairs(earlier, later, len(group_ids))
        duplicates, owners = _select_first_pairs(later[is_kept[earlier]], earlier[is_kept[earlier]])
        has_wider_bound = (bounds[:, duplicates] > bounds[:, owners]).any(0)
        if not has_wider_bound.any():
            return np.flatnonzero(is_kept), owners, duplicates
        truncated, duplicates = _select_first_pairs(owners[has_wider_bound], duplicates[has_wider_bound])
        union = np.maximum(boxes[:, truncated], boxes[:, duplicates])
        boxes[:, truncated] = np.where(np.isinf(bounds[:, duplicates]).all(0), boxes[:, duplicates], union)
        bounds[:, truncated] = np.maximum(bounds[:, truncated], bounds[:, duplicates])


def _average_duplicates(boxes: np.ndarray, weights: np.ndarray, owners: np.ndarray, duplicates: np.ndarray) -> None:
    """Replace each of `owners` in `boxes` with the mean of itself and its `duplicates`, weighted by `weights`."""
    owners, duplicates = owners[weights[duplicates] > 0], duplicates[weights[duplicates] > 0]
    total_weights = weights + np.bincount(owners, weights[duplicates], len(weights))
    offsets = (boxes[:, duplicates] - boxes[:, owners]) * (weights[duplicates] / total_weights[owners])
    for coordinates, coordinate_offsets in zip(boxes, offsets):
        coordinates += np.bincount(owners, coordinate_offsets, len(weights))


def _select_first_pairs(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each distinct element of `keys`, and the lowest of the `values` that are paired with it."""
    order = values.argsort()
    distinct_keys, first_indices = np.unique(keys[order], return_index=True)
    return distinct_keys, values[order[first_indices]]


def _find_fragments(boxes: np.ndarray, bounds: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return which `boxes` are truncated and mostly inside a larger one, like an arm that is detected as a person."""
    areas = _compute_area(boxes)

    def is_contained(indices_a: np.ndarray, indices_b: np.ndarray) -> np.ndarray:
        intersection = _compute_area(np.minimum(boxes.take(indices_a, 1), boxes.take(indices_b, 1)))
        return intersection > _FRAGMENT_CONTAINMENT * np.minimum(areas[indices_a], areas[indices_b])

    earlier, later = _find_pairs(boxes, group_ids, is_contained)
    is_inside = np.zeros(len(areas), bool)
    is_inside[np.where(areas[earlier] < areas[later], earlier, later)] = True
    return is_inside & np.isfinite(bounds).any(0)


def _find_pairs(
    boxes: np.ndarray, group_ids: np.ndarray, predicate: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the higher index of each pair of `boxes` that intersect in a group and pass `predicate`."""
    # A sweep along x, with each group offset to its own range.
    offsets = group_ids * (float(boxes[2].max(initial=0)) + 1)
    by_start, counts = count_neighbors(np.arange(len(group_ids)), offsets - boxes[0], offsets + boxes[2])
    pairs = []
    for positions in np.array_split(np.arange(len(counts)), 1 + counts.sum() // _PAIRS_PER_CHUNK):
        indices_a, indices_b = list_neighbor_pairs(by_start, positions, counts[positions])
        intersects = (boxes[1][indices_a] + boxes[3][indices_b] > 0) & (boxes[1][indices_b] + boxes[3][indices_a] > 0)
        chunk = np.stack([indices_a[intersects], indices_b[intersects]])
        pairs.append(chunk[:, predicate(*chunk)])
    indices_a, indices_b = np.hstack(pairs)
    return np.minimum(indices_a, indices_b), np.maximum(indices_a, indices_b)


def _compute_area(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[0] + boxes[2], 0) * np.maximum(boxes[1] + boxes[3], 0)
