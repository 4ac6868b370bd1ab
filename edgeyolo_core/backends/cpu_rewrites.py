"""Prepares a model file's graph for a CPU library, by rewriting the parts that it would compute slowly."""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.backends.integer_lowering import IntegerTarget, lower_to_integers, remove_qdq_pairs
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.graph_partition import remove_unused_nodes
from edgeyolo_core.model_file.intermediate_outputs import remove_top_k


def create_cpu_graph(model: ModelFile, shape: tuple[int, ...] | None, target: IntegerTarget) -> onnx.ModelProto:
    """Return the graph of `model` for the input `shape`, or for any shape if that is None, without its TopK.

    If `model` has `cpu_quantization`, the graph is lowered to `target`.

    Raises:
        UserError: A tensor is corrupt, or the graph contradicts `cpu_quantization`.
    """
    rewritten = model.to_onnx(shape)
    quantization = model.info.cpu_quantization
    try:
        remove_top_k(rewritten)
        if quantization:
            remove_qdq_pairs(rewritten.graph)
        _fold_input_normalization(rewritten.graph)
        if quantization:
            lower_to_integers(rewritten.graph, quantization, target)
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{model.path} has a corrupt graph ({error!s:.200}). Copy or export it again.") from error
    return rewritten


def _fold_input_normalization(graph: onnx.GraphProto) -> None:
    """Fold the BGR-to-RGB Gather and the scaling Mul before the first convolution into its weights.

    That convolution then reads the pixels themselves, which in INT8 need no rounding. A mean subtraction prevents the
    fold, because it changes the value of the convolution's padding.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type != TensorProto.FLOAT16}
    producers = {name: node for node in graph.node for name in node.output}
    nodes = []
    node = next((node for node in graph.node if node.op_type == "Conv"), None)
    for op_type in ("Conv", "Mul", "Gather"):
        if not (node and node.op_type == op_type and node.input[1] in constants):
            return
        nodes.append(node)
        node = producers.get(node.input[0])
    convolution, _, gather = nodes
    weights, factors, channel_order = (numpy_helper.to_array(constants[node.input[1]]) for node in nodes)
    gathers_channels = list(gather.attribute) == [helper.make_attribute("axis", 1)]
    reverses_channels = gathers_channels and channel_order.tolist() == [2, 1, 0]
    if reverses_channels and factors.shape == (1, 3, 1, 1) and weights.shape[1] == 3:
        for node in graph.node:
            if node.op_type == "Shape" and node.input[0] == convolution.input[0]:
                node.input[0] = gather.input[0]
        convolution.input[:2] = [gather.input[0], f"{convolution.output[0]}/folded_weights"]
        graph.initializer.append(numpy_helper.from_array((weights * factors)[:, ::-1], convolution.input[1]))
        remove_unused_nodes(graph)
