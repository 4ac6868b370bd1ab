"""Conversion of an FP16 export to FP32, which represents its weights exactly."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.model_file.shape_inference import infer_value_info


def convert_to_fp32(model: onnx.ModelProto) -> None:
    """Change every FP16 tensor of `model` to FP32 in place, and remove the casts between the two.

    Raises:
        ValueError: A tensor is malformed, or the graph has a cycle or an undefined tensor.
    """
    graph = model.graph
    nodes = _sort_topologically(graph)
    attributes = [item for node in nodes for item in node.attribute]
    for tensor in (*graph.initializer, *(item.t for item in attributes if item.HasField("t"))):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for item in attributes:
        if item.name == "to" and item.i == TensorProto.FLOAT16:
            item.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    _remove_redundant_casts(model)


def _sort_topologically(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of `graph`, each after its producers. FP16 converters append their casts at the end."""
    available_names = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    blocked_nodes = defaultdict(list)
    sorted_nodes = []
    pending_nodes = list(graph.node)[::-1]
    while pending_nodes:
        node = pending_nodes.pop()
        if missing_name := next((name for name in node.input if name not in available_names), None):
            blocked_nodes[missing_name].append(node)
            continue
        sorted_nodes.append(node)
        available_names.update(node.output)
        for name in node.output:
            pending_nodes += blocked_nodes.pop(name, [])[::-1]
    if blocked_nodes:
        raise ValueError(f"no node computes {next(iter(blocked_nodes))!r:.60}")
    return sorted_nodes


def _remove_redundant_casts(model: onnx.ModelProto) -> None:
    graph = model.graph
    values = (*graph.input, *infer_value_info(model))
    float_names = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    float_names.update(tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT)
    output_names = {value.name for value in graph.output}
    aliases: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        node.input[:] = [aliases.get(name, name) for name in node.input]
        is_redundant = node.op_type == "Cast" and {node.input[0], node.output[0]} <= float_names - output_names
        if is_redundant:
            aliases[node.output[0]] = node.input[0]
        else:
            nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
