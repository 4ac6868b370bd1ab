"""INT8 quantization of a model's convolutions, as the Q/DQ node pairs that TensorRT 8.5 and later support."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Collection, Iterable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.backends.tensor_ranges import measure_ranges
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.export.assemble import OPSET
from edgeyolo_core.export.lint import find_float_only_convolutions
from edgeyolo_core.model_file.cpu_quantization import CpuQuantization
from edgeyolo_core.model_file.format import METADATA_KEY, ModelInfo, get_model_metadata
from edgeyolo_core.model_file.graph_partition import find_convolutional_subgraph, list_graph_operations
from edgeyolo_core.model_file.intermediate_outputs import expose_all_candidates
from edgeyolo_core.model_file.shape_inference import infer_value_info

# The integer that a tensor's largest magnitude maps to.
_ACTIVATION_MAX = 127
# Weights have 7 bits. With 8, the sums saturate on x86 processors without VNNI, and AP can halve.
_WEIGHT_MAX = 64


class Quantizer:
    """Calibrates `model` on `batches` of uint8 input, and builds variants of it with selected convolutions in INT8.

    A convolution is identified by the name of its output. The constructor raises `UserError` for a non-finite weight
    or activation.

    Attributes:
        convolutions: All convolutions, in graph order.
        convolution_count: Their number.
        quantizable_convolutions: Those that TensorRT 8.5 can run in INT8.
    """

    def __init__(self, model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> None:
        self._model = model
        float_only_names = {node.output[0] for node in find_float_only_convolutions(model.graph)}
        self.convolutions = [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
        self.convolution_count = len(self.convolutions)
        self.quantizable_convolutions = [name for name in self.convolutions if name not in float_only_names]
        self._scales = _compute_weight_scales(model.graph)
        names = _list_activations(model)
        # Means over the batches, which a single outlier barely moves.
        ranges = measure_ranges(model, names, batches).mean(0)
        self._ranges = {name: (minimum, maximum) for name, (minimum, maximum) in zip(names, ranges.tolist())}
        for name, (minimum, maximum) in zip(names, ranges):
            self._scales[name] = _compute_scale(name, np.maximum(-minimum, maximum), _ACTIVATION_MAX)

    def build_model(self, int8_names: Collection[str], cpu_int8_names: Collection[str] = ()) -> onnx.ModelProto:
        """Return the model with a Q/DQ pair on the input and on the weights of each convolution in `int8_names`.

        Weights and biases stay float initializers: TensorRT quantizes them itself and rejects integers. Outputs get no
        pair, so that TensorRT can fuse a convolution with its activation and a head's output stays in float.

        If there are `cpu_int8_names`, the metadata makes the CPU backends quantize those convolutions instead.
        """
        original = self._model.graph
        quantized_names = {name for node in original.node if node.output[0] in int8_names for name in node.input[:2]}
        dequantized_names: dict[str, str] = {}
        nodes = []
        initializers = list(original.initializer)
        for node in map(copy.deepcopy, original.node):
            # A residual Add consumes the dequantized tensor too, so that TensorRT can fuse it into an INT8 convolution.
            if node.output[0] in int8_names or node.op_type == "Add":
                for index, name in enumerate(node.input[:2]):
                    if name in quantized_names and name not in dequantized_names:
                        pair, parameters = _create_qdq_pair(name, self._scales[name])
                        nodes += pair
                        initializers += parameters
                        dequantized_names[name] = pair[-1].output[0]
                    node.input[index] = dequantized_names.get(name, name)
            nodes.append(node)
        used_names = {name for node in nodes for name in node.input}
        initializers = [tensor for tensor in initializers if tensor.name in used_names]
        graph = helper.make_graph(nodes, original.name, original.input, original.output, initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        model.ir_version = self._model.ir_version
        model.producer_name = self._model.producer_name
        model.metadata_props.extend(self._model.metadata_props)
        if cpu_int8_names:
            names = tuple(name for name in self.convolutions if name in cpu_int8_names)
            info = ModelInfo.from_json(get_model_metadata(model) or "")
            info = replace(info, cpu_quantization=CpuQuantization(names, self._ranges))
            helper.set_model_props(model, {METADATA_KEY: info.to_json()})
        return model

    def measure_sensitivities(self, batches: Sequence[np.ndarray]) -> dict[str, float]:
        """Return the output error on `batches` when each convolution alone is in INT8."""

        def compute_candidates(int8_names: Collection[str]) -> list[np.ndarray]:
            run_model = load_graph(expose_all_candidates(self.build_model(int8_names)), "the quantized model")
            return [run_model(batch) for batch in batches]

        expected = compute_candidates(())
        names = ProgressBar(self.convolutions, "Ranking the layers", leave=False, disable=None)
        return {name: sum(map(_compute_output_error, compute_candidates([name]), expected)) for name in names}


def _list_activations(model: onnx.ModelProto) -> list[str]:
    """Return the FP32 tensors, other than initializers, that the convolutional subgraph of `model` reads or writes."""
    graph = model.graph
    values = (*graph.input, *infer_value_info(model), *graph.output)
    float_names = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    nodes = [graph.node[index] for index in sorted(find_convolutional_subgraph(list_graph_operations(graph)))]
    return list(dict.fromkeys(name for node in nodes for name in (*node.input, *node.output) if name in float_names))


def _compute_weight_scales(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Return the symmetric scales of each convolution's weights, one per output channel, by tensor name."""
    weight_names = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    scales = {}
    for tensor in graph.initializer:
        if tensor.name in weight_names:
            magnitudes = np.abs(numpy_helper.to_array(tensor)).reshape(tensor.dims[0], -1).max(1)
            scales[tensor.name] = _compute_scale(tensor.name, magnitudes, _WEIGHT_MAX)
    return scales


def _compute_scale(tensor_name: str, magnitude: np.ndarray, integer_max: int) -> np.ndarray:
    if not np.isfinite(magnitude).all():
        raise UserError(f"The tensor {tensor_name!r} is not finite, so it has no INT8 scale. Check the source model.")
    scale = np.asarray(magnitude / integer_max, np.float32)
    # TensorRT needs a positive scale, and any scale represents an all-zero tensor or channel exactly.
    return np.where(scale < np.finfo(np.float32).tiny, np.float32(1), scale)


def _create_qdq_pair(tensor_name: str, scale: np.ndarray) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """Return the QuantizeLinear and DequantizeLinear nodes, and their scale and zero point initializers."""
    parameters = [
        numpy_helper.from_array(scale, f"{tensor_name}_scale"),
        numpy_helper.from_array(np.zeros(scale.shape, np.int8), f"{tensor_name}_zero_point"),
    ]
    nodes = []
    input_name = tensor_name
    for operator in ("QuantizeLinear", "DequantizeLinear"):
        node_name = f"{tensor_name}_{operator}"
        inputs = [input_name, *(parameter.name for parameter in parameters)]
        input_name = f"{node_name}_Output"
        nodes.append(helper.make_node(operator, inputs, [input_name], node_name, axis=0 if scale.ndim else None))
    return nodes, parameters


def _compute_output_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the squared score error, plus the relative box error and class changes weighted by the squared score."""
    score = expected[..., 4]
    size = np.tile(expected[..., 2:4] - expected[..., :2], 2)
    relative_shift = np.minimum(np.abs(actual[..., :4] - expected[..., :4]) / (size + 1), 1)
    box_error = (relative_shift**2).sum(-1) * 4
    class_error = (actual[..., 5] != expected[..., 5]).astype(np.float32)
    return float(np.nansum((actual[..., 4] - score) ** 2 + score**2 * (box_error + class_error)))
