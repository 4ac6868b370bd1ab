"""Partitions a network into its convolutional subgraph and its decoding.

The partition follows from the graph's connectivity, so a model needs no annotation.
"""

from __future__ import annotations

from typing import Collection, NamedTuple, Sequence

import onnx


class GraphOperation(NamedTuple):
    """An ONNX node or a TensorRT layer, with the names of its input and output tensors."""

    is_convolution: bool
    inputs: Collection[str]
    outputs: Collection[str]


def list_graph_operations(graph: onnx.GraphProto) -> list[GraphOperation]:
    """Return one `GraphOperation` for each node of `graph`, in the same order."""
    return [GraphOperation(node.op_type == "Conv", node.input, node.output) for node in graph.node]


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """Delete the nodes and initializers that no output of `graph` depends on."""
    required_names = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if required_names.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            required_names.update(filter(None, graph.node[index].input))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in required_names:
            del graph.initializer[index]


def find_convolutional_subgraph(operations: Sequence[GraphOperation]) -> set[int]:
    """Return the indices of the convolutions and their ancestors. All other operations are the decoding.

    `operations` must be in topological order.
    """
    indices: set[int] = set()
    required_names: set[str] = set()
    for index in reversed(range(len(operations))):
        is_convolution, inputs, outputs = operations[index]
        if is_convolution or required_names.intersection(outputs):
            indices.add(index)
            required_names.update(name for name in inputs if name)
    return indices


def find_dla_subgraph(operations: Sequence[GraphOperation]) -> set[int]:
    """Return the indices in `operations` of the convolutional subgraph from its first convolution on.

    The operations before that convert the uint8 NHWC input, which the DLA does not support.
    """
    reversed_graph = [
        GraphOperation(operation.is_convolution, inputs=operation.outputs, outputs=operation.inputs)
        for operation in reversed(operations)
    ]
    # Ancestors in the reversed graph are descendants in the original.
    descendant_indices = {len(operations) - 1 - index for index in find_convolutional_subgraph(reversed_graph)}
    return find_convolutional_subgraph(operations) & descendant_indices
