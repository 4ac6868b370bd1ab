"""End-to-end tests from a labeled dataset to class names on the `detections` topic."""

import csv
import json

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")
pytest.importorskip("torch")

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_ros.cli import main
from fixtures.datasets import SHAPE_CLASSES, create_shapes_image, write_shapes_dataset
from fixtures.ros import create_frame, unpack_detection


def test_default_recipe_learns_both_classes_for_eval_and_detector_node(harness, tmp_path):
    dataset_path = write_shapes_dataset(tmp_path / "shapes", train=16, val=8)
    run_directory = tmp_path / "run"
    # The default hyperparameters, with a shortened schedule to limit the test's duration.
    recipe_overrides = ["size=128x128", "epochs=30", "evaluations=2"]
    assert main(["train", "--data", str(dataset_path), "--out", str(run_directory), *recipe_overrides]) == 0
    assert "8 images of the val split" in (run_directory / "report/index.html").read_text("utf-8")
    rows = list(csv.DictReader((run_directory / "results.csv").read_text().splitlines()))
    first_stage_losses = [float(row["loss"]) for row in rows if row["stage"] == "1"]
    assert np.mean(first_stage_losses[-5:]) < 0.6 * first_stage_losses[0]

    metrics_path = tmp_path / "metrics.json"
    assert main(["eval", str(run_directory / "best.pt"), "--data", str(dataset_path), "--json", str(metrics_path)]) == 0
    metrics = json.loads(metrics_path.read_text())
    assert [entry["name"] for entry in metrics["by_class"] if entry["ap50"] > 90] == list(SHAPE_CLASSES)
    assert metrics["overall"]["AP"] == pytest.approx(max(float(row["AP"] or 0) for row in rows), abs=0.5)

    harness.start_detector(model=run_directory / "best.onnx")
    image, expected_boxes = create_shapes_image(np.random.default_rng(99))
    result = harness.detect_frame(harness.connect_camera(), create_frame(1, image))
    boxes_by_class = {name: xyxy for name, _, xyxy in map(unpack_detection, result.detections[:2])}
    assert boxes_by_class == {name: pytest.approx(xyxy, abs=6) for name, xyxy in zip(SHAPE_CLASSES, expected_boxes)}


def test_detector_defaults_to_starter_model_and_logs_hint_for_more_classes(harness):
    process = harness.start_node("detector", backend="onnxruntime")
    result = harness.detect_frame(harness.connect_camera(), create_frame(1, cv2.imread(str(SAMPLE_IMAGE_PATH))))
    class_name, _, (left, top, right, bottom) = unpack_detection(result.detections[0])
    assert class_name == "person"
    # The box must contain the face and the lower edge of the suit.
    assert left < 180
    assert top < 70
    assert right > 280
    assert bottom > 450
    assert process.read_output().count("80 classes, set model:=yolox-nano") == 1
