import json
import re

import cv2
import numpy as np
import pytest

from edgeyolo_core import Detector
from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation import int8_layer_selection
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_ros.cli import main
from fixtures.cpu_backends import REFERENCE_BACKEND
from fixtures.datasets import write_files, write_shapes_dataset
from fixtures.modified_starter import write_modified_starter
from fixtures.spot_model import BOX, create_spot_image


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def person_dataset(tmp_path):
    """The sample image cropped to several widths, and labeled by the starter model."""
    with Detector("starter", backend=REFERENCE_BACKEND, input_size="160x160") as detector:
        for width in range(400, 520, 20):
            name = f"{'val' if width % 40 else 'train'}/{width}"
            image = cv2.imread(str(SAMPLE_IMAGE_PATH))[:, :width]
            left, top, right, bottom = detector(image).xyxy[0] / [width, 512, width, 512]
            write_image(tmp_path / f"data/images/{name}.png", image)
            row = f"0 {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}"
            write_files(tmp_path / "data", {f"labels/{name}.txt": row})
    return write_files(tmp_path / "data", {"data.yaml": "train: images/train\nval: images/val\nnames: [person]"})


def test_int8_starter_loses_under_one_ap_point_and_matches_eval(shared_directory, tmp_path, capsys):
    data = str(shared_directory / "data/coco")
    assert main(["export", "starter", "--precision", "int8", "--data", data, "-o", "m.onnx"]) == 0
    fp32_ap, int8_ap = re.search(r"158 images: (\S+) in FP32 and (\S+) in INT8", capsys.readouterr().out).groups()
    assert main(["eval", "m.onnx", "--data", data, "--backend", REFERENCE_BACKEND, "--json", "s.json"]) == 0
    # docs/performance.md documents the FP32 AP. The reported INT8 AP is the minimum over the CPU backends.
    assert float(fp32_ap) == pytest.approx(29.3, abs=0.1)
    assert 28.3 <= float(int8_ap) <= json.loads((tmp_path / "s.json").read_text())["overall"]["AP"] + 0.005


def test_int8_export_keeps_only_sensitive_layer_in_float(person_dataset, tmp_path, capsys):
    # The network computes the same function, but one input channel of convolution 1 is 2^14 times larger.
    gain = np.where(np.arange(32) == 0, 2.0**14, 1)
    weight_transforms = {
        0: [lambda w: w * gain[:, None, None, None], lambda b: b * gain],
        1: [lambda w: w / gain[:, None, None]],
    }
    write_modified_starter(tmp_path / "sensitive.onnx", lambda index, _: weight_transforms.get(index, ()))
    command = "export sensitive.onnx --size 160x160 --precision int8 --data data --max-ap-loss 40 -o m.onnx"
    assert main(command.split()) == 0
    assert "Convolutions kept in float, of 92: 1 for TensorRT and 1 for the CPU." in capsys.readouterr().out
    convolutions = [
        node for node in ModelFile.read(tmp_path / "m.onnx").to_onnx(None).graph.node if node.op_type == "Conv"
    ]
    assert [index for index, node in enumerate(convolutions) if "Dequantize" not in node.input[1]] == [1]


def test_int8_calibration_inputs_equal_inference_inputs(person_dataset, monkeypatch):
    calibration_batches = []
    inference_batches = []

    def record_calibration_batches(_, batches):
        calibration_batches.extend(batches)
        # The quantization that would follow is slow, and other tests cover it.
        raise Cancelled

    def record_inference_batch(batch):
        inference_batches.append(batch)
        return np.zeros((1, 2048, 6))

    monkeypatch.setattr(int8_layer_selection, "Quantizer", record_calibration_batches)
    with pytest.raises(Cancelled):
        int8_layer_selection.quantize_within_ap_loss(STARTER_FILE, read_dataset(person_dataset), 40)
    with Detector("starter", backend=REFERENCE_BACKEND) as detector:
        monkeypatch.setattr(detector.backend, "infer", record_inference_batch)
        for file in sorted(person_dataset.glob("images/train/*")):
            detector(cv2.imread(str(file)))
    assert [np.array_equal(*pair) for pair in zip(calibration_batches, inference_batches)] == [True] * 3


def test_int8_export_writes_nothing_when_ap_loss_exceeds_limit(spot_model, tmp_path, monkeypatch, capsys):
    write_shapes_dataset(tmp_path / "data", 2, 2)
    monkeypatch.setattr(
        int8_layer_selection,
        "_evaluate_ap",
        lambda model, *_: 50.0 if ModelFile.read(model).precision == "fp32" else 47.0,
    )
    assert main(["export", str(spot_model), "--precision", "int8", "--data", "data", "-o", "m.onnx"]) == 1
    assert "loses 3.00 AP even with 3 of 6 convolutions in float" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_fp16_export_halves_file_size_and_preserves_detections(spot_model, tmp_path, cpu_backend, capsys):
    assert main(["export", "starter", "--precision", "fp16", "-o", "m.onnx"]) == 0
    assert (tmp_path / "m.onnx").stat().st_size < 0.52 * STARTER_FILE.stat().st_size
    assert main(["export", str(spot_model), "--precision", "fp16", "-o", "spot.onnx"]) == 0
    assert Detector("spot.onnx", backend=cpu_backend)(create_spot_image()).xyxy[0] == pytest.approx(BOX, abs=0.1)
    assert main(["export", "m.onnx", "--precision", "fp32", "-o", "back.onnx"]) == 1
    assert "m.onnx is in fp16. Give the FP32 model" in capsys.readouterr().err


def test_fp16_export_rejects_overflowing_model(tmp_path, capsys):
    weight_transforms = {0: [lambda values: values * 2**13] * 2, 1: [lambda values: values / 2**13]}
    write_modified_starter(tmp_path / "overflowing.onnx", lambda index, _: weight_transforms.get(index, ()))
    assert main(["export", "overflowing.onnx", "--precision", "fp16", "-o", "m.onnx"]) == 1
    assert "fp16 overflows above 65,504" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--precision int8", "int8 needs --data"),
        ("--data data", "are for --precision int8"),
        ("--precision int8 --data data --max-ap-loss nan", "must be from 0"),
        ("--precision int8 --data data -o data/new/m.onnx", "is in the dataset"),
        ("--precision int8 --data empty", "has no labels"),
        ("--precision int8 --data data", "share no class name"),
        ("--precision int8 --data data --classes names.txt --max-ap-loss 50", "so a loss of 50 would not show"),
    ],
)
def test_int8_export_reports_invalid_argument_and_writes_nothing(tmp_path, capsys, options, message):
    write_shapes_dataset(tmp_path / "data", 2, 2)
    (tmp_path / "empty").mkdir()
    (tmp_path / "names.txt").write_text("red square")
    assert main(["export", "starter", "-o", "m.onnx", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert [*tmp_path.rglob("*.onnx"), *tmp_path.rglob("new")] == []
