"""`class_thresholds` through post-processing, tile merging, tile selection and tracking."""

import numpy as np
import pytest

from edgeyolo_core import Detector, Tracker, UserError
from edgeyolo_core.common.detector_settings import PostprocessSettings, TrackerInputSettings
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.nms import select_detections
from edgeyolo_core.inference.tile_merging import merge_tile_detections
from edgeyolo_core.inference.tile_selection import TileSelector
from edgeyolo_core.inference.tiling import TileLayout
from fixtures.spot_model import BLUE, RED, create_spot_image

CLASSES = ("car", "truck", "bus")
THRESHOLDS = {"car": 0.05, "truck": 0.8}
LETTERBOX = Letterbox((640, 640), (640, 640))


def create_candidates(objects):
    """Return one 20x20 box for each (left, class name, score) of `objects`."""
    rows = [[left, 0, left + 20, 20, score, CLASSES.index(name)] for left, name, score in objects]
    return np.array(rows, np.float32).reshape(-1, 6)


def select_from_full_frame(objects, settings):
    return select_detections(create_candidates(objects), LETTERBOX, settings, CLASSES)


def select_from_tiles(objects, settings):
    """Merge `objects`, each of which is the output of a different image."""
    candidates = [create_candidates([item]) for item in objects]
    return merge_tile_detections(candidates, [LETTERBOX] * len(objects), settings, CLASSES)


def list_scores(detections):
    return [(name, round(score, 2)) for name, score in zip(detections.names, detections.score.tolist())]


@pytest.fixture(params=[select_from_full_frame, select_from_tiles])
def select_objects(request):
    return request.param


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"cone": 0.4, "cube": np.float32(0.5), 7: 1}, {"cone": 0.4, "cube": 0.5, "7": 1.0}),
        (
            ["traffic light = .6", "v1.2=0", "a=b=1e-1", "信号=1"],
            {"traffic light": 0.6, "v1.2": 0, "a=b": 0.1, "信号": 1},
        ),
        ("cone=0.4", {"cone": 0.4}),
        ([""], {}),
    ],
)
def test_settings_parse_dict_and_strings(value, expected):
    assert dict(PostprocessSettings(class_thresholds=value).class_thresholds) == expected


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        (0.4, "class_thresholds is 0.4, but must be a list of NAME=SCORE"),
        ([0.4, 0.5], "contains 0.4, but each item must be NAME=SCORE"),
        (["cone: 0.4"], "contains 'cone: 0.4', but each item must be NAME=SCORE"),
        (["=0.4"], "contains '=0.4'"),
        (["cone=40"], "sets 'cone' to 40.0, but a score must be a number from 0 to 1"),
        (["cone=0,4"], "sets 'cone' to '0,4'"),
        (["cone=nan"], "sets 'cone' to nan"),
        ({"cone": None}, "sets 'cone' to None"),
        ({"cone": True}, "sets 'cone' to True"),
        (["cone=0.4", "cone=0.5"], "sets 'cone' twice"),
    ],
)
def test_settings_reject_invalid_items(value, expected_message):
    with pytest.raises(UserError, match=expected_message):
        PostprocessSettings(class_thresholds=value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("truck", 0.8), ("bus", 0.25), ("car", 0.05)]),
        ({"classes": ["car", "bus"]}, [("bus", 0.25), ("car", 0.05)]),
        ({"max_detections": 2}, [("truck", 0.8), ("bus", 0.25)]),
    ],
)
def test_each_class_uses_its_threshold_inclusively(select_objects, options, expected):
    scores = [("car", 0.04), ("car", 0.05), ("truck", 0.79), ("truck", 0.8), ("bus", 0.24), ("bus", 0.25)]
    objects = [(50 * index, *item) for index, item in enumerate(scores)]
    settings = PostprocessSettings(class_thresholds=THRESHOLDS, **options)
    assert list_scores(select_objects(objects, settings)) == expected


@pytest.mark.parametrize("track", [False, True])
@pytest.mark.parametrize("options", [{"agnostic_nms": True}, {"max_detections": 1}])
def test_box_below_its_threshold_does_not_displace_reported_box(select_objects, options, track):
    settings = (TrackerInputSettings if track else PostprocessSettings)(class_thresholds=THRESHOLDS, **options)
    assert list_scores(select_objects([(0, "truck", 0.7), (1, "car", 0.6)], settings)) == [("car", 0.6)]


def test_tracker_input_has_low_confidence_boxes_in_descending_order(select_objects):
    settings = TrackerInputSettings(class_thresholds=THRESHOLDS)
    objects = [(0, "car", 0.06), (50, "truck", 0.7), (100, "bus", 0.12), (150, "bus", 0.09)]
    assert list_scores(select_objects(objects, settings)) == [("truck", 0.7), ("bus", 0.12), ("car", 0.06)]


def test_tracker_starts_and_reports_tracks_by_class_threshold():
    tracker = Tracker(memory_s=0.05)
    reported = []
    # The box of 0.7 is not reported, but keeps its track beyond memory_s. The truck at 100 never starts one.
    for index, (truck_score, car_score) in enumerate([(0.9, 0.6), (0.7, 0.06), (0.7, 0.04), (0.9, 0.06)]):
        objects = [(0, "truck", truck_score), (50, "car", car_score), (100, "truck", 0.75)]
        detections = select_from_full_frame(objects, PostprocessSettings(score_threshold=0))
        tracked = tracker(detections, index / 25, class_thresholds=THRESHOLDS)
        reported.append(list(zip(tracked.names, tracked.track_id.tolist())))
    assert reported == [[("truck", 1), ("car", 2)], [("car", 2)], [], [("truck", 1), ("car", 2)]]
    with pytest.raises(UserError, match="class_thresholds names 'cars', which the model does not have"):
        tracker(detections, 1.0, class_thresholds={"cars": 0.5})


def test_saturation_is_relative_to_lowest_threshold():
    objects = [(0, "bus", 0.2), (50, "bus", 0.1)]
    assert select_from_full_frame(objects, PostprocessSettings(class_thresholds={"car": 0.05})).saturated
    assert not select_from_full_frame(objects, PostprocessSettings(class_thresholds={"car": 0.15})).saturated


def test_tile_selector_runs_tiles_by_class_threshold():
    layout = TileLayout((160, 160), (160, 160), (0, 160, 320, 480), (0,))
    settings = PostprocessSettings(class_thresholds=THRESHOLDS)
    candidates = create_candidates([(50, "car", 0.04), (210, "truck", 0.4), (370, "bus", 0.2), (530, "bus", 0.1)])
    selector = TileSelector()
    for _ in range(2):
        selector.begin_frame(np.zeros((160, 640, 3), np.uint8), layout, settings, CLASSES)
        tile_indices = selector.select_tiles(candidates, LETTERBOX)
    assert tile_indices.tolist() == [0, 2]


def test_detector_accepts_dict_and_rejects_unknown_class(spot_model):
    image = create_spot_image(spots=[(10, 10, RED), (60, 30, BLUE)])
    with Detector(spot_model, backend="onnxruntime", score_threshold=1, class_thresholds={"red": 0.9}) as detector:
        assert detector(image).names == ["red"]
    with pytest.raises(UserError, match=r"class_thresholds names 'bleu', which .*onnx .* Did you mean 'blue'"):
        Detector(spot_model, class_thresholds={"bleu": 0.9})
