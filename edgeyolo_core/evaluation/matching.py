"""Matching of detections to ground-truth objects at IoU 0.5, by COCO's rules, for a whole split at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

from edgeyolo_core.datasets.dataset import ANY_CLASS, Split
from edgeyolo_core.structures.boxes import compute_box_sizes
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.index_pairs import assign_greedily, expand_ranges

UNMATCHED = -1
# `_find_overlaps` is valid only from 0.5.
_MIN_OVERLAP = 0.5
# Box pairs compared at once, which bounds the memory.
_PAIRS_PER_CHUNK = 500_000


class SplitBoxes(NamedTuple):
    """Boxes of all images of a split, as parallel arrays. `class_id` indexes the classes of the dataset."""

    image_index: np.ndarray
    class_id: np.ndarray
    xyxy: np.ndarray

    def select_rows(self, rows: np.ndarray) -> SplitBoxes:
        """Return the boxes that `rows`, a boolean mask or an index array, selects."""
        return SplitBoxes(*(column[rows] for column in self))


@dataclass(frozen=True, eq=False)
class Matches:
    """The ground truth and the detections of the evaluated classes, and their assignment.

    Attributes:
        objects: The ground-truth objects.
        regions: The crowds and ignored regions.
        detections: The true and false positives. An unmatched detection inside one of `regions` is neither.
        score: The score of each of `detections`.
        object_index: For each of `detections`, its index in `objects`, or `UNMATCHED` for a false positive.
    """

    objects: SplitBoxes
    regions: SplitBoxes
    detections: SplitBoxes
    score: np.ndarray
    object_index: np.ndarray

    @property
    def is_false_positive(self) -> np.ndarray:
        """The mask of `detections` that match no object."""
        return self.object_index == UNMATCHED

    @property
    def is_missed(self) -> np.ndarray:
        """The mask of `objects` that no detection matches: the false negatives."""
        return ~np.isin(np.arange(len(self.objects.xyxy)), self.object_index)


def match_detections(split: Split, detections: Sequence[Detections], class_ids: Sequence[int | None]) -> Matches:
    """Match `detections`, one entry per image, to the labels of `split`.

    `class_ids` has the dataset's class id for each of the model's classes, or None if it is not evaluated.
    """
    id_mapping = np.array([UNMATCHED if class_id is None else class_id for class_id in class_ids])
    predicted = SplitBoxes(
        np.arange(len(split)).repeat([len(item) for item in detections]),
        id_mapping[np.concatenate([item.class_id for item in detections])],
        np.concatenate([item.xyxy for item in detections]).astype(float),
    )
    score = np.concatenate([item.score for item in detections])[predicted.class_id != UNMATCHED]
    predicted = predicted.select_rows(predicted.class_id != UNMATCHED)
    labels = SplitBoxes(split.box_image_indices, split.class_id, split.xyxy.astype(float))
    is_evaluated = np.isin(labels.class_id, id_mapping) | (labels.class_id == ANY_CLASS)
    objects = labels.select_rows(is_evaluated & ~split.ignored)
    regions = labels.select_rows(is_evaluated & split.ignored)

    object_index = _assign_objects(predicted, objects, is_class_aware=True)
    region_rows, detection_rows, _ = _find_overlaps(regions, predicted, is_crowd=True)
    region_class_id = regions.class_id[region_rows]
    applies = (region_class_id == ANY_CLASS) | (region_class_id == predicted.class_id[detection_rows])
    is_counted = (object_index != UNMATCHED) | ~np.isin(np.arange(len(score)), detection_rows[applies])
    return Matches(objects, regions, predicted.select_rows(is_counted), score[is_counted], object_index[is_counted])


def compute_confusion_matrix(matches: Matches, class_count: int) -> np.ndarray:
    """Return the counts by true class (row) and predicted class (column). Index `class_count` is the background.

    The diagonal holds the true positives. A false positive on a missed object of another class is one confusion.
    """
    false_positives = matches.detections.select_rows(matches.is_false_positive)
    missed = matches.objects.select_rows(matches.is_missed)
    missed_index = _assign_objects(false_positives, missed, is_class_aware=False)
    matrix = np.zeros((class_count + 1, class_count + 1), int)
    true_class_id = matches.detections.class_id[~matches.is_false_positive]
    np.add.at(matrix, (true_class_id, true_class_id), 1)
    # The appended element is the one that UNMATCHED (-1) indexes.
    np.add.at(matrix, (np.append(missed.class_id, class_count)[missed_index], false_positives.class_id), 1)
    np.add.at(matrix[:, class_count], np.delete(missed.class_id, missed_index[missed_index != UNMATCHED]), 1)
    return matrix


def _assign_objects(detections: SplitBoxes, objects: SplitBoxes, is_class_aware: bool) -> np.ndarray:
    """Give each of `detections`, in order, the unassigned one of `objects` with the highest IoU, or `UNMATCHED`."""
    detection_rows, object_rows, iou = _find_overlaps(detections, objects, is_crowd=False)
    # As in pycocotools, the last of several objects with equal IoU is preferred.
    order = np.lexsort((-object_rows, -iou, detection_rows))
    if is_class_aware:
        order = order[(detections.class_id[detection_rows] == objects.class_id[object_rows])[order]]
    matches = assign_greedily(detection_rows, object_rows, order)
    object_index = np.full(len(detections.xyxy), UNMATCHED)
    object_index[detection_rows[matches]] = object_rows[matches]
    return object_index


def _find_overlaps(outer: SplitBoxes, inner: SplitBoxes, is_crowd: bool) -> tuple[np.ndarray, ...]:
    """Return the row in `outer`, the row in `inner` and the overlap of each pair that reaches `_MIN_OVERLAP`.

    The overlap is the IoU, or with `is_crowd` the fraction of the inner box that the outer one covers.
    """
    # In either case the outer box contains the inner one's center. So sweep along x, with each image in its own range.
    image_stride = max(outer.xyxy.max(initial=0), inner.xyxy.max(initial=0)) + 3
    centers = inner.image_index * image_stride + (inner.xyxy[:, 0] + inner.xyxy[:, 2]) / 2
    by_center = centers.argsort()
    offsets = outer.image_index * image_stride
    starts = centers[by_center].searchsorted(offsets + outer.xyxy[:, 0] - 1)
    counts = centers[by_center].searchsorted(offsets + outer.xyxy[:, 2] + 1) - starts
    outer_area, inner_area = (np.multiply(*compute_box_sizes(boxes.xyxy).T) for boxes in (outer, inner))
    chunks = []
    for rows in np.array_split(np.arange(len(counts)), 1 + counts.sum() // _PAIRS_PER_CHUNK):
        range_indices, positions = expand_ranges(starts[rows], starts[rows] + counts[rows])
        outer_rows, inner_rows = rows[range_indices], by_center[positions]
        xyxy_a, xyxy_b = outer.xyxy.take(outer_rows, 0).T, inner.xyxy.take(inner_rows, 0).T
        width, height = (np.minimum(xyxy_a[2:], xyxy_b[2:]) - np.maximum(xyxy_a[:2], xyxy_b[:2])).clip(0)
        intersection = width * height
        total = inner_area[inner_rows] if is_crowd else outer_area[outer_rows] + inner_area[inner_rows] - intersection
        is_match = (intersection > 0) & (intersection >= _MIN_OVERLAP * total)
        chunks.append((outer_rows[is_match], inner_rows[is_match], intersection[is_match] / total[is_match]))
    return tuple(map(np.concatenate, zip(*chunks)))
