"""Conversion of network candidates to detections: confidence threshold, NMS and scaling to source pixels."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.class_thresholds import get_class_thresholds
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.frame_mask import FrameMask

# Far outside any network input. Clipping to it removes the infinite coordinates that exp() can produce.
_MAX_COORDINATE = 1e5
# Box pairs compared at once. If there are more, the top-scoring boxes are processed first and suppress the rest.
_MAX_PAIRS = 20_000
# Up to this many boxes, comparing all pairs takes less time than the NumPy calls that find the neighboring ones.
_MAX_DENSE_BOXES = 96
_DIOU_EXPONENT = 0.6
# 1 plus a tolerance for rounding.
_MAX_SCORE = 1.01


class InvalidCandidateError(ValueError):
    """A candidate's score or class index is out of range."""


def run_nms(
    xyxy: np.ndarray, group_ids: np.ndarray, iou_threshold: float, max_boxes: int, nms_kind: str = "iou"
) -> np.ndarray:
    """Return the indices of the boxes that greedy non-maximum suppression keeps.

    cv2.dnn.NMSBoxes is slower, and in Ubuntu 20.04's OpenCV 4.2 truncates coordinates to integers.

    Args:
        xyxy: (n, 4) boxes in descending order of priority, which is normally the score.
        group_ids: (n,) integers, such as class indices. A box suppresses only boxes of its own group.
        iou_threshold: A box is suppressed if its overlap with an earlier kept box exceeds this.
        max_boxes: The maximum number of indices to return.
        nms_kind: "iou", "none", or "diou": IoU - (center distance / enclosing box diagonal) ** 1.2, as in YOLOv4.
    """
    if nms_kind == "none" or len(xyxy) < 2:
        return np.arange(min(len(xyxy), max_boxes))
    # Rows: -left, -top, right, bottom, area, group. With those signs, an intersection is one elementwise minimum.
    table = np.empty((6, len(xyxy)), xyxy.dtype)
    coordinates = np.minimum(np.maximum(xyxy.T, -_MAX_COORDINATE), _MAX_COORDINATE, out=table[:4])
    np.negative(coordinates[:2], out=coordinates[:2])
    width = table[0] + table[2]
    np.multiply(width, table[1] + table[3], out=table[4])
    table[5] = group_ids
    if len(xyxy) <= _MAX_DENSE_BOXES:
        return _suppress_dense(_find_overlaps(table[:, :, None], table[:, None], iou_threshold, nms_kind), max_boxes)

    # A sweep along x, with each group offset to its own range. Two boxes can exceed the threshold only if the second
    # starts within the first's interval, since they must overlap by that fraction of its width. 0.99 covers rounding.
    starts = group_ids.astype(np.float64) * (4 * _MAX_COORDINATE) - table[0]
    ends = starts + width * (1 - 0.99 * iou_threshold)
    remaining = np.arange(len(xyxy))
    kept = np.arange(0)
    while len(remaining) and len(kept) < max_boxes:
        block_size, indices_a, indices_b = _find_neighbor_pairs(remaining, starts, ends)
        block, remaining = remaining[:block_size], remaining[block_size:]
        overlaps = _find_overlaps(table.take(indices_a, 1), table.take(indices_b, 1), iou_threshold, nms_kind)
        is_kept = suppress_pairs(indices_a[overlaps], indices_b[overlaps], len(xyxy))
        block_kept = block[is_kept[block]]
        kept = np.concatenate([kept, block_kept])
        if len(remaining) and len(kept) < max_boxes:
            kept_table = table.take(block_kept, 1)[:, :, None]
            remaining_table = table.take(remaining, 1)[:, None]
            remaining = remaining[~_find_overlaps(kept_table, remaining_table, iou_threshold, nms_kind).any(0)]
    return kept[:max_boxes]


def _find_overlaps(table_a: np.ndarray, table_b: np.ndarray, iou_threshold: float, nms_kind: str) -> np.ndarray:
    """Return which pairs are in one group and overlap by more than `iou_threshold`. The two tables are broadcast."""
    intersection_box = np.minimum(table_a[:4], table_b[:4])
    intersection_wh = np.maximum(intersection_box[:2] + intersection_box[2:], 0)
    intersection = intersection_wh[0] * intersection_wh[1]
    threshold = iou_threshold + _compute_diou_penalty(table_a, table_b) if nms_kind == "diou" else iou_threshold
    return (intersection > threshold * (table_a[4] + table_b[4] - intersection)) & (table_a[5] == table_b[5])


def _suppress_dense(overlaps: np.ndarray, max_boxes: int) -> np.ndarray:
    """Return the indices that greedy NMS keeps, given the square matrix of `_find_overlaps`."""
    is_suppressed = np.zeros(len(overlaps), bool)
    kept: list[int] = []
    index = 0
    while index >= 0 and len(kept) < max_boxes:
        kept.append(index)
        is_suppressed |= overlaps[index]
        index = is_suppressed.tobytes().find(0, index + 1)
    return np.array(kept)


def _find_neighbor_pairs(
    indices: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[int, np.ndarray, np.ndarray]:
    """Find the pairs in which one box starts within the other's interval, in a prefix of `indices`.

    Returns:
        The length of the prefix, which has at most `_MAX_PAIRS` pairs, and the two box indices of each pair.
    """
    by_start, counts = count_neighbors(indices, starts, ends)
    if counts.sum() > _MAX_PAIRS:
        return _find_neighbor_pairs(indices[: len(indices) // 3], starts, ends)
    return (len(indices), *list_neighbor_pairs(by_start, np.arange(len(indices)), counts))


def count_neighbors(indices: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `indices` sorted by `starts`, and for each how many later ones start within its interval up to `ends`."""
    by_start = indices[starts[indices].argsort()]
    next_positions = np.arange(1, len(by_start) + 1)
    return by_start, np.maximum(starts[by_start].searchsorted(ends[by_start], "right") - next_positions, 0)


def list_neighbor_pairs(
    by_start: np.ndarray, positions: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pair the element of `by_start` at each of `positions` with the `counts` elements that follow it."""
    first_positions = (positions + 1 + counts - counts.cumsum()).repeat(counts)
    return by_start[positions].repeat(counts), by_start[np.arange(len(first_positions)) + first_positions]


def suppress_pairs(indices_a: np.ndarray, indices_b: np.ndarray, box_count: int) -> np.ndarray:
    """Return the mask of kept boxes, given the overlapping pairs: the later box is suppressed if the earlier is kept.

    Each iteration resolves one more link of the longest chain of overlaps.
    """
    earlier = np.minimum(indices_a, indices_b)
    later = np.maximum(indices_a, indices_b)
    is_kept = np.ones(box_count, bool)
    while len(earlier):
        has_earlier_overlap = np.zeros(box_count, bool)
        has_earlier_overlap[later] = True
        is_kept[later[~has_earlier_overlap[earlier]]] = False
        is_unresolved = is_kept[earlier] & is_kept[later]
        earlier = earlier[is_unresolved]
        later = later[is_unresolved]
    return is_kept


def _compute_diou_penalty(table_a: np.ndarray, table_b: np.ndarray) -> np.ndarray:
    center_offset = (table_a[2:4] - table_a[:2] - table_b[2:4] + table_b[:2]) / 2
    enclosing_box = np.maximum(table_a[:4], table_b[:4])
    squared_diagonal = np.square(enclosing_box[:2] + enclosing_box[2:]).sum(0)
    return (np.square(center_offset).sum(0) / squared_diagonal) ** _DIOU_EXPONENT


def select_detections(
    candidates: np.ndarray,
    letterbox: Letterbox,
    settings: PostprocessSettings,
    classes: tuple[str, ...],
    max_candidates: int | None = None,
    mask: FrameMask | None = None,
) -> Detections:
    """Convert one image's candidates to detections in source pixels.

    Args:
        candidates: (n, 6) rows of xyxy in input pixels, score and class index, in any order.
        letterbox: The transform from the source image to the network input.
        settings: The thresholds, class filter and NMS type.
        classes: The model's class names.
        max_candidates: The number of top-scoring candidates to consider; by default all.
        mask: The frame's excluded regions. A masked box is discarded before NMS, so it suppresses no other.

    Raises:
        InvalidCandidateError: A candidate above the threshold has a score or class index out of range.
    """
    max_candidates = max_candidates or len(candidates)
    thresholds = get_class_thresholds(settings, classes) if settings.classes or settings.class_thresholds else None
    min_score = (
        thresholds.min_candidate_score if thresholds else min(settings.score_threshold, settings.association_score)
    )
    rows = candidates.compress(candidates[:, 4] >= min_score, 0)
    if not len(rows):
        return Detections(
            rows[:, :4], rows[:, 4], np.empty(0, np.intp), classes, image_wh=letterbox.source_wh, excluded_regions=mask
        )
    saturated = len(rows) >= max_candidates
    rows = rows.take((-rows[:, 4]).argsort(kind="stable")[:max_candidates], 0)
    _validate_rows(rows, len(classes))
    if thresholds:
        rows = rows[rows[:, 4] >= thresholds.candidate_scores[rows[:, 5].astype(np.intp)]]
        rows = rows.take(thresholds.compute_nms_order(rows[:, 4], rows[:, 5].astype(np.intp)), 0)

    xyxy = letterbox.unscale_boxes(rows[:, :4])
    # A box that lies entirely in the padding has no area after clipping, and neither has one with a NaN.
    has_extent = xyxy[:, 2:] > xyxy[:, :2]
    if np.count_nonzero(has_extent) < has_extent.size:
        has_area = has_extent.all(1)
        rows = rows[has_area]
        xyxy = xyxy[has_area]
    if mask:
        is_unmasked = ~mask.find_masked_boxes(xyxy)
        rows = rows.compress(is_unmasked, 0)
        xyxy = xyxy.compress(is_unmasked, 0)
    group_ids = np.zeros(len(rows)) if settings.agnostic_nms else rows[:, 5]
    max_detections = settings.resolve_max_detections()
    # One box beyond the limit shows whether any is discarded.
    kept = run_nms(rows[:, :4], group_ids, settings.nms_iou, max_detections + 1, settings.nms_kind)
    truncated = len(kept) > max_detections
    kept = kept[:max_detections]
    if thresholds:
        kept = kept[(-rows[:, 4][kept]).argsort(kind="stable")]
    class_id = rows[:, 5][kept].astype(np.intp)
    return Detections(
        xyxy.take(kept, 0),
        rows[:, 4][kept],
        class_id,
        classes,
        None,
        saturated,
        truncated,
        None,
        letterbox.source_wh,
        mask,
    )


def _validate_rows(rows: np.ndarray, class_count: int) -> None:
    is_valid = (rows[:, 5] >= 0) & (rows[:, 5] < class_count)
    if np.count_nonzero(is_valid) < len(rows) or rows[0, 4] > _MAX_SCORE:
        score, class_id = rows[is_valid.argmin(), 4:]
        raise InvalidCandidateError(
            f"class {class_id:g} with the score {score:g}, but has classes from 0 to {class_count - 1} and scores up "
            "to 1"
        )
