"""Lowers an INT8 model file to a graph that a CPU library runs in integers from one convolution to the next.

The file's own Q/DQ pairs target TensorRT: they are symmetric, and only on the inputs of convolutions. ONNX Runtime has
no integer kernel for that pattern, and OpenVINO computes most operators between two convolutions in float.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeyolo_core.backends.integer_plan import DATA_MOVEMENT_OPERATORS, IntegerPlan, is_pixel_cast, list_data_inputs
from edgeyolo_core.backends.integer_weights import quantize_weights
from edgeyolo_core.model_file.cpu_quantization import CpuQuantization
from edgeyolo_core.model_file.graph_partition import remove_unused_nodes


class IntegerTarget(NamedTuple):
    """What a library's integer kernels need. `IntegerPlan` explains `fuses_activations`."""

    fuses_activations: bool
    activation_type: Any = np.uint8


def remove_qdq_pairs(graph: onnx.GraphProto) -> None:
    """Connect the consumers of each Q/DQ pair in `graph` to the pair's input, which restores the FP32 graph."""
    float_names: dict[str, str] = {}
    for node in graph.node:
        node.input[:] = [float_names.get(name, name) for name in node.input]
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            float_names[node.output[0]] = node.input[0]
    remove_unused_nodes(graph)


def lower_to_integers(graph: onnx.GraphProto, quantization: CpuQuantization, target: IntegerTarget) -> None:
    """Quantize the FP32 `graph` in place, with asymmetric Q/DQ nodes in the patterns that `target` fuses."""
    lowering = _Lowering(graph, IntegerPlan(graph, quantization, target.fuses_activations), target)
    for node in graph.node:
        lowering.append_node(node)
    original_count = len(graph.node)
    graph.node.extend(lowering.nodes)
    del graph.node[:original_count]
    graph.initializer.extend(lowering.constants)
    remove_unused_nodes(graph)


class _Lowering:
    """Collects the nodes and the new constants of the lowered graph."""

    def __init__(self, graph: onnx.GraphProto, plan: IntegerPlan, target: IntegerTarget) -> None:
        self._plan = plan
        self._target = target
        self._float_constants = {tensor.name: tensor for tensor in graph.initializer}
        # By float tensor name: the integer tensor, its scale and its zero point.
        self._quantized_inputs: dict[str, list[str]] = {}
        self._dequantized_names: dict[str, str] = {}
        # By float tensor name: an integer tensor of the same shape, which a Shape node reads instead.
        self._shape_sources: dict[str, str] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def append_node(self, node: onnx.NodeProto) -> None:
        """Append `node`, modified in place, with the Q/DQ nodes around it."""
        is_integer = node.output[0] in self._plan.integer_nodes
        if node.output[0] in self._plan.integer_convolutions:
            self._quantize_convolution_constants(node)
        if node.op_type == "Shape":
            node.input[0] = self._shape_sources.get(node.input[0], node.input[0])
        if is_pixel_cast(node):
            # With a second consumer of the Cast, OpenVINO leaves the first convolution in float.
            self._shape_sources[node.output[0]] = node.input[0]
        moves_integers = is_integer and node.op_type in DATA_MOVEMENT_OPERATORS
        # OpenVINO moves a DequantizeLinear past such a node by itself, and only then quantizes the first convolution.
        if moves_integers and not self._target.fuses_activations:
            self._append_data_movement(node)
            return
        if is_integer:
            node.input[:] = [self._dequantize(name) for name in node.input]
        self.nodes.append(node)
        for name in node.output:
            if name in self._plan.parameters and not moves_integers:
                self._quantize(name, node)

    def _append_data_movement(self, node: onnx.NodeProto) -> None:
        _, *parameter_names = self._quantized_inputs[node.input[0]]
        for index, name in enumerate(list_data_inputs(node)):
            node.input[index] = self._quantized_inputs[name][0]
        for index, name in enumerate(node.output):
            node.output[index] = f"{name}/quantized"
            self._quantized_inputs[name] = [node.output[index], *parameter_names]
            self._shape_sources[name] = node.output[index]
        self.nodes.append(node)

    def _quantize(self, name: str, producer: onnx.NodeProto) -> None:
        scale, zero_point = self._plan.parameters[name]
        integer_type = self._target.activation_type
        parameter_names = self._add_constants(np.float32(scale), integer_type(zero_point + np.iinfo(integer_type).min))
        restores_pixels = is_pixel_cast(producer) and (scale, zero_point, integer_type) == (1, 0, np.uint8)
        if restores_pixels and not self._target.fuses_activations:
            quantized_name = producer.input[0]
        else:
            quantized_name = self._add_node("QuantizeLinear", [name, *parameter_names])
        self._quantized_inputs[name] = [quantized_name, *parameter_names]
        if not self._target.fuses_activations:
            self._shape_sources.setdefault(name, quantized_name)

    def _dequantize(self, name: str) -> str:
        if name not in self._quantized_inputs:
            return name
        if name not in self._dequantized_names:
            self._dequantized_names[name] = self._add_node("DequantizeLinear", self._quantized_inputs[name])
        return self._dequantized_names[name]

    def _quantize_convolution_constants(self, node: onnx.NodeProto) -> None:
        weights, *biases = (numpy_helper.to_array(self._float_constants[name]) for name in node.input[1:] if name)
        input_scale = np.float32(self._plan.parameters[node.input[0]].scale)
        bias = biases[0] if biases else np.zeros(len(weights), np.float32)
        values, scales = quantize_weights(weights, bias / input_scale)
        inputs = self._add_constants(values, scales, np.zeros(len(scales), np.int8))
        node.input[1] = self._add_node("DequantizeLinear", inputs, axis=0)
        if biases and not self._target.fuses_activations:
            bias_scales = scales * input_scale
            inputs = self._add_constants(np.rint(bias / bias_scales).astype(np.int32), bias_scales)
            node.input[2] = self._add_node("DequantizeLinear", inputs, axis=0)

    def _add_node(self, operator: str, inputs: list[str], **attributes: Any) -> str:
        name = f"integer/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def _add_constants(self, *arrays: Any) -> list[str]:
        for array in arrays:
            self.constants.append(numpy_helper.from_array(np.asarray(array), f"integer/constant_{len(self.constants)}"))
        return [tensor.name for tensor in self.constants[-len(arrays) :]]
