"""Real Ultralytics exports, compared with Ultralytics's own predictions."""

import os
import subprocess
import sys
from importlib.util import find_spec

import cv2
import numpy as np
import pytest

from edgeyolo_core import Detector
from edgeyolo_core.backends.output_comparison import create_validation_images
from edgeyolo_core.backends.tensorrt.engine_builder import build_engine
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.export.lint import lint_for_tensorrt
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_ros.cli import main
from fixtures.nvidia import count_quantize_layers, import_tensorrt_rtx
from fixtures.paths import FAKES_DIRECTORY, ROOT
from fixtures.ultralytics_exports import CLASSES, EXPORTS, NMS_IOU, OTHER_SIZE_WH, SCORE_THRESHOLD, SIZE_WH
from fixtures.ultralytics_exports import __file__ as export_script


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    if not find_spec("ultralytics"):
        pytest.skip("needs: scripts/run pip install --no-deps -r requirements/ultralytics.txt")
    model_directory = tmp_path_factory.mktemp("ultralytics")
    for width, height in (SIZE_WH, OTHER_SIZE_WH):
        # Twice the input's size, so that neither implementation pads.
        image = cv2.resize(cv2.imread(str(SAMPLE_IMAGE_PATH)), (2 * width, 2 * height))
        cv2.imwrite(str(model_directory / f"{width}x{height}.png"), image)
    environment = {**os.environ, "PYTHONPATH": f"{FAKES_DIRECTORY}/for_ultralytics:{ROOT}/benchmarks/nodes"}
    subprocess.run([sys.executable, export_script], cwd=model_directory, env=environment, check=True)
    for name in EXPORTS:
        convert_model(model_directory / f"{name}.source.onnx", model_directory / f"{name}.onnx", "ultralytics")
    return model_directory


@pytest.mark.parametrize(
    ("name", "size_wh"), [("yolo11n", SIZE_WH), *((name, OTHER_SIZE_WH) for name in EXPORTS)], ids=str
)
def test_imported_model_matches_ultralytics_predictions(model_directory, name, size_wh, cpu_backend):
    size = "{}x{}".format(*size_wh)
    expected = np.load(model_directory / f"{name}.{size}.npy")
    if name.endswith("no-nms"):
        # This head may output one cell with several classes, but a model file outputs only the top class.
        expected = expected[np.sort(np.unique(expected[:, :4], axis=0, return_index=True)[1])]
    expected = expected[:30]
    assert len(expected) == 30
    assert expected[0, 4] > 1.2 * expected[-1, 4]
    with Detector(
        model_directory / f"{name}.onnx",
        backend=cpu_backend,
        input_size=size,
        score_threshold=SCORE_THRESHOLD,
        nms_iou=NMS_IOU,
    ) as detector:
        actual = detector(cv2.imread(str(model_directory / f"{size}.png")))
    assert actual.class_id[:30].tolist() == expected[:, 5].tolist()
    assert actual.xyxy[:30] == pytest.approx(expected[:, :4], abs=0.05)
    assert actual.score[:30] == pytest.approx(expected[:, 4], abs=0.001)


@pytest.mark.parametrize(
    ("name", "nms_kind"),
    [("yolo11n", "iou"), ("yolov8n-fp16-nms", "iou"), ("yolo26n", "iou"), ("yolo26n-no-nms", "none")],
)
def test_import_ultralytics_preserves_metadata_and_makes_shape_dynamic(model_directory, name, nms_kind):
    model = ModelFile.read(model_directory / f"{name}.onnx")
    assert (model.info.classes, model.info.default_wh, model.info.nms_kind) == (CLASSES, SIZE_WH, nms_kind)
    assert (model.fixed_batch, model.fixed_wh, model.precision) == (None, None, "fp32")


@pytest.mark.parametrize(("name", "precision"), [("yolo11n", "fp32"), ("yolo26n-no-nms", "fp16")])
def test_tensorrt_rtx_builds_imported_ultralytics_model(model_directory, name, precision):
    model = ModelFile.read(model_directory / f"{name}.onnx").to_onnx((1, 128, 192, 3))
    assert len(build_engine(import_tensorrt_rtx(), model, precision).engine) > 4e6


def test_imported_ultralytics_model_converts_to_fp16_and_int8(model_directory):
    assert (
        main(
            [
                "export",
                str(model_directory / "yolo11n.onnx"),
                "--precision",
                "fp16",
                "-o",
                str(model_directory / "fp16.onnx"),
            ]
        )
        == 0
    )
    quantizer = Quantizer(
        ModelFile.read(model_directory / "yolo11n.onnx").to_onnx((1, 128, 192, 3)),
        create_validation_images(SIZE_WH)[:1, None],
    )
    # The export has 88, of which one is the DFL convolution that the importer replaces.
    assert quantizer.convolution_count == 87
    model = quantizer.build_model(quantizer.quantizable_convolutions, quantizer.convolutions)
    assert lint_for_tensorrt(model) == []
    assert count_quantize_layers(model) > 87
