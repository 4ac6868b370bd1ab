"""Wraps a network in the model file's interface: uint8 BGR images in, the top K decoded candidates out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgeyolo_core.model_file.format import INPUT_NAME, METADATA_KEY, OUTPUT_NAME, ModelInfo
from edgeyolo_core.model_file.graph_builder import GraphBuilder

# TensorRT 8.5 and the ONNX Runtime of JetPack 5 support few newer versions.
OPSET = 13
IR_VERSION = 7

_FLOAT_INPUT_NAME = "pixels"

# Maps the names of a network's outputs to the name of a (batch, cells, 6) tensor: xyxy, confidence and class id.
Decoder = Callable[[GraphBuilder, Sequence[str]], str]


@dataclass(frozen=True)
class RgbNormalization:
    """The normalization of an RGB input: `(value - mean) / std` per channel, for values from 0 to 255."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (255.0, 255.0, 255.0)


IMAGENET_NORMALIZATION = RgbNormalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))


def assemble_model(
    network: onnx.ModelProto,
    decode: Decoder,
    info: ModelInfo,
    input_shape: tuple[int | str, ...],
    normalization: RgbNormalization | None = None,
) -> onnx.ModelProto:
    """Add preprocessing, box decoding, TopK and metadata to `network`.

    Args:
        network: A graph with one float32 NCHW input.
        decode: Appends the nodes that convert the network's outputs to candidates.
        info: The metadata to embed. `info.candidates` is K.
        input_shape: The NHWC shape of the uint8 input. A string is a symbolic dimension.
        normalization: The RGB input that `network` expects, or None for BGR from 0 to 255.
    """
    network_graph = onnx.compose.add_prefix_graph(network.graph, "network/")
    op = GraphBuilder()
    # In TensorRT, only a Cast may consume uint8.
    op("Cast", INPUT_NAME, to=TensorProto.FLOAT, output=_FLOAT_INPUT_NAME)
    nchw = op("Transpose", _FLOAT_INPUT_NAME, perm=[0, 3, 1, 2])
    if normalization:
        nchw = op("Gather", nchw, [2, 1, 0], axis=1)
        if any(normalization.mean):
            nchw = op("Sub", nchw, np.reshape(normalization.mean, (1, 3, 1, 1)))
        op("Mul", nchw, 1 / np.reshape(normalization.std, (1, 3, 1, 1)))
    op.nodes[-1].output[0] = network_graph.input[0].name
    op.nodes += network_graph.node
    _build_top_k(op, decode(op, [value.name for value in network_graph.output]), info.candidates)

    used_names = {name for node in op.nodes for name in node.input}
    graph = helper.make_graph(
        op.nodes,
        "detector",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, input_shape)],
        [helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, (input_shape[0], info.candidates, 6))],
        [tensor for tensor in (*network_graph.initializer, *op.constants) if tensor.name in used_names],
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION, producer_name="edgeyolo_ros"
    )
    helper.set_model_props(model, {METADATA_KEY: info.to_json()})
    return model


def lift_constants(graph: onnx.GraphProto) -> None:
    """Convert Constant nodes to initializers, in place, and remove initializers from the inputs of `graph`.

    The later export steps and TensorRT 8.5 recognize only such initializers as constants.
    """
    for node in list(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)
    constant_names = {tensor.name for tensor in graph.initializer}
    for value in [value for value in graph.input if value.name in constant_names]:
        graph.input.remove(value)


def build_cell_grid(op: GraphBuilder, strides: tuple[int, ...]) -> str:
    """Append nodes to `op` that compute a (1, cells, 3) tensor of column, row and stride for the levels at `strides`.

    The cell count depends on the input's shape. Constant folding removes these nodes once the shape is static.
    """
    shape = op("Shape", _FLOAT_INPUT_NAME)
    height = op("Gather", shape, 1)
    width = op("Gather", shape, 2)
    levels = []
    for stride in strides:
        column_count = op("Div", width, stride)
        cell_count = op("Mul", op("Div", height, stride), column_count)
        index = op("Reshape", op("Range", 0, cell_count, 1), [1, -1, 1])
        row = op("Div", index, column_count)
        column = op("Sub", index, op("Mul", row, column_count))
        levels.append(op("Concat", column, row, op("Add", op("Mul", index, 0), stride), axis=2))
    return op("Cast", op("Concat", *levels, axis=1), to=TensorProto.FLOAT)


def _build_top_k(op: GraphBuilder, candidates: str, k: int) -> None:
    # A small input has fewer than k cells. The padding rows have confidence -1, below any threshold.
    padded = op("Pad", candidates, [0, 0, 0, 0, k, 0], -1.0)
    indices = op("TopK", op("Flatten", op.slice_columns(padded, 4, 5), axis=1), [k], axis=1)
    op("GatherElements", padded, op("Expand", op("Unsqueeze", indices, [2]), [1, 1, 6]), axis=1, output=OUTPUT_NAME)
