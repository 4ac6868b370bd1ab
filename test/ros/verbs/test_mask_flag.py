import json
from pathlib import Path

import cv2
import pytest

from edgeyolo_core.streams.sinks import write_image
from edgeyolo_ros.cli import main
from fixtures.spot_model import BLUE, RED, create_spot_image


@pytest.fixture
def run_verb(spot_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        write_image(tmp_path / "in" / name, create_spot_image(spots=[(10, 22, RED), (70, 22, BLUE)]))
    return lambda verb, *arguments: main([verb, str(spot_model), *arguments, "--backend", "onnxruntime"])


def test_detect_discards_masked_box_and_draws_region(run_verb, capsys):
    assert run_verb("detect", "in/a.png", "--mask", "0,0,0.4,1", "--out", "out.png") == 0
    assert capsys.readouterr().out == "a.png: 1 blue\n"
    is_magenta = (cv2.imread("out.png") == (255, 0, 255)).all(2)
    assert is_magenta[:, 255].all()
    assert not is_magenta[:, 258:].any()


def test_detect_stops_at_mask_of_other_aspect_ratio(run_verb, capsys):
    assert run_verb("detect", "in", "--mask", "640x480:0,0,100,100", "--json", "out.jsonl") == 1
    assert capsys.readouterr().err.count("is 640x480, but the frame is 640x360, which has another aspect ratio") == 1
    assert not Path("out.jsonl").exists()


def test_label_omits_masked_box(run_verb):
    assert run_verb("label", "in", "--mask", "0,0,0.4,1", "--out", "data") == 0
    content = json.loads(Path("data/annotations/instances_default.json").read_text())
    assert [round(annotation["bbox"][0]) for annotation in content["annotations"]] == [510]
