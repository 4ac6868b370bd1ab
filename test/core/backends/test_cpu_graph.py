"""`cpu_graph` has the same contract on ONNX Runtime and on OpenVINO."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends.cpu_graph import get_reference_backend_name, load_graph, load_multi_output_graph
from edgeyolo_core.backends.registry import list_installed_backends
from edgeyolo_core.common import reference_backend
from edgeyolo_core.model_file.format import ModelFile
from fixtures.cpu_backends import keep_only_backend
from fixtures.spot_model import create_spot_image

DISPLAY_NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@pytest.fixture
def backend_name(monkeypatch, cpu_backend):
    """The display name of the only importable CPU backend."""
    keep_only_backend(monkeypatch, cpu_backend)
    return DISPLAY_NAMES[cpu_backend]


def create_model(nodes, output_names="y", input_shape=("length",), **constants):
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def create_addition_model():
    return create_model([helper.make_node("Add", ["x", "addend"], ["y"])], addend=np.float32([1, 2]))


def test_reference_backend_is_the_only_installed_cpu_backend(backend_name):
    assert get_reference_backend_name() == backend_name


def test_reference_backend_prefers_onnxruntime(monkeypatch):
    monkeypatch.setattr(reference_backend, "is_installed", lambda module: True)
    assert reference_backend.select_reference_backend() == "onnxruntime"


def test_missing_backend_error_names_installable_backend(monkeypatch):
    installable = "|".join(list_installed_backends())
    keep_only_backend(monkeypatch, None)
    with pytest.raises(UserError, match=f"No CPU backend is installed.* pip install ({installable})"):
        get_reference_backend_name()


@pytest.mark.usefixtures("backend_name")
def test_outputs_keep_graph_order_and_are_not_overwritten_by_later_calls():
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("ReduceMax", ["y"], ["z"], keepdims=0)]
    run_graph = load_multi_output_graph(create_model(nodes, "zy"), "the graph", 1)
    first = run_graph(np.float32([1, 9, 2])[::2])
    first[1][0] = 7
    second = run_graph(np.float32([3, 4]))
    third = run_graph(np.float32([5]))
    actual = [[output.tolist() for output in outputs] for outputs in (first, second, third)]
    assert actual == [[-1, [7, -2]], [-3, [-3, -4]], [-5, [-5]]]


@pytest.mark.usefixtures("backend_name")
def test_quantized_convolution_is_computed_in_fp32():
    """Products of 127 x 127 saturate the 16-bit sums of an integer kernel on x86 without VNNI."""
    nodes = []
    for name in ("x", "weights"):
        nodes.append(helper.make_node("QuantizeLinear", [name, "scale", "zero"], [f"{name}_int8"]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{name}_int8", "scale", "zero"], [f"{name}_rounded"]))
    nodes.append(helper.make_node("Conv", ["x_rounded", "weights_rounded"], ["y"]))
    constants = {"weights": np.full((16, 16, 1, 1), 127, np.float32), "scale": np.float32(1), "zero": np.int8(0)}
    run_graph = load_graph(create_model(nodes, input_shape=(1, 16, 1, 3), **constants), "the graph")
    output = run_graph(np.tile(np.float32([300, -126.8, 2.2]), (1, 16, 1, 1)))
    assert output[0, 0, 0].tolist() == [16 * 127 * 127, 16 * 127 * -127, 16 * 127 * 2]


CORRUPTIONS = {
    "tensor without data": lambda graph: graph.initializer[0].ClearField("raw_data"),
    "truncated tensor": lambda graph: setattr(graph.initializer[0], "raw_data", bytes(4)),
    "missing input": lambda graph: graph.node[0].input.pop(),
    "undefined input": lambda graph: graph.initializer.pop(),
    "unknown operator": lambda graph: setattr(graph.node[0], "op_type", "Unknown"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_graph_raises_user_error_on_load(backend_name, corruption):
    model = create_addition_model()
    CORRUPTIONS[corruption](model.graph)
    with pytest.raises(UserError, match=f"{backend_name} cannot load the graph: "):
        load_graph(model, "the graph")


@pytest.mark.parametrize(
    ("operator", "constants", "expected"),
    [
        ("GatherElements", {"indices": [10**6, -(10**6), 1, -1]}, [30, 10, 20, 30]),
        ("GatherND", {"indices": [[10**6], [1], [-1]]}, [30, 20, 30]),
        ("ScatterND", {"indices": [[10**6], [-(10**6)]], "updates": np.float32([1, 2])}, [2, 20, 1]),
        ("ScatterElements", {"indices": [10**6, -(10**6)], "updates": np.float32([1, 2])}, [2, 20, 1]),
        ("TopK", {"k": [10**6]}, [30, 20, 10]),
    ],
)
def test_openvino_clamps_out_of_range_indices(monkeypatch, operator, constants, expected):
    keep_only_backend(monkeypatch, "openvino")
    node = helper.make_node(operator, ["x", *constants], ["y", "z"] if operator == "TopK" else ["y"])
    assert load_graph(create_model([node], **constants), "the graph")(np.float32([10, 20, 30])).tolist() == expected


def test_mismatched_input_raises_user_error_on_run(backend_name):
    run_graph = load_graph(create_addition_model(), "the graph")
    with pytest.raises(UserError, match=f"{backend_name} cannot run the graph: "):
        run_graph(np.float32([1, 2, 3]))


def test_detector_rejects_tensor_without_data_without_suggesting_missing_backend(backend_name, spot_model, tmp_path):
    model = ModelFile.read(spot_model).to_onnx(None)
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match=rf"{backend_name} cannot load \S+model.onnx: "):
        Detector(tmp_path / "model.onnx")(create_spot_image())
