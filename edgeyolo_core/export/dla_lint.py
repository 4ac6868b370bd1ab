"""Static check for the layers that exceed the limits of a Jetson Xavier's DLA, and would fall back to its GPU."""

from __future__ import annotations

from typing import Any, Iterator

import onnx
from onnx import helper, numpy_helper

from edgeyolo_core.model_file.format import get_dimensions
from edgeyolo_core.model_file.graph_partition import find_dla_subgraph, list_graph_operations
from edgeyolo_core.model_file.shape_inference import infer_value_info

_MAX_DIMENSION = 8192
_POOLING_LIMITS = {"kernel_shape": 8, "strides": 16, "pads": 7}
# The operators that the DLA supports, each with the maximum values of its attributes.
_ATTRIBUTE_LIMITS: dict[str, dict[str, int]] = {
    "Conv": {"kernel_shape": 32, "strides": 8, "pads": 31, "dilations": 32},
    "MaxPool": _POOLING_LIMITS,
    "AveragePool": _POOLING_LIMITS,
    **{name: {} for name in ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Clip", "BatchNormalization", "Identity")},
    **{name: {} for name in ("Add", "Sub", "Mul", "Max", "Min", "Concat", "Slice", "Resize")},
}
_MAX_RESIZE_SCALES = {b"nearest": 32, b"linear": 4}
_CHANNEL_AXES = (1, -3)


def lint_for_dla(model: onnx.ModelProto) -> list[str]:
    """Return a message for each node of the convolutional subgraph that the DLA cannot run.

    The input shape of `model` must be static.
    """
    graph = model.graph
    shapes = {value.name: get_dimensions(value) for value in infer_value_info(model)}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    messages = []
    for index in sorted(find_dla_subgraph(list_graph_operations(graph))):
        node = graph.node[index]
        problems = list(_find_node_problems(node, constants))
        if any((size or 0) > _MAX_DIMENSION for size in shapes.get(node.output[0], [])[1:]):
            problems.append(f"has a dimension above {_MAX_DIMENSION}")
        if problems:
            messages.append(f"{node.op_type} {node.name!r} {' and '.join(problems)}")
    return messages


def _find_node_problems(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> Iterator[str]:
    if node.op_type not in _ATTRIBUTE_LIMITS:
        yield "is not supported by the DLA"
        return
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    for name, limit in _ATTRIBUTE_LIMITS[node.op_type].items():
        if max(attributes.get(name, [0])) > limit:
            yield f"has {name} above {limit}"
    if node.op_type == "Concat" and attributes["axis"] not in _CHANNEL_AXES:
        yield "does not concatenate along the channel axis"
    if node.op_type == "Slice":
        axes = _read_constant_input(node, 3, constants)
        steps = _read_constant_input(node, 4, constants)
        if not axes or not set(axes) <= set(_CHANNEL_AXES) or set(steps or [1]) != {1}:
            yield "is not a contiguous range of channels"
    if node.op_type == "Resize":
        scales = _read_constant_input(node, 2, constants)
        max_scale = _MAX_RESIZE_SCALES.get(attributes.get("mode", b"nearest"), 0)
        if not scales or not all(scale == int(scale) and 1 <= scale <= max_scale for scale in scales):
            yield f"needs constant integer scales, up to {max_scale}"


def _read_constant_input(node: onnx.NodeProto, index: int, constants: dict[str, onnx.TensorProto]) -> Any:
    """Return input `index` of `node` as a list, or None if it is absent or not an initializer."""
    if index >= len(node.input) or node.input[index] not in constants:
        return None
    return numpy_helper.to_array(constants[node.input[index]]).tolist()
