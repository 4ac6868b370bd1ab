"""Protects OpenVINO from the corrupt graphs that ONNX Runtime rejects by itself."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.model_file.onnx_loader import STANDARD_DOMAINS

# Operators whose second input OpenVINO does not check against the shape of the first, with their default axis.
# None marks those whose indices address several leading axes.
_DEFAULT_AXES = {"GatherElements": 0, "ScatterElements": 0, "TopK": -1, "GatherND": None, "ScatterND": None}


def validate_graph(model: onnx.ModelProto) -> None:
    """Check the nodes and tensors of `model`. OpenVINO crashes on a tensor without data.

    Raises:
        ValueError: The graph has no output, or a tensor's data does not match its shape.
        onnx.checker.ValidationError: A node or tensor is malformed.
    """
    if not model.graph.output:
        raise ValueError("the graph has no output")
    # Not check_model, which also rejects an output without a declared shape.
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    versions = [opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS]
    context.opset_imports = {"": max(versions, default=0)}
    for node in model.graph.node:
        onnx.checker.check_node(node, context)
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
        onnx.checker.check_tensor(tensor, context)
        # Raises unless the length of the data matches the shape.
        numpy_helper.to_array(tensor)


def clamp_indices(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` in which indices and TopK's K cannot address memory outside their tensor.

    Valid values give the same result. Indices can depend on the input, so they cannot be validated in advance.
    """
    clamped = copy.deepcopy(model)
    del clamped.graph.node[:]
    for node in model.graph.node:
        clamp_nodes = _create_clamp_nodes(node) if node.op_type in _DEFAULT_AXES else []
        clamped.graph.node.extend([*clamp_nodes, node])
        if clamp_nodes:
            clamped.graph.node[-1].input[1] = clamp_nodes[-1].output[0]
    return clamped


def _create_clamp_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return nodes of which the last outputs the clamped second input of `node`."""
    nodes: list[onnx.NodeProto] = []

    def add_node(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{node.output[0]}/clamp_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def add_constant(value: int) -> str:
        return add_node("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    indices = add_node("Cast", node.input[1], to=TensorProto.INT64)
    axis = attributes.get("axis", _DEFAULT_AXES[node.op_type])
    if axis is not None:
        axes = add_constant(axis)
    else:
        first_axis = add_constant(attributes.get("batch_dims", 0))
        axis_count = add_node("Gather", add_node("Shape", indices), add_constant(-1))
        axes = add_node("Range", first_axis, add_node("Add", first_axis, axis_count), add_constant(1))
    sizes = add_node("Gather", add_node("Shape", node.input[0]), axes)
    if node.op_type == "TopK":
        add_node("Min", indices, sizes)
    else:
        # OpenVINO 2024.4 does not count a negative index from the end.
        zero = add_constant(0)
        indices = add_node("Where", add_node("Less", indices, zero), add_node("Add", indices, sizes), indices)
        add_node("Max", add_node("Min", indices, add_node("Sub", sizes, add_constant(1))), zero)
    return nodes
