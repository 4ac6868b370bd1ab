import numpy as np
import pytest

from edgeyolo_core.training.data.affine_warp import EMPTY_LABELS, SampleLabels
from edgeyolo_core.training.data.cutmix import apply_cutmix

PATCH_XYXY = np.array([40, 20, 80, 60])


def create_labels(xyxy):
    return SampleLabels(np.array([xyxy], float), np.array([7]), np.array([False]))


def mix_labels(canvas_labels, source_labels):
    labels = apply_cutmix(np.zeros((100, 100, 3)), canvas_labels, np.ones((100, 100, 3)), source_labels, PATCH_XYXY)
    return list(zip(labels.xyxy.tolist(), labels.ignored.tolist()))


def test_apply_cutmix_replaces_only_patch():
    canvas = np.zeros((100, 100, 3))
    apply_cutmix(canvas, EMPTY_LABELS, np.ones_like(canvas), EMPTY_LABELS, PATCH_XYXY)
    assert canvas.sum() == canvas[20:60, 40:80].sum() == 40 * 40 * 3


@pytest.mark.parametrize(
    ("xyxy", "expected_remaining", "expected_pasted"),
    [
        ([0, 0, 30, 30], [([0, 0, 30, 30], False)], []),
        ([20, 30, 40, 50], [([20, 30, 40, 50], False)], []),
        ([50, 30, 60, 40], [], [([50, 30, 60, 40], False)]),
        ([30, 30, 50, 50], [([30, 30, 40, 50], False)], [([40, 30, 50, 50], False)]),
        ([50, 40, 60, 65], [([50, 60, 60, 65], True)], [([50, 40, 60, 60], False)]),
        ([70, 50, 100, 80], [([70, 50, 100, 80], False)], [([70, 50, 80, 60], True)]),
        ([38, 18, 82, 62], [([38, 18, 82, 62], True)], [([40, 20, 80, 60], False)]),
    ],
)
def test_apply_cutmix_clips_boxes_and_ignores_those_below_min_visibility(xyxy, expected_remaining, expected_pasted):
    assert mix_labels(create_labels(xyxy), EMPTY_LABELS) == expected_remaining
    assert mix_labels(EMPTY_LABELS, create_labels(xyxy)) == expected_pasted
