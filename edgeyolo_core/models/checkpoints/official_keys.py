"""The mapping between the state dict keys of the official checkpoints and our_name.

An official key starts with a layer index, which also counts pooling, addition and concatenation layers. Those have no
tensors. The layers that have tensors are in the order in which our modules register their blocks.
"""

from __future__ import annotations

from typing import Iterator, Sequence

import torch
from torch import nn

from edgeyolo_core.models.checkpoints.official_archive import LayerLayout, TensorLayout
from edgeyolo_core.models.heads.decoupled import DecoupledHead
from edgeyolo_core.models.layers.convolutions import Conv, RepConv
from edgeyolo_core.models.layers.stages import SppCsp
from edgeyolo_core.models.network import Network, NetworkSpec

# For each module type, the official name of each of its submodules and parameters.
_OFFICIAL_NAMES: dict[type, dict[str, str]] = {
    Conv: {"conv": "conv", "norm": "bn"},
    RepConv: {
        "conv": "rbr_dense.0",
        "norm": "rbr_dense.1",
        "point_conv": "rbr_1x1.0",
        "point_norm": "rbr_1x1.1",
        "identity_norm": "rbr_identity",
    },
    SppCsp: {
        "entry": "cv1",
        "bypass": "cv2",
        "before.0": "cv3",
        "before.1": "cv4",
        "after.0": "cv5",
        "after.1": "cv6",
        "mix": "cv7",
    },
    DecoupledHead: {
        f"levels.{level}.{our_name}": official_name.format(level)
        for level in range(3)
        for our_name, official_name in {
            "stem": "stems.{}",
            "box_branch": "reg_convs.{}",
            "class_branch": "cls_convs.{}",
            "predictor.box": "reg_preds.{}",
            "predictor.objectness": "obj_preds.{}",
            "predictor.classes": "cls_preds.{}",
            "predictor.shift": "ia.{}.implicit",
            "predictor.scale": "im.{}.implicit",
        }.items()
    },
}


def iterate_official_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the state dict prefix and the submodule of `module` for each official layer that has tensors, in order."""
    if type(module) in _OFFICIAL_NAMES:
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from iterate_official_layers(child, f"{prefix}{name}.")


def map_official_keys(network: nn.Module, layer_indices: Sequence[int]) -> dict[str, str]:
    """Map each official key to its key in `network`. `layer_indices` are those of the layers that have tensors."""
    return {
        f"model.{index}.{_get_official_name(layer, key)}": prefix + key
        for index, (prefix, layer) in zip(layer_indices, iterate_official_layers(network))
        for key in layer.state_dict()
    }


def describe_layout(spec: NetworkSpec) -> list[LayerLayout]:
    """Return the layout of `spec`, for any class count, that `parse_official_checkpoint` validates against."""
    with torch.device("meta"):
        network = Network(spec, 1)
        two_class_tensors = Network(spec, 2).state_dict()
    layout = []
    for prefix, layer in iterate_official_layers(network):
        tensors = []
        for key, tensor in layer.state_dict().items():
            two_class_shape = two_class_tensors[prefix + key].shape
            growth_per_class = [larger - size for size, larger in zip(tensor.shape, two_class_shape)]
            base_shape = [size - growth for size, growth in zip(tensor.shape, growth_per_class)]
            class_axis = growth_per_class.index(1) if any(growth_per_class) else None
            tensors.append(TensorLayout(_get_official_name(layer, key), prefix + key, base_shape, class_axis))
        if isinstance(layer, (Conv, RepConv)):
            layout.append(LayerLayout(layer.stride, layer.activation_name, tensors))
        else:
            layout.append(LayerLayout(None, None, tensors))
    return layout


def _get_official_name(module: nn.Module, key: str) -> str:
    for our_name, official_name in _OFFICIAL_NAMES.get(type(module), {}).items():
        if key == our_name:
            return official_name
        if key.startswith(f"{our_name}."):
            suffix = _get_official_name(module.get_submodule(our_name), key[len(our_name) + 1 :])
            return f"{official_name}.{suffix}"
    return key
