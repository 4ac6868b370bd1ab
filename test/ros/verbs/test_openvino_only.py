"""The verbs that need neither ROS nor torch work with OpenVINO as the only backend, as on Python 3.15."""

import json
from pathlib import Path

import numpy as np
import pytest

from edgeyolo_core import Detector
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_ros.cli import main
from fixtures import third_party_models
from fixtures.cpu_backends import block_onnxruntime
from fixtures.darknet import build_mixed_layer_network
from fixtures.doctor import parse_doctor_report
from fixtures.released import DATASET, EXPECTED, assert_recorded_detections, extract_file
from fixtures.spot_model import CLASSES, RED, create_spot_image, write_spot_yolox

VAL_IMAGES = DATASET / "images/val"


@pytest.fixture(autouse=True)
def _openvino_only_environment(tmp_path, tmp_path_factory, monkeypatch):
    block_onnxruntime(monkeypatch, tmp_path_factory.mktemp("site"))
    monkeypatch.chdir(tmp_path)
    extract_file("fp32.onnx", tmp_path)


def run_verb(command, *paths):
    assert main([*command.split(), *map(str, paths)]) == 0


def list_classes(frames):
    return [[detection["class"] for detection in frame["detections"]] for frame in frames]


def test_detect_writes_recorded_classes():
    run_verb("detect fp32.onnx --score 0.4 --json detections.jsonl", VAL_IMAGES)
    frames = map(json.loads, Path("detections.jsonl").read_text().splitlines())
    assert list_classes(frames) == list_classes(EXPECTED["detections"]["fp32"])


def test_eval_gives_recorded_metrics():
    run_verb("eval fp32.onnx --json scores.json --data", DATASET)
    overall = json.loads(Path("scores.json").read_text())["overall"]
    assert overall == pytest.approx(EXPECTED["scores"]["overall"], abs=0.01)


def test_label_writes_dataset_that_dataset_verb_reads():
    run_verb("label fp32.onnx --score 0.4 --out labeled", VAL_IMAGES)
    run_verb("dataset labeled --coco labeled.json")
    coco = json.loads(Path("labeled.json").read_text())
    assert len(coco["annotations"]) == 2 * len(coco["images"]) > 0


def test_bench_measures_model_with_only_openvino_installed(capsys):
    run_verb("bench fp32.onnx --seconds 0.1 --rounds 1")
    assert "OpenVINO" in capsys.readouterr().out


def test_doctor_detects_on_openvino(capsys):
    # The exit status also depends on ROS.
    main(["doctor"])
    check_results = parse_doctor_report(capsys)
    assert "ONNX Runtime" not in check_results
    assert (check_results["OpenVINO"][0], check_results["Detection"][0]) == ("ok", "ok")
    assert "on OpenVINO" in check_results["Detection"][1]


def test_export_fp16_gives_recorded_detections():
    run_verb("export fp32.onnx --precision fp16 -o fp16.onnx")
    assert ModelFile.read(Path("fp16.onnx")).precision == "fp16"
    assert_recorded_detections("fp16.onnx", "fp16", box_tolerance_px=0.1, score_tolerance=0.005)


def test_export_int8_gives_recorded_detections():
    run_verb("export fp32.onnx --precision int8 --max-ap-loss 30 -o int8.onnx --data", DATASET)
    assert ModelFile.read(Path("int8.onnx")).precision == "int8"
    assert_recorded_detections("int8.onnx", "int8", box_tolerance_px=1.0, score_tolerance=0.03)


SOURCE_WRITERS = {
    "yolox": lambda path: write_spot_yolox(path, 128),
    "yolov7": lambda path: third_party_models.write_third_party_model(path, third_party_models.build_yolov7_outputs),
    "ultralytics": lambda path: third_party_models.write_third_party_model(
        path, third_party_models.build_ultralytics_outputs
    ),
    "ppyoloe-plus": lambda path: third_party_models.write_third_party_model(
        path, third_party_models.build_paddle_outputs
    ),
}


@pytest.mark.parametrize("source_format", SOURCE_WRITERS)
def test_export_imports_onnx_source(source_format):
    SOURCE_WRITERS[source_format](Path("source.onnx"))
    Path("classes.txt").write_text("\n".join(CLASSES))
    run_verb(f"export source.onnx --from {source_format} --classes classes.txt -o model.onnx")
    assert Detector("model.onnx")(create_spot_image((128, 128), [(8, 5, RED)])).names == ["red"]


def test_export_imports_darknet_source():
    build_mixed_layer_network().write(Path("source.cfg"))
    Path("source.names").write_text("a\nb")
    run_verb("export source.cfg --from darknet -o model.onnx")
    detections = Detector("model.onnx", score_threshold=0.01)(create_spot_image())
    assert len(detections) > 0
    assert np.isfinite(detections.xyxy).all()
