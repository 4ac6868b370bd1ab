import json
import platform
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.backends.cpu_rewrites import create_cpu_graph
from edgeyolo_core.backends.integer_lowering import IntegerTarget
from edgeyolo_core.backends.onnxruntime_backend import import_onnxruntime
from edgeyolo_core.backends.output_comparison import create_validation_images
from edgeyolo_core.export.assemble import RgbNormalization, assemble_model
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.model_file.format import METADATA_KEY, ModelFile, ModelInfo, set_dimensions
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates
from edgeyolo_core.model_file.intermediate_outputs import remove_top_k
from fixtures.released import extract_file

IMAGES = create_validation_images((64, 64))


def create_model(first_weights=None):
    """Return a network with each operator that is lowered. Its boxes are the raw outputs of its last convolution."""
    random = np.random.default_rng(0)
    op = GraphBuilder()

    def add_convolution(name, shape, weights=None, **attributes):
        weights = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape) if weights is None else weights
        return op("Conv", name, weights, random.normal(0, 0.1, shape[0]), pads=[shape[2] // 2] * 4, **attributes)

    stem = add_convolution("x", (32, 3, 3, 3), first_weights, strides=[2, 2])
    op.nodes.append(helper.make_node("Split", [op("Mul", stem, op("Sigmoid", stem))], ["left", "right"], axis=1))
    residual = op("Add", "right", op("LeakyRelu", add_convolution("right", (16, 16, 3, 3)), alpha=0.1))
    pooled = op("MaxPool", residual, kernel_shape=[2, 2], strides=[2, 2])
    features = op("Concat", "left", op("Resize", pooled, "", [1.0, 1.0, 2.0, 2.0]), axis=1)
    features = op("Relu", add_convolution(features, (16, 32, 1, 1)))
    features = op("Relu", add_convolution(features, (16, 1, 3, 3), group=16))
    head = add_convolution(features, (7, 16, 1, 1))
    op("Transpose", op("Reshape", head, [0, 7, -1]), perm=[0, 2, 1], output="y")
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    network = helper.make_model(helper.make_graph(op.nodes, "network", inputs, outputs, op.constants))

    def decode(op, names):
        return build_candidates(op, op.slice_columns(names[0], 0, 4), op.slice_columns(names[0], 4, 7))

    info = ModelInfo(("a", "b", "c"), (64, 64), "a test", candidates=32 * 32)
    shape = ("batch", "height", "width", 3)
    # Without the TopK, rows are comparable by index.
    model = remove_top_k(assemble_model(network, decode, info, shape, RgbNormalization(std=(200, 255, 300))))
    set_dimensions(model.graph.output[0], ("batch", info.candidates, 6))
    return model


def write_int8_model(path, model, images=IMAGES, cpu_selection=slice(None)):
    quantizer = Quantizer(model, images[:, None])
    onnx.save(quantizer.build_model(quantizer.convolutions, quantizer.convolutions[cpu_selection]), str(path))
    return path


@pytest.fixture(scope="module")
def int8_file(tmp_path_factory):
    return write_int8_model(tmp_path_factory.mktemp("int8") / "int8.onnx", create_model())


def infer_once(path, backend, images=IMAGES):
    with Detector(path, backend=backend) as detector:
        return detector.backend.infer(images)


def compute_relative_error(actual, model, images=IMAGES):
    expected = load_graph(model, "the FP32 model")(images)
    return np.linalg.norm((actual - expected)[..., :5]) / np.linalg.norm(expected[..., :5])


def test_fp32_rewrites_preserve_all_candidates(tmp_path, cpu_backend):
    onnx.save(create_model(), str(tmp_path / "fp32.onnx"))
    expected = load_graph(create_model(), "the FP32 model")(IMAGES)
    assert len(np.unique(expected[..., 5])) > 1
    np.testing.assert_allclose(infer_once(tmp_path / "fp32.onnx", cpu_backend), expected, atol=1e-4)


def test_lowered_model_approximates_fp32_with_static_and_dynamic_shapes(int8_file, cpu_backend):
    with Detector(int8_file, backend=cpu_backend) as detector:
        # The third shape gets the dynamic network.
        for images in (IMAGES, IMAGES[:1], create_validation_images((128, 32))):
            assert 0.001 < compute_relative_error(detector.backend.infer(images), create_model(), images) < 0.04


def test_convolutions_outside_the_cpu_selection_stay_in_float(tmp_path, cpu_backend):
    # Channel 0 of the stem is so large that quantizing the stem's output would erase the others.
    weights = np.random.default_rng(1).normal(0, 0.3, (32, 3, 3, 3))
    weights[0] = 1000
    model = create_model(weights)
    (mixing_weights,) = [tensor for tensor in model.graph.initializer if tensor.dims == [16, 32, 1, 1]]
    values = onnx.numpy_helper.to_array(mixing_weights) * (np.arange(32) > 0)[:, None, None]
    mixing_weights.CopyFrom(onnx.numpy_helper.from_array(values, mixing_weights.name))
    outputs = [
        infer_once(write_int8_model(tmp_path / "int8.onnx", model, cpu_selection=selection), cpu_backend)
        for selection in (slice(None), slice(3, None))
    ]
    all_int8_error, selected_error = (compute_relative_error(output, model) for output in outputs)
    assert selected_error < 0.04 < 0.2 < all_int8_error


def test_largest_weights_and_pixels_do_not_saturate(tmp_path, cpu_backend):
    model = create_model(np.full((32, 3, 3, 3), 0.1))
    images = np.full((1, 64, 64, 3), 255, np.uint8)
    actual = infer_once(write_int8_model(tmp_path / "int8.onnx", model, images), cpu_backend, images)
    assert compute_relative_error(actual, model, images) < 0.04


@pytest.mark.parametrize("activation_type", [np.uint8, np.int8])
def test_onnxruntime_computes_all_but_the_last_convolution_in_integers(int8_file, tmp_path, activation_type):
    pytest.importorskip("onnxruntime")
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    # The default on ARM.
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    graph = create_cpu_graph(ModelFile.read(int8_file), IMAGES.shape, IntegerTarget(False, activation_type))
    ort.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
    counts = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    assert (counts["QLinearConv"], counts["Conv"], counts["DequantizeLinear"]) == (4, 1, 1)
    assert counts["QuantizeLinear"] == (activation_type is np.int8)
    assert counts["Transpose"] <= 2


def test_arm_activation_type_gives_the_same_result(int8_file, monkeypatch):
    pytest.importorskip("onnxruntime")
    outputs = []
    for machine in ("x86_64", "aarch64"):
        monkeypatch.setattr(platform, "machine", lambda machine=machine: machine)
        outputs.append(infer_once(int8_file, "onnxruntime")[..., :5])
    assert np.linalg.norm(outputs[0] - outputs[1]) < 0.005 * np.linalg.norm(outputs[0])


def test_onnxruntime_warns_only_of_a_file_without_ranges(int8_file, tmp_path, caplog):
    pytest.importorskip("onnxruntime")
    Detector(int8_file, backend="onnxruntime")
    assert "has no activation ranges" not in caplog.text
    Detector(extract_file("int8.onnx", tmp_path), backend="onnxruntime")
    assert "has no activation ranges" in caplog.text


def test_renaming_classes_keeps_cpu_quantization(int8_file, tmp_path):
    convert_model(int8_file, tmp_path / "renamed.onnx", None, ("x", "y", "z"))
    quantization = ModelFile.read(tmp_path / "renamed.onnx").info.cpu_quantization
    assert len(quantization.convolutions) == 5
    assert quantization == ModelFile.read(int8_file).info.cpu_quantization


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"ranges": {"x": [0, float("nan")]}}, "range of 'x' is not a finite"),
        ({"ranges": {"x": [1, 0]}}, "range of 'x' is not a finite"),
        ({"ranges": {"x": ["a", "b"]}}, "cpu_quantization needs .* ranges of two numbers"),
        ({"ranges": {"x": [1]}}, "cpu_quantization needs .* ranges of two numbers"),
        ({"ranges": []}, "cpu_quantization needs .* ranges of two numbers"),
        ({"convolutions": None}, "cpu_quantization needs a list of convolutions"),
        ({"convolutions": ["x"], "ranges": {"x": [0, 1]}}, "names 'x', which is not a convolution"),
        ({"convolutions": ["x"]}, "convolution 'x' has no range"),
    ],
)
def test_invalid_cpu_quantization_is_rejected(int8_file, values, message):
    model = ModelFile.read(int8_file).to_onnx(None)
    metadata = json.loads(model.metadata_props[0].value)
    metadata["cpu_quantization"].update(values)
    helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    with pytest.raises(UserError, match=message):
        ModelFile.parse(model.SerializeToString(), int8_file)


def test_activation_with_a_subnormal_range_is_treated_as_zero(tmp_path, cpu_backend):
    model = create_model()
    convolution = [node for node in model.graph.node if node.op_type == "Conv"][2]
    for tensor in model.graph.initializer:
        if tensor.name in convolution.input:
            values = onnx.numpy_helper.to_array(tensor) * np.float32(1e-41)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    actual = infer_once(write_int8_model(tmp_path / "int8.onnx", model), cpu_backend)
    assert compute_relative_error(actual, model) < 0.04


def test_truncated_weights_raise_user_error(int8_file, tmp_path, cpu_backend):
    model = ModelFile.read(int8_file).to_onnx(None)
    next(tensor for tensor in model.graph.initializer if tensor.dims == [16, 16, 3, 3]).raw_data = bytes(4)
    onnx.save(model, str(tmp_path / "corrupt.onnx"))
    with pytest.raises(UserError, match=r"corrupt\.onnx has a corrupt graph"):
        infer_once(tmp_path / "corrupt.onnx", cpu_backend)
