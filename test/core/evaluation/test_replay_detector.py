from dataclasses import replace

import pytest

from edgeyolo_core.evaluation.replay_detector import ReplayDetector
from fixtures.evaluations import create_spot_color
from fixtures.spot_model import create_spot_image


@pytest.mark.parametrize("agnostic_nms", [False, True])
def test_raise_thresholds_keeps_box_that_discarded_box_had_suppressed(spot_model, agnostic_nms):
    image = create_spot_image(spots=[(10, 10, create_spot_color(0, 0.7)), (11, 10, create_spot_color(2, 0.5))])
    with ReplayDetector(spot_model, threads=1, agnostic_nms=agnostic_nms) as detector:
        results = [detector(image)]
    assert results[0].names == (["blue"] if agnostic_nms else ["blue", "red"])
    settings = replace(detector.postprocess_settings, class_thresholds={"blue": 0.8})
    assert [item.names for item in detector.raise_thresholds(results, results, settings)] == [["red"]]
