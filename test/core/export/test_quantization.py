import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends.output_comparison import (
    TOLERANCES,
    compare_outputs,
    compute_reference_candidates,
    create_validation_images,
)
from edgeyolo_core.export.lint import lint_for_tensorrt
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from fixtures.cpu_backends import keep_only_backend
from fixtures.nvidia import detect_once
from fixtures.released import DATASET, read_compressed

IMAGES = create_validation_images((256, 256))


@pytest.fixture(scope="module")
def quantizer():
    return Quantizer(ModelFile.read(STARTER_FILE).to_onnx(None), IMAGES[:, None])


@pytest.fixture(scope="module")
def int8_file(quantizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "int8.onnx"
    onnx.save(quantizer.build_model(quantizer.quantizable_convolutions), str(path))
    return path


def list_int8_convolutions(model):
    dequantized_names = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    return [
        node.output[0]
        for node in model.graph.node
        if node.op_type == "Conv" and set(node.input[:2]) <= dequantized_names
    ]


@pytest.mark.parametrize("selection", [slice(None), slice(0, None, 3), slice(0)])
def test_build_model_quantizes_only_selected_convolutions_and_passes_lint(quantizer, selection):
    int8_names = quantizer.quantizable_convolutions[selection]
    model = quantizer.build_model(int8_names)
    onnx.checker.check_model(model, full_check=True)
    assert list_int8_convolutions(model) == int8_names
    assert lint_for_tensorrt(model) == []
    assert len(quantizer.quantizable_convolutions) == 92


def test_int8_model_matches_reference_on_cpu_backend(int8_file, cpu_backend):
    with Detector(int8_file, backend=cpu_backend) as detector:
        actual = detector.backend.infer(IMAGES)
    expected = compute_reference_candidates(detector.model, IMAGES)
    assert detector.backend.description.endswith("int8")
    # The FP32 model would fail this tolerance by a wide margin.
    assert compare_outputs(actual, expected, TOLERANCES["int8"]._replace(min_iou=0.85, max_odds_ratio=1.3)).passed


def test_tensorrt_builds_int8_model_that_has_cpu_quantization(fake_gpu, quantizer, tmp_path):
    model = quantizer.build_model(quantizer.quantizable_convolutions, quantizer.convolutions)
    onnx.save(model, str(tmp_path / "int8.onnx"))
    detect_once(tmp_path / "int8.onnx")
    assert fake_gpu.list_builds() == ["int8"]


def test_tensorrt_builds_int8_model_and_rejects_conflicting_settings(fake_gpu, int8_file):
    detect_once(int8_file)
    assert fake_gpu.list_builds() == ["int8"]
    with pytest.raises(UserError, match="already quantized"):
        Detector(int8_file, dla_core=0)
    with pytest.raises(UserError, match=r"calibration_images is set, but .* is in int8"):
        Detector(int8_file, calibration_images=".")
    with pytest.raises(UserError, match="was exported in int8"):
        Detector(int8_file, precision="fp16")


def test_depthwise_swish_convolution_stays_in_float_or_fails_lint(yolox_nano):
    model = ModelFile.read(yolox_nano).to_onnx(None)
    quantizer = Quantizer(model, IMAGES[:1, None])
    groups = {node.output[0]: item.i for node in model.graph.node for item in node.attribute if item.name == "group"}
    assert quantizer.quantizable_convolutions == [name for name, count in groups.items() if count == 1]
    assert lint_for_tensorrt(quantizer.build_model(quantizer.quantizable_convolutions)) == []
    (problem,) = lint_for_tensorrt(quantizer.build_model([next(name for name, count in groups.items() if count > 1)]))
    assert "is a quantized depthwise convolution with Swish" in problem


def read_initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def test_quantized_graph_matches_released_int8_file(monkeypatch, cpu_backend):
    """ONNX Runtime's `quantize_static` calibrated the released file, on the same images."""
    keep_only_backend(monkeypatch, cpu_backend)
    source, expected = (
        onnx.load_model_from_string(read_compressed(f"{precision}.onnx")) for precision in ("fp32", "int8")
    )
    batches = [cv2.imread(str(path))[None] for path in sorted(DATASET.glob("images/train/*"))]
    quantizer = Quantizer(source, batches)
    actual = quantizer.build_model(quantizer.quantizable_convolutions)
    assert list(actual.graph.node) == list(expected.graph.node)
    actual_initializers, expected_initializers = read_initializers(actual), read_initializers(expected)
    assert actual_initializers.keys() == expected_initializers.keys()
    for name, values in expected_initializers.items():
        assert (actual_initializers[name].dtype, actual_initializers[name].shape) == (values.dtype, values.shape)
        np.testing.assert_allclose(actual_initializers[name], values, rtol=1e-4, err_msg=name)


def create_convolution_model(weights):
    nodes = [helper.make_node("Conv", ["x", "weights"], ["y"])]
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, 1, 2])] for name in "xy")
    initializers = [numpy_helper.from_array(np.float32(weights).reshape(-1, 1, 1, 1), "weights")]
    graph = helper.make_graph(nodes, "convolution", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


@pytest.mark.parametrize(
    ("batches", "expected_scale"),
    [([[-1, 127], [-1, 381]], 2), ([[-500, 1], [-262, -3]], 3), ([[0, 0]], 1)],
    ids=["mean maximum", "mean minimum", "all zero"],
)
def test_scales_map_activations_to_127_and_weights_to_64(batches, expected_scale):
    quantizer = Quantizer(create_convolution_model([32, -128, 0]), np.float32(batches).reshape(-1, 1, 1, 1, 2))
    initializers = read_initializers(quantizer.build_model(["y"]))
    assert initializers["x_scale"] == expected_scale
    assert initializers["weights_scale"].tolist() == [0.5, 2, 1]


@pytest.mark.parametrize(("weight", "pixel", "tensor_name"), [(np.nan, 1, "weights"), (1, np.inf, "x")])
def test_calibration_rejects_non_finite_tensor(weight, pixel, tensor_name):
    with pytest.raises(UserError, match=f"'{tensor_name}' is not finite"):
        Quantizer(create_convolution_model([weight]), [np.full((1, 1, 1, 2), pixel, np.float32)])
