"""Static check of a graph against the limits of TensorRT 8.5, the last version for a Jetson Xavier."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.export.assemble import OPSET
from edgeyolo_core.model_file.shape_inference import infer_value_info

MAX_IR_VERSION = 8
_MAX_TOP_K = 3840

# The subset of the 8.5 parser's operators that detectors use.
_SUPPORTED_OPERATORS = """
    Abs Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Conv ConvTranspose
    DepthToSpace DequantizeLinear Div Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm
    GlobalAveragePool GlobalMaxPool Greater HardSigmoid Identity InstanceNormalization LeakyRelu Less Log MatMul Max
    MaxPool Min Mod Mul Neg Not Or Pad Pow PRelu QuantizeLinear Range Reciprocal ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum Relu Reshape Resize ScatterElements ScatterND Shape Sigmoid Slice Softmax Softplus
    SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose Unsqueeze Where
"""
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)
_FLOAT_ONLY_OPERATORS = ("TopK", "ArgMax", "ReduceMax", "ReduceMean")
# By operator, the index of the input that must be an initializer.
_CONSTANT_INPUT_INDICES = {"TopK": 1, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1}
_COORDINATE_MODES = (b"asymmetric", b"half_pixel", b"pytorch_half_pixel", b"tf_half_pixel_for_nn", b"align_corners")


def lint_for_tensorrt(model: onnx.ModelProto) -> list[str]:
    """Return a message for each part of `model` that TensorRT 8.5 would reject or compute incorrectly."""
    problems = []
    if model.ir_version > MAX_IR_VERSION:
        problems.append(f"IR version {model.ir_version} is above {MAX_IR_VERSION}")
    problems += [
        f"opset {opset.domain} {opset.version} is not the default domain's {OPSET}"
        for opset in model.opset_import
        if (opset.domain, opset.version) != ("", OPSET)
    ]
    try:
        value_info = infer_value_info(model)
    except (onnx.shape_inference.InferenceError, ValueError) as error:
        return [*problems, f"shape and type inference failed: {error}"]
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    element_types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *value_info)}
    element_types.update((name, tensor.data_type) for name, tensor in constants.items())
    weight_names = {*constants, *(node.output[0] for node in graph.node if node.input and node.input[0] in constants)}
    for node in graph.node:
        node_problems = _find_node_problems(node, element_types, constants, weight_names)
        problems += [f"{node.op_type} {node.name!r} {problem}" for problem in node_problems]
    dequantized_names = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return problems + [
        f"Conv {node.name!r} is a quantized depthwise convolution with Swish"
        for node in find_float_only_convolutions(graph)
        if node.input[1] in dequantized_names
    ]


def find_float_only_convolutions(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the grouped convolutions of `graph` that feed a Sigmoid, which must not be quantized.

    TensorRT 8.5.2 has no INT8 kernel for a depthwise convolution with Swish (NVIDIA/TensorRT issue 3385).
    """
    sigmoid_inputs = {node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
    convolutions = (node for node in graph.node if node.op_type == "Conv" and node.output[0] in sigmoid_inputs)
    return [node for node in convolutions if any(item.name == "group" and item.i > 1 for item in node.attribute)]


def _find_node_problems(
    node: onnx.NodeProto, element_types: dict[str, int], constants: dict[str, TensorProto], weight_names: set[str]
) -> Iterator[str]:
    op_type = node.op_type
    attributes: dict[str, Any] = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    if op_type not in _SUPPORTED_OPERATORS.split():
        yield "is not a supported operator"
    has_uint8_input = any(element_types.get(name) == TensorProto.UINT8 for name in node.input)
    if has_uint8_input and not (op_type == "Cast" and attributes["to"] in _FLOAT_TYPES):
        yield "has a uint8 input, which only a Cast to floating point supports"
    if op_type in _FLOAT_ONLY_OPERATORS and element_types.get(node.input[0], TensorProto.FLOAT) not in _FLOAT_TYPES:
        yield "needs floating-point data"
    index = _CONSTANT_INPUT_INDICES.get(op_type, len(node.input))
    if index < len(node.input) and node.input[index] and node.input[index] not in constants:
        yield f"needs input {index} to be an initializer"
    elif op_type == "TopK" and numpy_helper.to_array(constants[node.input[1]]).item() > _MAX_TOP_K:
        yield f"has K above {_MAX_TOP_K}"
    if op_type in ("QuantizeLinear", "DequantizeLinear"):
        yield from _find_quantization_problems(node, constants, weight_names)
    if op_type == "Resize":
        if attributes.get("mode", b"nearest") not in (b"nearest", b"linear"):
            yield "needs the mode nearest or linear"
        if attributes.get("coordinate_transformation_mode", b"half_pixel") not in _COORDINATE_MODES:
            yield "has an unsupported coordinate transformation"


def _find_quantization_problems(
    node: onnx.NodeProto, constants: dict[str, TensorProto], weight_names: set[str]
) -> Iterator[str]:
    if len(node.input) < 3 or not all(name in constants for name in node.input[1:]):
        yield "needs a scale and a zero point, both initializers"
        return
    scale, zero_point = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
    if zero_point.dtype != np.int8 or zero_point.any():
        yield "needs a zero point of int8 0"
    if not (np.isfinite(scale) & (scale > 0)).all():
        yield "needs positive scales"
    if scale.size > 1 and node.input[0] not in weight_names:
        yield "has per-channel scales, which only weights support"
    if node.op_type == "DequantizeLinear" and node.input[0] in constants:
        yield "has integer weights, but needs float weights followed by a QuantizeLinear"
