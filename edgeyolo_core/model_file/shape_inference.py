"""ONNX shape and type inference without a copy of the weights."""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper


def infer_value_info(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the type and shape of each intermediate tensor of `model`.

    Raises:
        onnx.shape_inference.InferenceError: The graph is inconsistent. Some corrupt graphs raise `ValueError`.
    """
    graph = model.graph
    # `infer_shapes` serializes and parses its argument twice. Only the values of scalars and vectors determine shapes.
    initializers = [
        tensor if len(tensor.dims) < 2 else TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        for tensor in graph.initializer
    ]
    weightless_model = helper.make_model(
        helper.make_graph(graph.node, graph.name, graph.input, graph.output, initializers, value_info=graph.value_info),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    return list(onnx.shape_inference.infer_shapes(weightless_model).graph.value_info)
