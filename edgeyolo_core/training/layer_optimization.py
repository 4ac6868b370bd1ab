"""Changes to a network that make a training step faster, and preserve its outputs and its state dict."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyolo_core.models.layers.convolutions import fuse_blocks


def convert_to_channels_last(network: nn.Module) -> None:
    """Convert the convolution kernels of `network` to the channels-last memory format, a third faster on a CPU."""
    for module in network.modules():
        if not isinstance(module, nn.Conv2d):
            continue
        # In that format, torch's CPU kernel for this shape hangs or corrupts memory in the backward pass.
        if (module.in_channels, module.kernel_size, module.stride) == (3, (1, 1), (2, 2)):
            module.register_forward_pre_hook(_make_input_contiguous)
        else:
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)


def freeze_module(module: nn.Module) -> None:
    """Stop training `module`, and compute its output with a fused copy, which has no batch normalization.

    `module` must already have its final weights and device: a later `load_state_dict` or `to` does not update the copy.
    """
    fused_module = copy.deepcopy(module.eval().requires_grad_(False))
    fuse_blocks(fused_module)
    convert_to_channels_last(fused_module.requires_grad_(False))
    module.forward = fused_module.forward


def optimize_cpu_convolutions(network: nn.Module) -> None:
    """Replace the convolutions of `network` for which oneDNN's backward pass is slow with equivalent operations."""
    for module in network.modules():
        if not isinstance(module, nn.Conv2d):
            continue
        if (module.kernel_size, module.stride, module.groups) == ((1, 1), (1, 1), 1):
            # Restores the strides that its gradient will have. DistributedDataParallel warns if they differ.
            module.weight.data = module.weight.data.clone(memory_format=torch.contiguous_format)
            module.forward = partial(_compute_pointwise_convolution, module)  # type: ignore[method-assign]
        elif module.kernel_size == (5, 5) and module.groups == module.out_channels and module.bias is None:
            module.forward = partial(_compute_depthwise_convolution, module)  # type: ignore[method-assign]


class _DepthwiseConvolution5x5(torch.autograd.Function):
    """A 5x5 depthwise convolution whose weight gradient is computed as two overlapping halves of 3 columns.

    oneDNN's vectorized kernel for that gradient supports at most 3 columns, and its fallback is 3 times as slow.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, stride: tuple[int, int]) -> Tensor:
        context.save_for_backward(features, weight)
        context.stride = stride
        return functional.conv2d(features, weight, None, stride, 2, groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight = context.saved_tensors

        def compute_gradient(inputs: Tensor, kernel: Tensor, padding: tuple[int, int], index: int) -> Tensor:
            """Return the gradient of `inputs` for `index` 0, or of `kernel` for 1."""
            output_mask = [position == index for position in range(3)]
            return torch.ops.aten.convolution_backward(
                gradient, inputs, kernel, None, context.stride, padding, (1, 1), False, (0, 0), len(weight), output_mask
            )[index]

        half = weight[..., :3].contiguous(memory_format=torch.channels_last)
        left, right = (compute_gradient(functional.pad(features, pad), half, (2, 0), 1) for pad in ((2, 0), (0, 2)))
        return compute_gradient(features, weight, (2, 2), 0), torch.cat([left, right[..., 1:]], 3), None


def _compute_depthwise_convolution(conv: nn.Conv2d, features: Tensor) -> Tensor:
    # Autocast does not apply to the backward pass, so both operands need the same type beforehand.
    return _DepthwiseConvolution5x5.apply(features, conv.weight.to(features.dtype), conv.stride)


def _compute_pointwise_convolution(conv: nn.Conv2d, features: Tensor) -> Tensor:
    return functional.linear(features.permute(0, 2, 3, 1), conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)


def _make_input_contiguous(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()
