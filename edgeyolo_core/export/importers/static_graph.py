"""Shape inference and constant folding, one node at a time, for a graph whose input shape is known."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.export.assemble import OPSET

# A larger constant holds weights, whose values do not affect any shape.
_MAX_SHAPE_ELEMENTS = 64


class ShapeTable:
    """The static shapes of a graph's tensors, by name, when its input `input_name` has `input_shape`.

    `constants` are the graph's initializers by name. The caller may add to them.
    """

    def __init__(self, input_name: str, input_shape: Sequence[int], constants: Mapping[str, TensorProto]) -> None:
        self._constants = constants
        self._types: dict[str, onnx.TypeProto] = {}
        self.set_shape(input_name, input_shape)

    def get_shape(self, name: str) -> list[int]:
        """Return the shape of the tensor `name`."""
        return [dimension.dim_value for dimension in self._get_type(name).tensor_type.shape.dim]

    def set_shape(self, name: str, shape: Sequence[int], element_type: int = TensorProto.FLOAT) -> None:
        """Record that the tensor `name` has `shape` and `element_type`."""
        self._types[name] = helper.make_tensor_type_proto(element_type, [int(size) for size in shape])

    def infer_outputs(self, node: onnx.NodeProto) -> None:
        """Record the output shapes of `node`. Raise `ValueError` if its input shapes do not determine them."""
        input_types = {name: self._get_type(name) for name in node.input if name}
        constants = [self._constants[name] for name in node.input if name in self._constants]
        input_data = {tensor.name: tensor for tensor in constants if np.prod(tensor.dims) <= _MAX_SHAPE_ELEMENTS}
        schema = onnx.defs.get_schema(node.op_type, OPSET)
        try:
            self._types.update(onnx.shape_inference.infer_node_outputs(schema, node, input_types, input_data))
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ValueError(f"its {node.op_type} {node.name!r:.60} needs a constant shape") from error
        for name in filter(None, node.output):
            if (
                name not in self._types
                or not self._types[name].tensor_type.HasField("shape")
                or 0 in self.get_shape(name)
            ):
                raise ValueError(f"the output shape of its {node.op_type} {node.name!r:.60} cannot be inferred")

    def _get_type(self, name: str) -> onnx.TypeProto:
        if name in self._constants:
            return helper.make_tensor_type_proto(self._constants[name].data_type, self._constants[name].dims)
        if name not in self._types:
            raise ValueError(f"its tensor {name!r:.60} is used before it is computed")
        return self._types[name]


def fold_constants(
    graph: onnx.GraphProto, input_shape: Sequence[int], constants: dict[str, TensorProto]
) -> tuple[list[onnx.NodeProto], ShapeTable]:
    """Evaluate the nodes of `graph` that do not depend on the values of its input, whose shape is `input_shape`.

    Their outputs are added to `constants`. Return the other nodes, and the shapes of all tensors.

    Raises:
        ValueError: A shape cannot be inferred.
    """
    shapes = ShapeTable(graph.input[0].name, input_shape, constants)
    nodes = []
    for node in graph.node:
        if node.op_type == "Shape":
            values = [np.array(shapes.get_shape(node.input[0]), np.int64)]
        elif all(name in constants for name in node.input if name):
            values = _evaluate_node(node, constants)
        else:
            shapes.infer_outputs(node)
            nodes.append(node)
            continue
        constants.update((name, numpy_helper.from_array(value, name)) for name, value in zip(node.output, values))
    return nodes, shapes


def _evaluate_node(node: onnx.NodeProto, constants: Mapping[str, TensorProto]) -> list[np.ndarray]:
    # A slow import, which a simplified graph does not need.
    from onnx.reference import ReferenceEvaluator

    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    graph = helper.make_graph([node], "constant", [], outputs, [constants[name] for name in set(node.input) if name])
    try:
        return [np.asarray(value) for value in ReferenceEvaluator(graph, opsets={"": OPSET}).run(None, {})]
    except (RuntimeError, TypeError, IndexError) as error:
        raise ValueError(f"its {node.op_type} {node.name!r:.60} cannot be evaluated") from error
