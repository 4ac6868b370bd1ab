"""Mixed precision: FP16 for the convolutional subgraph, and FP32 for the decoding.

The resolution of FP16 is 0.5 px at coordinate 512 and 1 px at 1024, and rounding scores to FP16 changes their order.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.backends.tensorrt.network_layers import list_layer_operations, list_layers
from edgeyolo_core.model_file.graph_partition import find_convolutional_subgraph, list_graph_operations
from edgeyolo_core.model_file.shape_inference import infer_value_info

# Indices of the inputs that ONNX requires in FP32 regardless of the data type: Resize's `roi` and `scales`.
_FP32_ONLY_INPUT_INDICES = {"Resize": (1, 2)}


def constrain_decoding_to_fp32(trt: Any, network: Any) -> None:
    """Set FP32 precision constraints on the decoding layers of the parsed `network`, for TensorRT 10 and earlier."""
    layers = list_layers(network)
    subgraph_indices = find_convolutional_subgraph(list_layer_operations(trt, layers))
    for layer_index, layer in enumerate(layers):
        float_indices = [index for index in range(layer.num_outputs) if layer.get_output(index).dtype == trt.float32]
        # A floating-point precision on a layer that computes shapes or indices fails the build.
        if layer_index in subgraph_indices or not float_indices:
            continue
        if not layer.num_inputs or layer.get_input(0).dtype == trt.float32:
            layer.precision = trt.float32
        for output_index in float_indices:
            layer.set_output_type(output_index, trt.float32)


def convert_convolutions_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` whose convolutional subgraph is FP16. TensorRT 11 takes precision only from the graph.

    General-purpose converters are unsuitable: they cast to FP16 and back between any two nodes that they keep in FP32.
    """
    value_info = infer_value_info(model)
    model = copy.deepcopy(model)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    float_names = {value.name for value in value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    float_names.update(name for name, tensor in constants.items() if tensor.data_type == TensorProto.FLOAT)
    subgraph_indices = find_convolutional_subgraph(list_graph_operations(graph))

    nodes: list[onnx.NodeProto] = []
    fp16_names: set[str] = set()
    converted_names: set[str] = set()
    for node_index, node in enumerate(graph.node):
        # The subgraph includes the shape arithmetic that feeds a Resize. Only tensors derived from pixels become FP16.
        is_input_cast = node.op_type == "Cast" and node.input[0] == graph.input[0].name
        is_fp16_node = node_index in subgraph_indices and (is_input_cast or not fp16_names.isdisjoint(node.input))
        for input_index, name in enumerate(node.input):
            needs_fp16 = is_fp16_node and input_index not in _FP32_ONLY_INPUT_INDICES.get(node.op_type, ())
            has_required_type = needs_fp16 == (name in fp16_names)
            if name not in float_names or node.op_type == "Shape" or has_required_type:
                continue
            converted_name = f"{name}/fp16" if needs_fp16 else f"{name}/fp32"
            node.input[input_index] = converted_name
            if converted_name in converted_names:
                continue
            converted_names.add(converted_name)
            if name in constants:
                graph.initializer.append(numpy_helper.from_array(_saturate_to_fp16(constants[name]), converted_name))
            else:
                data_type = TensorProto.FLOAT16 if needs_fp16 else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [name], [converted_name], name=converted_name, to=data_type))
        if is_fp16_node:
            fp16_names.update(float_names.intersection(node.output))
            if node.op_type == "Cast" and node.output[0] in fp16_names:
                node.attribute[0].i = TensorProto.FLOAT16
        nodes.append(node)

    used_names = {name for node in nodes for name in node.input}
    initializers = [tensor for tensor in graph.initializer if tensor.name in used_names]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
    return model


def _saturate_to_fp16(tensor: TensorProto) -> np.ndarray:
    max_value = np.finfo(np.float16).max
    return np.clip(numpy_helper.to_array(tensor), -max_value, max_value).astype(np.float16)
