"""Regenerate edgeyolo_core/weights/*.graphs.zip, with which official checkpoints are converted without torch.

Run it after any change to the official networks' modules, their `fuse` methods or models/checkpoints/official_keys.py.
"""

from __future__ import annotations

import copy
import json
import warnings
import zipfile
from dataclasses import asdict

import onnx
import torch
from torch import Tensor, nn

from edgeyolo_core.export.from_torch import trace_module, trace_network, trace_on_pixels
from edgeyolo_core.models.checkpoints import official_archive
from edgeyolo_core.models.checkpoints.official_keys import describe_layout
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network

# The value is arbitrary: the graphs infer the class count from the shapes of their weights.
TRACED_CLASS_COUNT = 7


class StateDictFusion(nn.Module):
    """Maps the tensors of an unfused state_dict to those of the fused one, with the network's own `fuse`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        # In a tuple, so that it is not a submodule: the tracer rejects a module whose state_dict changes.
        self.networks = (copy.deepcopy(network).requires_grad_(False),)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        """Return the fused tensors for the unfused `tensors`, both in state_dict order."""
        (network,) = self.networks
        network.load_state_dict(dict(zip(network.state_dict(keep_vars=True), tensors)), assign=True)
        return list(network.fuse().state_dict(keep_vars=True).values())


class PredictionWrapper(nn.Module):
    """Exposes `network.predict` as `forward`, for tracing."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the decoded predictions for the batch `pixels`."""
        return self.network.predict(pixels)


def trace_fusion(network: Network, fused_keys: list[str]) -> onnx.ModelProto:
    """Return an ONNX graph that computes the tensors `fused_keys` from the unfused state_dict of `network`."""
    inputs = {f"unfused.{key}": tensor for key, tensor in network.state_dict().items()}
    dynamic_axes = {
        f"unfused.{tensor.key}": [tensor.class_axis]
        for layer in describe_layout(network.spec)
        for tensor in layer.tensors
        if tensor.class_axis is not None
    }
    with warnings.catch_warnings():
        # Layer widths become constants, as intended.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", "No names were found for specified dynamic axes")
        warnings.filterwarnings("ignore", "Constant folding - Only steps=1")
        model = trace_module(StateDictFusion(network), inputs, fused_keys, dynamic_axes=dynamic_axes)
    for node in model.graph.node:
        node.ClearField("name")
    return model


def remove_weights(model: onnx.ModelProto, network: Network) -> onnx.ModelProto:
    """Replace the initializers from the state_dict of `network` with graph inputs, and clear the traced shapes."""
    graph = model.graph
    weight_names = {f"network.{key}" for key in network.state_dict()}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in weight_names]:
        graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, None))
        graph.initializer.remove(tensor)
    for output in graph.output:
        output.type.tensor_type.shape.dim[2].Clear()
    return model


def write_archive(name: str) -> None:
    """Trace the network `name` and write its archive: the fusion, fused and unfused graphs and the layer layout."""
    torch.manual_seed(0)
    network = Network(NETWORKS[name], TRACED_CLASS_COUNT).eval()
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            # The exporter merges initializers that are equal.
            tensor.uniform_(0.01, 0.02)
    fused = copy.deepcopy(network).fuse()
    # With constant folding, the exporter would fuse the batch norms itself.
    unfused = trace_on_pixels(PredictionWrapper(network), ["predictions"], do_constant_folding=False)
    graphs = {
        official_archive.FUSION_MEMBER: trace_fusion(network, list(fused.state_dict())),
        official_archive.FUSED_MEMBER: remove_weights(trace_network(fused), fused),
        official_archive.UNFUSED_MEMBER: remove_weights(unfused, network),
    }
    members = {member: graph.SerializeToString() for member, graph in graphs.items()}
    layout = [asdict(layer) for layer in describe_layout(network.spec)]
    members[official_archive.LAYOUT_MEMBER] = json.dumps(layout).encode()
    path = official_archive.get_archive_path(name)
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            # ZipInfo has a fixed timestamp, so unchanged graphs give an unchanged file.
            archive.writestr(zipfile.ZipInfo(member), content, zipfile.ZIP_DEFLATED, 9)
    print(f"Wrote {path}: {path.stat().st_size:,} bytes.")


if __name__ == "__main__":
    for network_name in official_archive.HEAD_LAYER_INDICES:
        write_archive(network_name)
