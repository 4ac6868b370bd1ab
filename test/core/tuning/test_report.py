from xml.etree import ElementTree

import pytest

from edgeyolo_core.tuning.report import draw_trial_plot, format_trial_table
from edgeyolo_core.tuning.search import Trial
from edgeyolo_core.tuning.search_space import Candidate, InputLayout

TRIALS = [
    Trial(Candidate("openvino", "fp32", InputLayout(2, "640x384", 0)), 37.5, 20, True, ap=30),
    Trial(Candidate("openvino", "fp32", InputLayout(1, "320x192", 0)), 75, 10, True, ap=20),
    Trial(Candidate("openvino", "fp32", InputLayout(3, "auto", 500)), 7.5, 100),
    Trial(Candidate("openvino", "int8", InputLayout(2, "640x384", 0)), error="No INT8."),
    Trial(Candidate("onnxruntime", "int8", InputLayout(2, "640x384", 0)), error="No INT8."),
]


def test_table_sorts_by_latency_and_lists_each_error_once():
    assert [" ".join(line.split()) for line in format_trial_table(TRIALS, TRIALS[0]).splitlines()[1:]] == [
        "openvino fp32 320x192 - 10.0 75.0 20.0",
        "openvino fp32 640x384 - 20.0 37.5 30.0 selected",
        "openvino fp32 auto 500 100.0 7.5 - too slow",
        "openvino int8 640x384 failed: No INT8.",
    ]


def test_plot_escapes_title_and_circles_selected_trial_at_its_axis_values():
    root = ElementTree.fromstring(draw_trial_plot(TRIALS, TRIALS[0], "<é> & --"))
    texts = root.findall("{*}text")
    (circle,) = root.findall("{*}circle[@stroke='black']")
    x_ticks = {text.text: float(text.get("x")) for text in texts if text.get("text-anchor") == "middle"}
    y_ticks = {text.text: float(text.get("y")) for text in texts if text.get("text-anchor") == "end"}
    assert texts[0].text == "<é> & --"
    assert float(circle.get("cx")) == x_ticks["20"]
    assert float(circle.get("cy")) == pytest.approx(y_ticks["30"], abs=5)
    assert y_ticks["30"] < y_ticks["20"]


def test_plot_moves_an_overlapping_label_to_the_other_side_of_its_point():
    trials = [
        Trial(Candidate("openvino", "fp32", InputLayout(1, "544x416", 0)), 28, 29, True, ap=39),
        Trial(Candidate("openvino", "fp32", InputLayout(2, "576x448", 0)), 25, 30, True, ap=39),
    ]
    root = ElementTree.fromstring(draw_trial_plot(trials, trials[0], ""))
    first, second = (text for text in root.findall("{*}text") if text.text in ("544x416", "576x448"))
    assert first.get("y") == second.get("y")
    assert float(second.get("x")) - float(first.get("x")) > 50
