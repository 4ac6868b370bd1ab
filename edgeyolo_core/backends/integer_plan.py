"""Decides which nodes of a float graph a CPU library computes in integers, and the scale of each quantized tensor."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, Sequence

import onnx

from edgeyolo_core.model_file.cpu_quantization import CpuQuantization
from edgeyolo_core.model_file.format import INPUT_NAME

# These only select or copy values, so they run on the integers themselves, with one scale for inputs and outputs.
DATA_MOVEMENT_OPERATORS = ("Concat", "Split", "Slice", "MaxPool", "Resize", "Reshape", "Transpose")
# SiLU is a Sigmoid and a Mul.
_ACTIVATION_OPERATORS = ("Relu", "LeakyRelu", "Sigmoid", "Mul")
_UINT8_MAX = 255
# A tensor with a narrower range is treated as all zeros, since its scale could underflow in float32.
_MIN_RANGE = 1e-12
# Below this input, an 8-bit sigmoid is 0, and so is SiLU.
_SILU_MIN_INPUT = -6.3


class QuantizationParameters(NamedTuple):
    """A uint8 `value` represents `(value - zero_point) * scale`."""

    scale: float
    zero_point: int


class IntegerPlan:
    """The integer part of `graph`, which has no Q/DQ nodes. A node is identified by the name of its first output.

    Args:
        graph: The graph, in topological order.
        quantization: The convolutions to quantize, and the activation ranges.
        fuses_activations: Whether the library's integer convolution computes its activation in float, and can output
            float, as OpenVINO's does. Otherwise it quantizes its output, as ONNX Runtime's does, and the activation is
            a separate integer operator.

    Attributes:
        integer_nodes: The nodes that read the quantized version of each input that has one.
        integer_convolutions: The convolutions with integer weights. Without `fuses_activations`, one whose output is
            needed in float is not among them: rounding it would cost the precision that its consumer needs.
        parameters: The quantized tensors, by name.
    """

    def __init__(self, graph: onnx.GraphProto, quantization: CpuQuantization, fuses_activations: bool) -> None:
        self._fuses_activations = fuses_activations
        self._selected_names = set(quantization.convolutions)
        self._ranges = dict(quantization.ranges)
        self._producers = {name: node for node in graph.node for name in node.output}
        self._consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input if node.op_type != "Shape" else ():
                self._consumers[name].append(node)
        self.integer_nodes: set[str] = set()
        self.integer_convolutions: set[str] = set()
        for node in reversed(graph.node):
            self._classify_node(node)
        self.parameters = self._compute_parameters(
            [node for node in graph.node if node.output[0] in self.integer_nodes]
        )

    def _classify_node(self, node: onnx.NodeProto) -> None:
        """Add `node` to the sets that it belongs to. Its consumers must already be classified."""
        input_names = list_data_inputs(node)
        if not all(name in self._ranges for name in (*input_names, *node.output)):
            return
        consumers = [consumer for name in node.output for consumer in self._consumers[name]]
        has_only_integer_consumers = all(consumer.output[0] in self.integer_nodes for consumer in consumers)
        if node.op_type == "Conv":
            if node.output[0] in self._selected_names:
                self.integer_nodes.add(node.output[0])
                if self._fuses_activations or (consumers and has_only_integer_consumers):
                    self.integer_convolutions.add(node.output[0])
            return
        if node.op_type in _ACTIVATION_OPERATORS:
            is_supported = not self._fuses_activations and all(map(self._follows_selected_convolution, input_names))
        else:
            interpolates = any(item.name == "mode" and item.s != b"nearest" for item in node.attribute)
            is_supported = node.op_type in (*DATA_MOVEMENT_OPERATORS, "Add") and not interpolates
        if is_supported and has_only_integer_consumers:
            self.integer_nodes.add(node.output[0])

    def _follows_selected_convolution(self, name: str) -> bool:
        producer = self._producers.get(name)
        return (producer.input[0] if producer and producer.op_type == "Sigmoid" else name) in self._selected_names

    def _compute_parameters(self, nodes: Sequence[onnx.NodeProto]) -> dict[str, QuantizationParameters]:
        # For each quantized tensor, the tensors that share its scale.
        groups: dict[str, set[str]] = {}
        for node in nodes:
            if node.op_type in DATA_MOVEMENT_OPERATORS:
                group = {name for key in (*list_data_inputs(node), *node.output) for name in groups.get(key, [key])}
                groups.update(dict.fromkeys(group, group))
            for name in self._list_quantized_tensors(node):
                groups.setdefault(name, {name})
        parameters = {name: self._compute_group_parameters(group) for name, group in groups.items()}
        for node in nodes:
            # Quantizing to a zero point of 0 clamps negative values, so ONNX Runtime merges such a Relu into its Conv.
            is_merged = node.op_type == "Relu" and not parameters[node.output[0]].zero_point
            if is_merged and len(self._consumers[node.input[0]]) == 1:
                del parameters[node.input[0]]
        return parameters

    def _list_quantized_tensors(self, node: onnx.NodeProto) -> list[str]:
        if self._fuses_activations:
            # An Add is fused too, and reads a quantized tensor only if another consumer needs one.
            return list_data_inputs(node) if node.op_type == "Conv" else []
        if node.op_type == "Conv" and node.output[0] not in self.integer_convolutions:
            return []
        return [*list_data_inputs(node), *node.output]

    def _compute_group_parameters(self, names: set[str]) -> QuantizationParameters:
        # The range includes 0, the value of a convolution's padding.
        limits = [0.0, *(limit for name in names for limit in self._get_required_range(name))]
        span = max(limits) - min(limits)
        scale = span / _UINT8_MAX if span > _MIN_RANGE else 1.0
        return QuantizationParameters(scale, round(-min(limits) / scale))

    def _get_required_range(self, name: str) -> tuple[float, float]:
        """Return the calibrated range of the tensor `name`, without the part that cannot affect its consumers."""
        minimum, maximum = self._ranges[name]
        producer = self._producers[name]
        consumer_types = sorted(node.op_type for node in self._consumers[name])
        if is_pixel_cast(producer):
            return 0, _UINT8_MAX
        if producer.op_type == "Sigmoid":
            return 0, 1
        if consumer_types == ["Relu"]:
            return 0, max(maximum, 0)
        return (max(minimum, _SILU_MIN_INPUT) if consumer_types == ["Mul", "Sigmoid"] else minimum), maximum


def list_data_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the inputs of `node` that are activations, rather than weights, indices or shapes."""
    return node.input[:] if node.op_type in ("Concat", "Add", "Mul") else node.input[:1]


def is_pixel_cast(node: onnx.NodeProto) -> bool:
    """Return whether `node` converts the model's uint8 input to float."""
    return node.op_type == "Cast" and node.input[0] == INPUT_NAME
