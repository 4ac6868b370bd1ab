"""Opset conversion and graph simplification preserve a graph's outputs."""

import numpy as np
import onnx
import pytest
from onnx import parser

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.export.importers.graph_rewrites import simplify_graph
from edgeyolo_core.export.importers.opset_conversion import convert_opset

INPUT = np.random.RandomState(0).normal(0, 3, (1, 2, 4, 6)).astype(np.float32)


def parse_model(body, constants=""):
    signature = '<ir_version: 9, opset_import: ["" : 20]> g (float[1, 2, 4, 6] x) => (float[a, b, c, d] y)'
    return parser.parse_model(f"{signature} <int64[1] last = {{-1}}{constants}> {{ {body} }}")


@pytest.mark.parametrize(
    "body",
    [
        "y = HardSwish(x)",
        "y = Mish(x)",
        "y = ReduceMax<noop_with_empty_axes = 0>(x, last)",
        "z, y = Split<axis = 3, num_outputs = 2>(x)",
        "y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)",
        "s = Shape<start = -2>(x)  t = Shape<end = 2>(x)  u = Concat<axis = 0>(s, t)  y = Reshape<allowzero = 1>(x, u)",
    ],
)
def test_convert_opset_lowers_newer_operator_to_opset_13(body):
    model = parse_model(body)
    lowered = convert_opset(model)
    onnx.checker.check_model(lowered)
    assert lowered.opset_import[0].version == 13
    assert load_graph(lowered, "new")(INPUT) == pytest.approx(load_graph(model, "old")(INPUT), abs=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Gelu(x)", "no Gelu"), ("y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", "no dilations")],
)
def test_convert_opset_names_unsupported_operator_or_attribute(body, message):
    with pytest.raises(ValueError, match=message):
        convert_opset(parse_model(body))


@pytest.mark.parametrize(
    ("body", "expected_op_types"),
    [
        ("v = Identity(w)  z = Conv(x, v, p)  y = BatchNormalization<epsilon = 0.5>(z, p, q, q, p)", ["Conv"]),
        ("z = Conv(x, w)  n = BatchNormalization(z, p, q, q, p)  y = Add(n, z)", ["Conv", "BatchNormalization", "Add"]),
        ("z = Softmax<axis = 1>(x)  y = Conv(z, w)", ["Softmax", "Mul", "ReduceSum"]),
        ("z = Softmax<axis = 1>(x)  y = Conv(z, w, p)", ["Softmax", "Conv"]),
    ],
)
def test_simplify_graph_rewrites_nodes_and_preserves_output(body, expected_op_types):
    model = parse_model(body, ", float[1, 2, 1, 1] w = {2.0, -5.0}, float[1] p = {3.0}, float[1] q = {0.7}")
    expected = load_graph(model, "old")(INPUT)
    simplify_graph(model.graph)
    assert [node.op_type for node in model.graph.node] == expected_op_types
    assert load_graph(model, "new")(INPUT) == pytest.approx(expected, abs=1e-4)
