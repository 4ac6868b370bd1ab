"""Output-preserving rewrites that prepare a third-party graph for FP16, INT8 and the DLA."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.model_file.graph_builder import GraphBuilder
from edgeyolo_core.model_file.graph_partition import remove_unused_nodes


def fold_batch_norm(
    kernel: np.ndarray, bias: np.ndarray | float, batch_norm: Sequence[np.ndarray], epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fold `batch_norm` (scale, shift, mean, variance) into a convolution, and return its float32 kernel and bias.

    `kernel` and `bias` are the convolution's, and `epsilon` is added to the variance.
    """
    scale, shift, mean, variance = (vector.astype(np.float64) for vector in batch_norm)
    factor = scale / np.sqrt(variance + epsilon)
    folded_kernel = kernel * factor[:, None, None, None]
    folded_bias = shift + (bias - mean) * factor
    return folded_kernel.astype(np.float32), folded_bias.astype(np.float32)


def truncate_graph(graph: onnx.GraphProto, output_names: Sequence[str]) -> None:
    """Make `output_names` the outputs of `graph`, and remove the nodes and initializers that they do not depend on."""
    del graph.output[:]
    del graph.value_info[:]
    graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names)
    remove_unused_nodes(graph)


def simplify_graph(graph: onnx.GraphProto) -> None:
    """Remove constant Identity nodes, fold batch norms and replace DFL convolutions in `graph`, in place."""
    _remove_constant_identities(graph)
    _fold_batch_norm_nodes(graph)
    _replace_dfl_convolutions(graph)


def _remove_constant_identities(graph: onnx.GraphProto) -> None:
    """Replace each Identity of an initializer with a copy. torch deduplicates equal weights with such nodes."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Identity" and node.input[0] in constants]:
        graph.initializer.append(constants[node.input[0]])
        graph.initializer[-1].name = node.output[0]
        graph.node.remove(node)


def _fold_batch_norm_nodes(graph: onnx.GraphProto) -> None:
    """Fold each BatchNormalization into the preceding Conv, since a variance can be far outside the FP16 range."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    convolutions = {node.output[0]: node for node in graph.node if node.op_type == "Conv"}
    consumer_counts = Counter(name for node in graph.node for name in node.input)
    for norm in [node for node in graph.node if node.op_type == "BatchNormalization"]:
        conv = convolutions.get(norm.input[0])
        if not conv or consumer_counts[norm.input[0]] > 1 or not {*conv.input[1:], *norm.input[1:]} <= constants.keys():
            continue
        kernel, *bias = (numpy_helper.to_array(constants[name]) for name in conv.input[1:])
        norm_parameters = [numpy_helper.to_array(constants[name]) for name in norm.input[1:]]
        epsilon = next((item.f for item in norm.attribute if item.name == "epsilon"), 1e-5)
        conv.output[0] = norm.output[0]
        conv.input[1:] = [f"{norm.output[0]}/kernel", f"{norm.output[0]}/bias"]
        folded = fold_batch_norm(kernel, bias[0] if bias else 0.0, norm_parameters, epsilon)
        graph.initializer.extend(map(numpy_helper.from_array, folded, conv.input[1:]))
        graph.node.remove(norm)


def _replace_dfl_convolutions(graph: onnx.GraphProto) -> None:
    """Replace the 1x1 Conv that computes the expectation of a distance distribution (DFL) with Mul and ReduceSum.

    As a Conv, it would belong to the convolutional subgraph, and run in FP16 or INT8.
    """
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    op = GraphBuilder("expectation/")
    distribution_names = set()
    for node in graph.node:
        if node.op_type == "Softmax" or (node.op_type == "Transpose" and node.input[0] in distribution_names):
            distribution_names.add(node.output[0])
        is_conv_of_distribution = node.op_type == "Conv" and node.input[0] in distribution_names
        # The last input is the kernel only if there is no bias.
        kernel_shape = shapes.get(node.input[-1], []) if is_conv_of_distribution else []
        if kernel_shape[:1] == [1] and kernel_shape[2:] == [1, 1]:
            op("ReduceSum", op("Mul", *node.input), [1], output=node.output[0])
        else:
            op.nodes.append(node)
    constants = [*graph.initializer, *op.constants]
    graph.CopyFrom(helper.make_graph(op.nodes, graph.name, graph.input, graph.output, constants))
