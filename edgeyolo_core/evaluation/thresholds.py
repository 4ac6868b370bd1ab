"""Precision, recall and F1 against the confidence threshold, and the selection of a threshold for each class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeyolo_core.evaluation.matching import Matches

THRESHOLDS = np.arange(1, 100) / 100
# Each class's curve is blended with the curve of all classes, which has the weight of this many objects.
_PRIOR_OBJECT_COUNT = 50
# The F1 plateau consists of the thresholds within this many standard errors of the maximum.
_PLATEAU_STANDARD_ERRORS = 0.5


@dataclass(frozen=True, eq=False)
class Counts:
    """Detection outcomes, in arrays of one shape whose first axis is the class id. An undefined ratio is NaN."""

    true_positives: np.ndarray
    false_positives: np.ndarray
    objects: np.ndarray

    def __getitem__(self, index: Any) -> Counts:
        return Counts(self.true_positives[index], self.false_positives[index], self.objects[index])

    def sum_classes(self) -> Counts:
        """Return the counts of all classes together."""
        return Counts(self.true_positives.sum(0), self.false_positives.sum(0), self.objects.sum(0))

    @property
    def precision(self) -> np.ndarray:
        """The fraction of the detections that are true positives."""
        return _divide(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> np.ndarray:
        """The fraction of the objects that are detected."""
        return _divide(self.true_positives, self.objects)

    @property
    def f1(self) -> np.ndarray:
        """The harmonic mean of precision and recall."""
        return _divide(2 * self.true_positives, self.true_positives + self.false_positives + self.objects)


def count_by_class(matches: Matches, class_count: int) -> Counts:
    """Return the counts of `matches`, with the shape (`class_count`,)."""
    class_id, is_false = matches.detections.class_id, matches.is_false_positive
    selections = (class_id[~is_false], class_id[is_false], matches.objects.class_id)
    return Counts(*(np.bincount(selection, minlength=class_count) for selection in selections))


def count_by_threshold(matches: Matches, class_count: int) -> Counts:
    """Return the counts of the `matches` that reach each of `THRESHOLDS`, with the shape (classes, thresholds)."""
    # The detector compares scores in float32.
    passed_counts = THRESHOLDS.astype(np.float32).searchsorted(matches.score, "right")
    histograms = np.zeros((2, class_count, len(THRESHOLDS) + 1), int)
    np.add.at(histograms, (matches.is_false_positive.astype(int), matches.detections.class_id, passed_counts), 1)
    true_positives, false_positives = histograms[..., :0:-1].cumsum(2)[..., ::-1]
    objects = np.bincount(matches.objects.class_id, minlength=class_count)
    return Counts(true_positives, false_positives, np.broadcast_to(objects[:, None], true_positives.shape))


def select_thresholds(curves: Counts, default_threshold: float) -> np.ndarray:
    """Return for each class of `curves`, from `count_by_threshold`, the median threshold of its F1 plateau.

    The exact maximum fits the noise of a small split. A class without objects gets `default_threshold`, as do all if
    there is no true positive.
    """
    total = curves.sum_classes()
    if not total.true_positives.any():
        return np.full(len(curves.objects), default_threshold)
    prior_weight = _PRIOR_OBJECT_COUNT / total.objects
    blended = Counts(
        curves.true_positives + prior_weight * total.true_positives,
        curves.false_positives + prior_weight * total.false_positives,
        curves.objects + _PRIOR_OBJECT_COUNT,
    )
    f1 = blended.f1
    max_f1 = f1.max(1, keepdims=True)
    standard_error = np.sqrt(max_f1 * (1 - max_f1).clip(0) / blended.objects)
    plateau_sizes = (f1 >= max_f1 - _PLATEAU_STANDARD_ERRORS * standard_error).cumsum(1)
    median_indices = (2 * plateau_sizes >= plateau_sizes[:, -1:]).argmax(1)
    return np.where(curves.objects[:, 0] > 0, THRESHOLDS[median_indices], default_threshold)


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
