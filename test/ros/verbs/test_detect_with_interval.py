import json

import pytest

from edgeyolo_core.streams.sinks import write_image
from edgeyolo_ros.cli import main
from fixtures.moving_objects import create_moving_spot_frame, get_moving_spot_box


@pytest.fixture
def run_detect(spot_model, tmp_path, capsys):
    for index in range(4):
        write_image(tmp_path / f"{index}.png", create_moving_spot_frame(index))

    def run_and_read_lines(*flags):
        assert main(["detect", str(spot_model), str(tmp_path), "--backend", "onnxruntime", *flags]) == 0
        return capsys.readouterr().out.splitlines()

    return run_and_read_lines


def test_json_marks_carried_frames(run_detect):
    records = list(map(json.loads, run_detect("--track", "--interval", "3", "--json", "-")))
    assert [record["carried"] for record in records] == [False, True, True, False]
    for index, record in enumerate(records):
        (detection,) = record["detections"]
        assert (record["source"], detection["track"]) == (f"{index}.png", 1)
        assert detection["xyxy"] == pytest.approx(get_moving_spot_box(index), abs=1)


def test_text_marks_carried_frames(run_detect):
    assert run_detect("--interval", "2")[:3] == ["0.png: 1 red", "1.png: 1 red (carried)", "2.png: 1 red"]
