import json
import signal
import subprocess
import sys

import cv2
import pytest

from edgeyolo_core.streams.sinks import write_image
from edgeyolo_ros.cli import main
from fixtures.spot_model import BLUE, RED, create_spot_image
from fixtures.waiting import wait_until


@pytest.fixture
def run_detect(spot_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "in/a.png", create_spot_image())
    write_image(tmp_path / "in/b.png", create_spot_image(spots=[(10, 10, BLUE), (60, 30, RED)]))
    return lambda *arguments: main(["detect", str(spot_model), *arguments, "--backend", "onnxruntime"])


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_detect_reproduces_yolox_nano_accuracy_on_coco(shared_directory, yolox_nano, tmp_path, cpu_backend):
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    from pycocotools.coco import COCO

    settings = ["--score", "0.001", "--nms-iou", "0.65", "--max-detections", "100", "--backend", cpu_backend]
    image_directory = shared_directory / "data/coco/val"
    assert main(["detect", str(yolox_nano), str(image_directory), "--json", str(tmp_path / "j"), *settings]) == 0
    ground_truth = COCO(str(shared_directory / "data/coco/annotations/instances_val.json"))
    ground_truth.dataset.setdefault("info", {})
    image_ids = {image["file_name"].rpartition("/")[2]: image["id"] for image in ground_truth.imgs.values()}
    category_ids = {category["name"]: category["id"] for category in ground_truth.cats.values()}
    results = [
        {
            "image_id": image_ids[line["source"]],
            "category_id": category_ids[item["class"]],
            "score": item["score"],
            "bbox": [*item["xyxy"][:2], item["xyxy"][2] - item["xyxy"][0], item["xyxy"][3] - item["xyxy"][1]],
        }
        for line in read_json_lines(tmp_path / "j")
        for item in line["detections"]
    ]
    evaluation = cocoeval.COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    print(f"{cpu_backend}: AP {100 * evaluation.stats[0]:.2f}, AP50 {100 * evaluation.stats[1]:.2f}")
    assert 100 * evaluation.stats[0] == pytest.approx(28.3, abs=0.5)


def test_detect_writes_json_line_and_annotated_image(run_detect, tmp_path):
    assert run_detect("in/a.png", "--json", "out/a.jsonl", "--out", "out/a.jpg") == 0
    box = {"class": "red", "score": pytest.approx(0.982, abs=0.001), "xyxy": [270, 155, 370, 205]}
    assert read_json_lines(tmp_path / "out/a.jsonl") == [{"source": "a.png", "detections": [box]}]
    assert cv2.imread("out/a.jpg")[180, 270].max() > 100


def test_detect_prints_class_counts_without_json_flag(run_detect, capsys):
    assert run_detect("in", "--classes", "blue") == 0
    assert capsys.readouterr().out == "a.png: nothing\nb.png: 1 blue\n"


def test_detect_outputs_include_video_frame_indices(run_detect, tmp_path):
    assert run_detect("in", "--out", "clip.avi") == 0
    assert run_detect("clip.avi", "--json", "j", "--out", "frames") == 0
    assert [(line["source"], line["frame"]) for line in read_json_lines(tmp_path / "j")] == [
        ("clip.avi", 0),
        ("clip.avi", 1),
    ]
    assert sorted(path.name for path in (tmp_path / "frames").iterdir()) == ["clip_000000.jpg", "clip_000001.jpg"]


def test_detect_reports_corrupt_image_continues_and_exits_with_status_1(run_detect, tmp_path, caplog):
    (tmp_path / "in/a0.jpg").write_text("corrupt")
    assert run_detect("in", "--json", "j") == 1
    assert "in/a0.jpg is truncated, corrupt" in caplog.text
    assert [line["source"] for line in read_json_lines(tmp_path / "j")] == ["a.png", "b.png"]


def test_detect_warns_when_candidates_are_saturated(run_detect, caplog):
    assert run_detect("in/a.png", "--score", "0") == 0
    assert "all 2048 candidates passed" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in", "--score", "50"], "score_threshold is 50.0, but must be a number from 0 to 1"),
        (["in", "--size", "640"], "WIDTHxHEIGHT"),
        (["in/a.png", "--out", "in/a.png"], "would replace the source"),
        (["in/a.png", "--json", "in/b.png"], "has an image, video or model suffix"),
        (["in", "--json", "x", "--out", "x"], "would replace the model or --out"),
        (["in", "--json", "in/a.png/j"], "Cannot write in/a.png/j"),
        (["63", "--json", "j"], "webcam 63 cannot be opened"),
    ],
)
def test_detect_reports_invalid_argument_and_writes_nothing(run_detect, tmp_path, capsys, arguments, message):
    assert run_detect(*arguments) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
def test_interrupted_detect_keeps_previous_output(spot_model, tmp_path, signal_number):
    write_image(tmp_path / "in/0.png", create_spot_image())
    for index in range(1, 3000):
        (tmp_path / f"in/{index}.png").symlink_to("0.png")
    (tmp_path / "j").write_text("earlier")
    command = [sys.executable, "-m", "edgeyolo_ros", "detect", spot_model, "in", "--json", "j", "--out", "out"]
    with subprocess.Popen([*command, "--backend", "onnxruntime"], cwd=tmp_path, stderr=subprocess.PIPE) as process:
        wait_until((tmp_path / "out/1.png").exists)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.stderr.read()
    assert (process.returncode, (tmp_path / "j").read_text()) == (130, "earlier")
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(("arguments", "expected_ids"), [((), [1, 1]), (("--rate", "0.1"), [1, 2])])
def test_rate_overrides_video_timestamps_for_tracking(run_detect, tmp_path, arguments, expected_ids):
    write_image(tmp_path / "in/b.png", create_spot_image())
    assert run_detect("in", "--out", "clip.avi", "--score", "1") == 0
    # At 0.1 Hz the frames are 10 s apart, which ends every track.
    assert run_detect("clip.avi", "--track", "--json", "j", *arguments) == 0
    assert [line["detections"][0]["track"] for line in read_json_lines(tmp_path / "j")] == expected_ids


@pytest.mark.parametrize("flags", [[], ["--track"], ["--class-thresholds", "green=1"]])
def test_detect_applies_class_thresholds(run_detect, tmp_path, flags):
    assert run_detect("in/b.png", "--json", "j", "--score", "1", "--class-thresholds", "blue=0.9", *flags) == 0
    assert [item["class"] for item in read_json_lines(tmp_path / "j")[0]["detections"]] == ["blue"]
