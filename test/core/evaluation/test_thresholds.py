import numpy as np
import pytest

from edgeyolo_core.evaluation.thresholds import THRESHOLDS, Counts, select_thresholds


def create_curves(*classes):
    """Each class is (scores of its true positives, scores of its false positives, object count)."""

    def count_passing(scores):
        return (np.array(scores)[:, None] >= THRESHOLDS).sum(0)

    rows = [(count_passing(true), count_passing(false), np.full(99, count)) for true, false, count in classes]
    return Counts(*np.array(rows).transpose(1, 0, 2))


def test_select_thresholds_returns_middle_of_gap_between_scores():
    assert select_thresholds(create_curves(([0.8] * 50, [0.39] * 50, 50)), 0.25).tolist() == [0.6]


def test_select_thresholds_ignores_maximum_at_edge_of_plateau():
    # One false positive at 0.79 leaves the exact maximum at 0.8 alone.
    curves = create_curves(([0.8] * 80, [0.39] * 50 + [0.79], 100))
    assert THRESHOLDS[curves.f1.argmax()] == 0.8
    assert select_thresholds(curves, 0.25).tolist() == [0.6]


def test_select_thresholds_separates_frequent_classes():
    curves = create_curves(([0.9] * 200, [0.6] * 200, 200), ([0.3] * 200, [0.1] * 200, 200))
    assert select_thresholds(curves, 0.25) == pytest.approx([0.75, 0.2], abs=0.011)


def test_select_thresholds_gives_rare_class_threshold_of_other_classes():
    curves = create_curves(([0.8] * 200, [0.39] * 200, 200), ([0.05], [], 1), ([], [0.9], 0))
    assert select_thresholds(curves, 0.25).tolist() == [0.6, 0.6, 0.25]


def test_select_thresholds_returns_default_without_true_positives():
    assert select_thresholds(create_curves(([], [0.7], 40), ([], [], 0)), 0.25).tolist() == [0.25, 0.25]
