import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.export.dla_lint import lint_for_dla

CONSTANTS = {
    "w": np.zeros((4, 4, 1, 1), np.float32),
    **{f"i{value}": np.array([value]) for value in (0, 1, 2, 4)},
    **{f"s{value}": np.float32([1, 1, value, value]) for value in (1.5, 2, 8, 64)},
}


def create_model_with_operator(operator, *inputs, width=64, **attributes):
    """Place `operator` between two convolutions. The Softmax at each end is outside the convolutional subgraph."""
    nodes = [
        helper.make_node("Softmax", ["in"], ["pixels"]),
        helper.make_node("Conv", ["pixels", "w"], ["x"], "first"),
        helper.make_node(operator, ["x", *inputs], ["y"], "tested", **attributes),
        helper.make_node("Conv", ["y", "w"], ["z"], "last"),
        helper.make_node("Softmax", ["z"], ["out"]),
    ]
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("in", TensorProto.FLOAT, (1, 4, 64, width))],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in CONSTANTS.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "problem"),
    [
        ("MaxPool", "", {"kernel_shape": [5, 5], "pads": [2] * 4}, ""),
        ("MaxPool", "", {"kernel_shape": [9, 9], "pads": [4] * 4}, "has kernel_shape above 8"),
        ("AveragePool", "", {"kernel_shape": [8, 8], "pads": [8] * 4}, "has pads above 7"),
        ("MaxPool", "", {"kernel_shape": [2, 2], "strides": [17, 1]}, "has strides above 16"),
        ("Conv", "w", {"kernel_shape": [33, 1]}, "has kernel_shape above 32"),
        ("Conv", "w", {"strides": [9, 9]}, "has strides above 8"),
        ("Conv", "w", {"pads": [32] * 4}, "has pads above 31"),
        ("Conv", "w", {"dilations": [33, 1]}, "has dilations above 32"),
        ("LeakyRelu", "", {}, ""),
        ("Softplus", "", {}, "is not supported by the DLA"),
        ("Softmax", "", {}, "is not supported by the DLA"),
        ("QuantizeLinear", "s2", {}, "is not supported by the DLA"),
        ("Concat", "x", {"axis": 1}, ""),
        ("Concat", "x", {"axis": 2}, "does not concatenate along the channel axis"),
        ("Slice", "i0 i4 i1", {}, ""),
        ("Slice", "i0 i4 i2", {}, "is not a contiguous range of channels"),
        ("Slice", "i0 i4 i1 i2", {}, "is not a contiguous range of channels"),
        ("Resize", " s8", {}, ""),
        ("Resize", " s1.5", {}, "needs constant integer scales, up to 32"),
        ("Resize", " s64", {}, "needs constant integer scales, up to 32"),
        ("Resize", " s8", {"mode": "linear"}, "needs constant integer scales, up to 4"),
        ("Resize", " s2", {"width": 8192}, "has a dimension above 8192"),
    ],
)
def test_lint_for_dla_reports_only_nodes_beyond_limits(operator, inputs, attributes, problem):
    messages = lint_for_dla(create_model_with_operator(operator, *(inputs.split(" ") if inputs else ()), **attributes))
    assert messages[:1] == ([f"{operator} 'tested' {problem}"] if problem else [])
