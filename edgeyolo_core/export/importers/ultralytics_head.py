"""Replaces the box decoding of an Ultralytics detection head with a cheaper one that has no constant grid."""

from __future__ import annotations

import copy
from functools import partial
from typing import Sequence

import numpy as np
import onnx

from edgeyolo_core.export.assemble import Decoder, build_cell_grid
from edgeyolo_core.export.importers.graph_rewrites import truncate_graph
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates


def replace_decoding(
    network: onnx.ModelProto, strides: tuple[int, ...], class_count: int
) -> tuple[onnx.ModelProto, Decoder] | None:
    """Return a copy of `network` that ends at the head's last convolutions, and the decoder of their outputs.

    Return None unless there are two for each of `strides`: one for the distances to the box's sides, and one for the
    logits of `class_count` classes. The caller must verify the result.
    """
    convolutions = _find_last_convolutions(network.graph)
    level_count = len(strides)
    if len(convolutions) != 2 * level_count:
        return None
    kernel_shapes = {tensor.name: tensor.dims for tensor in network.graph.initializer}
    producers = {name: node for node in network.graph.node for name in node.output}
    output_names = [node.output[0] for node in convolutions]
    # Up to release 8.3, each level's two outputs are concatenated. Later releases first concatenate the levels' boxes.
    if any(node.op_type == "Concat" and list(node.input) == output_names[:2] for node in producers.values()):
        convolutions = [*convolutions[::2], *convolutions[1::2]]
    channel_counts = [kernel_shapes.get(node.input[1], [0])[0] for node in convolutions]
    bin_count = channel_counts[0] // 4
    if channel_counts != [4 * bin_count] * level_count + [class_count] * level_count:
        return None
    truncated = copy.deepcopy(network)
    truncate_graph(truncated.graph, [node.output[0] for node in convolutions])
    return truncated, partial(_decode_feature_maps, strides, bin_count, class_count)


def _find_last_convolutions(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the convolutions whose values reach the output through no other convolution, in depth-first order."""
    unvisited_producers = {name: node for node in graph.node for name in node.output}
    convolutions = []
    pending_names = [graph.output[0].name]
    while pending_names:
        node = unvisited_producers.pop(pending_names.pop(), None)
        if node and node.op_type == "Conv":
            convolutions.append(node)
        elif node and node.op_type != "Shape":
            pending_names += reversed(node.input)
    return convolutions


def _decode_feature_maps(
    strides: tuple[int, ...], bin_count: int, class_count: int, op: GraphBuilder, output_names: Sequence[str]
) -> str:
    def concatenate_levels(feature_maps: Sequence[str], channel_count: int) -> str:
        return op("Concat", *(op("Reshape", name, [0, channel_count, -1]) for name in feature_maps), axis=2)

    distances = concatenate_levels(output_names[: len(strides)], 4 * bin_count)
    if bin_count > 1:
        probabilities = op("Softmax", op("Reshape", distances, [0, 4, bin_count, -1]), axis=2)
        bin_values = np.arange(bin_count, dtype=float)[:, None]
        distances = op("ReduceSum", op("Mul", probabilities, bin_values), [2], keepdims=0)
    distances = op("Transpose", distances, perm=[0, 2, 1])
    grid = build_cell_grid(op, strides)
    stride = op.slice_columns(grid, 2, 3)
    centers = op("Mul", op("Add", op("Gather", grid, [0, 1, 0, 1], axis=2), 0.5), stride)
    xyxy = op("Add", op("Mul", distances, op("Mul", stride, [-1.0, -1.0, 1.0, 1.0])), centers)
    class_logits = concatenate_levels(output_names[len(strides) :], class_count)
    return build_candidates(op, xyxy, class_logits, apply_sigmoid=True, classes_first=True)
