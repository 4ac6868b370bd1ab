"""Converts the layers of a parsed TensorRT network to the representation of `model_file.graph_partition`."""

from __future__ import annotations

from typing import Any, Sequence

from edgeyolo_core.model_file.graph_partition import GraphOperation


def list_layers(network: Any) -> list[Any]:
    """Return the `ILayer` objects of the `INetworkDefinition` `network`, in topological order."""
    return [network.get_layer(index) for index in range(network.num_layers)]


def list_layer_operations(trt: Any, layers: Sequence[Any]) -> list[GraphOperation]:
    """Return one `GraphOperation` for each of `layers`, in the same order."""
    return [
        GraphOperation(
            is_convolution=layer.type == trt.LayerType.CONVOLUTION,
            # An omitted optional input is None.
            inputs=[tensor.name for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None],
            outputs=[tensor.name for tensor in map(layer.get_output, range(layer.num_outputs))],
        )
        for layer in layers
    ]
