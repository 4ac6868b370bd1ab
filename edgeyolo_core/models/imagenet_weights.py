"""Initialization of a MobileNet backbone from timm's pretrained ImageNet weights."""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.hugging_face import configure_hub_client
from edgeyolo_core.models.backbones.mobilenet import MobileNet
from edgeyolo_core.models.layers.convolutions import Conv

log = logging.getLogger(__name__)

_MEAN_RGB = (0.485, 0.456, 0.406)
_STD_RGB = (0.229, 0.224, 0.225)
# timm's names for the layers of a block, in execution order.
_LAYER_ORDER = ("conv", "dw_start", "pw_exp", "dw_mid", "pw_proj")


def download_weights(repository: str) -> dict[str, Tensor]:
    """Return the tensors of the Hugging Face `repository`. Raise `UserError` if the download fails."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    configure_hub_client()
    log.info("Loading the pretrained backbone from https://huggingface.co/%s", repository)
    try:
        return load_file(hf_hub_download(repository, "model.safetensors", token=False))
    except OSError as error:
        raise UserError(f"Cannot download {repository}: {error} Or train with imagenet=false.") from error


@torch.no_grad()
def load_imagenet_weights(backbone: MobileNet, tensors: dict[str, Tensor]) -> None:
    """Load timm's state dict `tensors` into `backbone`, and adapt its first layer to BGR input from 0 to 255."""
    conv_names = [
        key[: -len(".weight")] for key in tensors if key.startswith("blocks.") and key.endswith(".conv.weight")
    ]
    blocks = [module for module in backbone.modules() if isinstance(module, Conv)]
    for block, conv_name in zip(blocks, ["conv_stem", *sorted(conv_names, key=_get_execution_order)]):
        norm_name = _get_norm_name(conv_name)
        block.conv.load_state_dict({"weight": tensors[f"{conv_name}.weight"]})
        block.norm.load_state_dict({key: tensors[f"{norm_name}.{key}"] for key in block.norm.state_dict()})
    _fold_input_normalization(blocks[0])


def _get_execution_order(conv_name: str) -> tuple[int, ...]:
    _, stage, block, layer = conv_name.split(".")[:4]
    return int(stage), int(block), _LAYER_ORDER.index(layer)


def _get_norm_name(conv_name: str) -> str:
    """Return timm's name for the batch norm that follows the convolution `conv_name`."""
    if conv_name == "conv_stem":
        return "bn1"
    # "blocks.2.0.pw_exp.conv" is part of an inverted bottleneck, and "blocks.0.0.conv" is a plain block.
    is_in_bottleneck = conv_name.count(".") == 4
    return conv_name[: -len("conv")] + ("bn" if is_in_bottleneck else "bn1")


def _fold_input_normalization(block: Conv) -> None:
    """Change the input of `block` from normalized RGB to BGR from 0 to 255.

    The batch norm absorbs the overall gain, so the kernel keeps its magnitude.
    """
    mean = 255 * torch.tensor(_MEAN_RGB).view(1, 3, 1, 1)
    std = 255 * torch.tensor(_STD_RGB).view(1, 3, 1, 1)
    gain = std.mean()
    kernel = block.conv.weight * gain / std
    block.conv.weight.copy_(kernel.flip(1))
    block.norm.get_buffer("running_mean").mul_(gain).add_((kernel * mean).sum((1, 2, 3)))
    block.norm.get_buffer("running_var").mul_(gain**2)
