"""Imported Darknet models, compared with OpenCV's reader (4.2 lacks these layers) and built with TensorRT."""

import cv2
import numpy as np
import pytest

from edgeyolo_core import Detector
from edgeyolo_core.backends.output_comparison import create_validation_images
from edgeyolo_core.backends.tensorrt.engine_builder import build_engine
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_ros.cli import main
from fixtures.candidates import sort_candidates
from fixtures.darknet import build_mixed_layer_network, build_yolov4_tiny
from fixtures.nvidia import import_tensorrt_rtx

NETWORKS = {
    "yolov4-tiny": build_yolov4_tiny,
    "mixed-layers": build_mixed_layer_network,
    "new-coords": lambda: build_mixed_layer_network(activation="logistic", new_coords=1, scale_x_y=2.0),
}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("darknet")
    for name, build_network in NETWORKS.items():
        classes = None if name == "yolov4-tiny" else ("a", "b")
        convert_model(
            build_network().write(model_directory / f"{name}.cfg"), model_directory / f"{name}.onnx", "darknet", classes
        )
    return model_directory


def test_synthetic_yolov4_tiny_weights_have_size_of_released_file(model_directory):
    assert (model_directory / "yolov4-tiny.weights").stat().st_size == 24_251_276


@pytest.mark.opencv4
@pytest.mark.parametrize(
    ("name", "size_wh"),
    [("yolov4-tiny", (416, 416)), ("yolov4-tiny", (160, 96)), ("mixed-layers", (96, 64)), ("new-coords", (96, 64))],
)
def test_imported_darknet_model_matches_opencv(model_directory, name, size_wh, cpu_backend):
    image = create_validation_images(size_wh)[0]
    reader = cv2.dnn.readNetFromDarknet(str(model_directory / f"{name}.cfg"), str(model_directory / f"{name}.weights"))
    reader.setInput(cv2.dnn.blobFromImage(image, 1 / 255, swapRB=True))
    cells = np.concatenate(reader.forward(reader.getUnconnectedOutLayersNames()))
    center = cells[:, :2] * size_wh
    size = cells[:, 2:4] * size_wh
    scores = cells[:, 5:]
    xyxy = np.hstack([center - size / 2, center + size / 2])

    with Detector(model_directory / f"{name}.onnx", backend=cpu_backend) as detector:
        rows = sort_candidates(detector.backend.infer(image[None])[0])
    assert rows[:, 4] == pytest.approx(np.sort(scores.max(1))[::-1], abs=1e-4)
    assert np.ptp(rows[:, 4]) > 0.1
    # The order of nearly equal scores is arbitrary, so each row is compared with the nearest box.
    nearest = [np.abs(xyxy - row[:4]).max(1).argmin() for row in rows]
    assert len(set(nearest)) == len(rows)
    assert rows[:, :4] == pytest.approx(xyxy[nearest], abs=0.05)
    assert rows[:, 4] == pytest.approx(scores[nearest, rows[:, 5].astype(int)], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "precision"), [("mixed-layers", "fp32"), ("mixed-layers", "fp16"), ("yolov4-tiny", "fp16")]
)
def test_tensorrt_rtx_builds_imported_darknet_model(model_directory, name, precision):
    model = ModelFile.read(model_directory / f"{name}.onnx").to_onnx((2, 64, 96, 3))
    assert build_engine(import_tensorrt_rtx(), model, precision).engine


def test_imported_darknet_model_exports_to_fp16(model_directory):
    assert (
        main(
            [
                "export",
                str(model_directory / "mixed-layers.onnx"),
                "--precision",
                "fp16",
                "-o",
                str(model_directory / "fp16.onnx"),
            ]
        )
        == 0
    )
    assert ModelFile.read(model_directory / "fp16.onnx").precision == "fp16"
