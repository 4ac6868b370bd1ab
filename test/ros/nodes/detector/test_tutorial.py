"""The tutorial of docs/bags.md: a bag, prompts on the real OWL-ViT, training, the report, and the node over DDS."""

import html
import json
import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")
pytest.importorskip("rosbags")
pytest.importorskip("transformers")

from edgeyolo_core.structures.boxes import compute_pairwise_iou
from edgeyolo_ros.cli import main
from fixtures.bags import STORAGES, write_camera_bag
from fixtures.paths import ROOT
from fixtures.ros import create_frame, unpack_detection

CLASSES = ("cone", "cube")
IMAGE_SIDE = 640
FRAME_COUNT = 10


def read_tutorial_arguments(verb):
    """Return the arguments of the tutorial's first `edgeyolo VERB` command."""
    return shlex.split(re.search(f"^edgeyolo ({verb} .*)", (ROOT / "docs/bags.md").read_text(), re.M)[1])


def read_scene(directory):
    """Return the frames of one video that show both classes, as pairs of an image and its true boxes by class."""
    frames = []
    for path in sorted(directory.glob("images/WIN_20230117_17_25_23_*")):
        rows = np.loadtxt(directory / "labels" / f"{path.stem}.txt", ndmin=2).reshape(-1, 5)
        xyxy = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2]) * IMAGE_SIDE
        if set(rows[:, 0]) == {0, 1}:
            boxes = {name: xyxy[rows[:, 0] == class_id] for class_id, name in enumerate(CLASSES)}
            frames.append((cv2.imread(str(path)), boxes))
    return frames


def test_tutorial_turns_bag_and_prompts_into_correct_detections(harness, shared_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [image for image, _ in read_scene(shared_directory / "data/cones/train")]
    write_camera_bag(Path("drive"), images, STORAGES[-1])

    assert main([*read_tutorial_arguments("label"), "--frames", str(FRAME_COUNT)]) == 0
    labels = json.loads(Path("data/annotations/instances_default.json").read_text())
    assert labels["info"]["description"] == "Model-labelled by google/owlvit-base-patch32"
    assert cv2.imread("data/contact_sheet.jpg") is not None

    train_arguments = [argument for argument in read_tutorial_arguments("train") if "minutes=" not in argument]
    assert main([*train_arguments, "size=160x160", "epochs=60", "evaluations=1"]) == 0
    page = Path("run/report/index.html").read_text(encoding="utf-8")
    parameters = html.unescape(re.search('<pre id="parameters">(.*?)</pre>', page, re.S)[1])
    Path("params.yaml").write_text(parameters)
    thresholds = {name: float(score) for name, score in re.findall(r'"(\w+)=([\d.]+)"', parameters)}
    assert tuple(thresholds) == CLASSES

    harness.start_detector("--params-file", str(tmp_path / "params.yaml"), model=tmp_path / "run/best.onnx")
    camera = harness.connect_camera()
    test_frames = read_scene(shared_directory / "data/cones/valid")
    correct_counts = dict.fromkeys(CLASSES, 0)
    for stamp, (image, true_boxes) in enumerate(test_frames, 1):
        detections = list(map(unpack_detection, harness.detect_frame(camera, create_frame(stamp, image)).detections))
        assert all(score >= thresholds[name] - 1e-6 for name, score, _ in detections)
        # The detections are in descending order of score, so this keeps the best of each class.
        for name, xyxy in {name: xyxy for name, _, xyxy in reversed(detections)}.items():
            correct_counts[name] += compute_pairwise_iou(np.array([xyxy]), true_boxes[name]).max() >= 0.5
    assert min(correct_counts.values()) > len(test_frames) / 2
