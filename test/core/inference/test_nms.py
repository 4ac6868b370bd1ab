import numpy as np
import pytest

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.nms import run_nms, select_detections

PADDING = [-1] * 6
ROWS = [
    [0, 0, 10, 10, 0.9, 0],
    [0, 0, 10, 8, 0.8, 0],  # IoU 0.8 with the first
    [0, 0, 10, 9, 0.7, 1],  # the same position, another class
    [50, 50, 60, 60, 0.5, 0],
    [20, 90, 30, 99, 0.4, 0],  # entirely in the letterbox padding
    [np.nan, 0, 9, 9, 0.3, 1],
    [30, 30, 40, 40, 0.1, 1],
    PADDING,
]


def postprocess_rows(rows, max_candidates=None, **settings):
    letterbox = Letterbox((200, 160), (100, 80))
    return select_detections(
        np.float32(rows), letterbox, PostprocessSettings(**settings), ("cat", "dog"), max_candidates
    )


@pytest.mark.parametrize(
    ("settings", "expected_scores"),
    [
        ({}, [0.9, 0.7, 0.5]),
        ({"score_threshold": 0.5}, [0.9, 0.7, 0.5]),
        ({"score_threshold": 0}, [0.9, 0.7, 0.5, 0.1]),
        ({"score_threshold": 1}, []),
        ({"nms_iou": 0.85}, [0.9, 0.8, 0.7, 0.5]),
        ({"agnostic_nms": True}, [0.9, 0.5]),
        ({"nms_kind": "none", "max_detections": 3}, [0.9, 0.8, 0.7]),
        ({"classes": ["dog"], "agnostic_nms": True}, [0.7]),
        ({"max_detections": 2}, [0.9, 0.7]),
    ],
)
def test_select_detections_applies_each_setting(settings, expected_scores):
    assert postprocess_rows(ROWS, **settings).score.tolist() == pytest.approx(expected_scores)


# IoU is 80 / 120. The centers are 2 apart in an enclosing box of 12x10: DIoU = 0.6667 - (4 / 244) ** 0.6 = 0.5818.
@pytest.mark.parametrize(
    ("nms_kind", "threshold", "expected_count"),
    [("iou", 0.66, 1), ("iou", 0.67, 2), ("diou", 0.581, 1), ("diou", 0.583, 2)],
)
def test_diou_nms_subtracts_center_distance_penalty(nms_kind, threshold, expected_count):
    rows = [[0, 0, 10, 10, 0.9, 0], [2, 0, 12, 10, 0.8, 0]]
    assert len(postprocess_rows(rows, nms_kind=nms_kind, nms_iou=threshold)) == expected_count


def test_select_detections_returns_class_names_and_source_pixels():
    assert postprocess_rows(ROWS).to_records()[1] == {"class": "dog", "score": 0.7, "xyxy": [0, 0, 20, 18]}


def test_select_detections_clips_infinite_box_to_image():
    assert postprocess_rows([[-np.inf, -np.inf, np.inf, np.inf, 0.9, 0]]).xyxy.tolist() == [[0, 0, 200, 160]]


def test_select_detections_reports_saturation_only_if_all_candidates_pass_threshold():
    assert postprocess_rows(ROWS[:4]).saturated
    assert not postprocess_rows([*ROWS[:4], PADDING], score_threshold=0).saturated


@pytest.mark.parametrize(("max_detections", "expected"), [(2, True), (3, False), (0, False)])
def test_select_detections_reports_truncation_only_if_a_detection_is_discarded(max_detections, expected):
    assert postprocess_rows(ROWS, max_detections=max_detections).truncated is expected


@pytest.mark.parametrize(
    ("max_candidates", "expected_scores", "is_saturated"), [(3, [0.9, 0.7], True), (5, [0.9, 0.7, 0.5], False)]
)
def test_select_detections_sorts_candidates_and_applies_max_candidates(max_candidates, expected_scores, is_saturated):
    detections = postprocess_rows(np.float32(ROWS)[[3, 7, 1, 6, 2, 0]], max_candidates)
    assert (detections.score.tolist(), detections.saturated) == (pytest.approx(expected_scores), is_saturated)


@pytest.mark.parametrize("side", [3, 3000])
@pytest.mark.parametrize(("shift", "expected"), [(0.33, [0]), (0.34, [0, 1])])
def test_run_nms_computes_exact_iou_for_small_and_large_boxes(side, shift, expected):
    # Two squares that are shifted by 1/3 of their side have an IoU of 0.5.
    boxes = np.array([[0, 0, 1, 1], [shift, 0, 1 + shift, 1]]) * side
    assert run_nms(boxes, np.zeros(2), 0.5, 9).tolist() == expected


@pytest.mark.parametrize("max_pairs", [20_000, 50])
def test_run_nms_matches_reference_on_400_boxes(monkeypatch, max_pairs):
    monkeypatch.setattr("edgeyolo_core.inference.nms._MAX_PAIRS", max_pairs)
    random = np.random.RandomState(1)
    top_left = random.uniform(0, 200, (400, 2))
    boxes = np.hstack([top_left, top_left + random.uniform(20, 90, (400, 2))])
    group_ids = random.randint(0, 3, 400)

    def compute_iou(a, b):
        intersection = np.prod(np.maximum(0, np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])))
        return intersection / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - intersection)

    expected = []
    for index, box in enumerate(boxes):
        if all(group_ids[index] != group_ids[other] or compute_iou(box, boxes[other]) <= 0.4 for other in expected):
            expected.append(index)
    assert 50 < len(expected) < 350
    assert run_nms(boxes, group_ids, 0.4, 400).tolist() == expected
    assert run_nms(boxes, group_ids, 0.4, 90).tolist() == expected[:90]


def test_run_nms_does_not_let_suppressed_box_suppress_others():
    # Each box has an IoU of 7/13 with the adjacent boxes, and of 4/16 with the next ones.
    boxes = np.array([[3 * index, 0, 3 * index + 10, 10] for index in range(200)], np.float32)
    assert run_nms(boxes, np.zeros(200), 0.5, 300).tolist() == list(range(0, 200, 2))


def test_run_nms_keeps_one_of_identical_boxes_per_class():
    boxes = np.tile(np.float32([5, 5, 50, 50]), (2048, 1))
    assert run_nms(boxes, np.arange(2048) % 3, 0.5, 300).tolist() == [0, 1, 2]
