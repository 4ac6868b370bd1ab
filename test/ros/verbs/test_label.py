import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

pytest.importorskip("rosbags")

from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.labeling import recordings
from edgeyolo_core.labeling.frame_selection import DiverseFrameSelector
from edgeyolo_ros.cli import main
from fixtures.bags import write_camera_bag
from fixtures.class_names import EDGE_CASE_NAMES
from fixtures.datasets import collect_labels
from fixtures.nvidia import ONLY_TENSORRT_8, get_fake_tensorrt_pythonpath
from fixtures.spot_model import BLUE, GREEN, RED, create_spot_image
from fixtures.waiting import wait_until


@pytest.fixture
def run_label(spot_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: main(["label", str(spot_model), *arguments, "--backend", "onnxruntime"])


def test_label_selects_one_frame_of_static_scene_and_writes_valid_dataset(run_label, capsys):
    noise = np.random.default_rng(0).integers(0, 6, (30, 96, 640, 3), np.uint8)
    static_frames = list(create_spot_image((640, 96), []) + noise)
    object_frames = [create_spot_image((640, 96), [(20, 5, RED)]), create_spot_image((640, 96), [(60, 5, BLUE)])]
    write_camera_bag(Path("day 1.2"), [*static_frames[:20], *object_frames, *static_frames[20:]])
    assert run_label("day 1.2", "--out", "data") == 0
    assert "Selected 3 of 32 frames, with 1 red, 1 blue" in capsys.readouterr().out
    dataset = read_dataset(Path("data"))
    assert (dataset.classes, dataset.problems.errors, dataset.problems.warnings) == (("blue", "red"), [], [])
    assert collect_labels(dataset) == {
        "day_1_2_000000.jpg": [],
        "day_1_2_000020.jpg": [("red", 110, 19, 210, 69)],
        "day_1_2_000021.jpg": [("blue", 430, 19, 530, 69)],
    }
    content = json.loads(Path("data/annotations/instances_default.json").read_text())
    assert content["info"]["description"] == "Model-labelled by spot.onnx"
    # The saved image has no annotations drawn on it.
    assert np.abs(cv2.imread("data/images/default/day_1_2_000020.jpg").astype(int) - object_frames[0]).mean() < 0.2


@pytest.mark.parametrize("first_index", [0, 3, 6, 7])
def test_label_round_trips_edge_case_class_names(spot_model, tmp_path, first_index):
    names = EDGE_CASE_NAMES[first_index : first_index + 3]
    model = tmp_path / "m.onnx"
    convert_model(spot_model, model, classes=names)
    bag = write_camera_bag(
        tmp_path / "in", [create_spot_image((640, 96), [(10, 5, BLUE), (40, 5, GREEN), (70, 5, RED)])]
    )
    assert main(["label", str(model), str(bag), "--out", str(tmp_path / "data"), "--backend", "onnxruntime"]) == 0
    (boxes,) = collect_labels(read_dataset(tmp_path / "data")).values()
    assert tuple(box[0] for box in sorted(boxes, key=lambda box: box[1])) == names


def test_frame_selector_keeps_brief_scenes_beside_long_scene():
    selector = DiverseFrameSelector(5)
    levels = [*range(0, 70), 150, *range(70, 0, -1), 200, 250]
    for index, level in enumerate(levels):
        selector.add_candidate(index, np.full((48, 64, 3), level, np.uint8))
    selected_levels = sorted(levels[index] for index in selector.selected_indices)
    assert (len(selected_levels), selected_levels[-3:]) == (5, [150, 200, 250])


@pytest.mark.parametrize("sharp_index", [0, 1])
def test_frame_selector_keeps_sharper_of_two_similar_frames(sharp_index):
    sharp = np.random.default_rng(0).integers(0, 200, (240, 320, 3), np.uint8)
    images = [cv2.blur(sharp, (5, 5)) + 30, np.full_like(sharp, 255)]
    images.insert(sharp_index, sharp)
    selector = DiverseFrameSelector(2)
    for index, image in enumerate(images):
        selector.add_candidate(index, image)
    assert selector.selected_indices == [sharp_index, 2]


def test_label_keeps_requested_classes_without_detections_in_video(run_label):
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 48))
    for level in range(0, 250, 25):
        video.write(np.full((48, 64, 3), level, np.uint8))
    video.release()
    Path("data").mkdir()
    assert run_label("clip.avi", "--out", "data", "--frames", "4", "--classes", "red", "green") == 0
    content = json.loads(Path("data/annotations/instances_default.json").read_text())
    assert (len(content["images"]), [item["name"] for item in content["categories"]]) == (4, ["red", "green"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in", "--out", "corrected"], "corrected exists already"),
        (["in", "--out", "new", "--frames", "2001"], "must be from 1 to 2000"),
        (["63", "--out", "new"], "webcam 63 cannot be opened"),
        (["in", "--out", "new", "--classes", "reed"], "Did you mean 'red'"),
    ],
)
def test_label_reports_invalid_argument_and_writes_nothing(run_label, capsys, arguments, message):
    write_camera_bag(Path("in"), [create_spot_image()])
    Path("corrected").mkdir()
    Path("corrected/labels.json").touch()
    assert run_label(*arguments) == 1
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["corrected", "in"]


@ONLY_TENSORRT_8
def test_sigint_cancels_engine_build_in_label(fake_gpu, spot_model, cache_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_BUILD_S", "20")
    bag = write_camera_bag(tmp_path / "in", [create_spot_image()] * 2)
    command = [sys.executable, "-m", "edgeyolo_ros", "label", spot_model, bag, "--out", tmp_path / "data"]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": get_fake_tensorrt_pythonpath()}) as process:
        wait_until(fake_gpu.list_builds)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert (list(cache_directory.rglob("*.engine")), (tmp_path / "data").exists()) == ([], False)


def test_label_and_detect_warn_when_max_detections_discards_objects(run_label, spot_model, caplog):
    cv2.imwrite("two.png", create_spot_image(spots=[(10, 10, BLUE), (60, 30, RED)]))
    assert run_label("two.png", "--out", "data", "--max-detections", "1") == 0
    assert "1 frame(s) may lack low-confidence detections" in caplog.text
    assert main(["detect", str(spot_model), "two.png", "--backend", "onnxruntime", "--max-detections", "1"]) == 0
    assert "In 1 frame(s), --max-detections discarded" in caplog.text


def test_label_writes_same_dataset_whether_video_frames_are_retained_or_read_again(run_label, monkeypatch):
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 48))
    for level in (0, 20, 120, 40, 250, 245):
        video.write(np.full((48, 64, 3), level, np.uint8))
    video.release()
    for name, retained_count in (("retained", 3), ("reread", 2)):
        Path("memory.max").write_text(f"{8 * retained_count * 48 * 64 * 3}\n")
        monkeypatch.setattr(recordings, "_MEMORY_LIMIT_FILES", [Path("memory.max")])
        assert run_label("clip.avi", "--out", name, "--frames", "3") == 0
        paths = sorted(Path(name, "images/default").iterdir())
        assert [path.name for path in paths] == ["clip_000001.jpg", "clip_000002.jpg", "clip_000004.jpg"]
        assert [cv2.imread(str(path)).mean() for path in paths] == pytest.approx([20, 120, 250], abs=3)
    assert len({path.read_bytes() for path in Path().glob("*/annotations/*.json")}) == 1
