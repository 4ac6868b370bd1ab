"""Statistics for the batch norms of a network that was recovered from a model file, where they are folded."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable

import torch
from torch import Tensor, nn

from edgeyolo_core.models.layers.convolutions import Conv

_MIN_FILTER_NORM = 1e-8


def find_uncalibrated_blocks(network: nn.Module) -> list[Conv]:
    """Return the trainable blocks of `network` whose batch norm is folded into the convolution.

    Such a norm divides by exactly 1. An untrained one has a variance of 1, and must keep its initial weights.
    """
    return [
        block
        for block in network.modules()
        if isinstance(block, Conv)
        and isinstance(block.norm, nn.BatchNorm2d)
        and block.norm.training
        and (block.get_buffer("norm.running_var") == 1 - block.norm.eps).all()
    ]


@torch.no_grad()
def calibrate_batch_norms(network: nn.Module, blocks: list[Conv], batches: Iterable[Tensor]) -> None:
    """Give `blocks` of `network` the statistics of the input `batches`, and preserve its function in eval mode.

    Training mode then computes nearly that function too. Each filter is also scaled to unit norm: folding spreads
    the norms over orders of magnitude, and one learning rate would not suit them all.
    """
    moments: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record_moments(conv: nn.Module, _inputs: object, output: Tensor) -> None:
        mean = output.mean((0, 2, 3), keepdim=True)
        moments[conv].append(torch.stack([(output - mean).square_().mean((0, 2, 3)), mean.flatten()]))

    hooks = [block.conv.register_forward_hook(record_moments) for block in blocks]
    training_modules = [module for module in network.modules() if module.training]
    network.eval()
    for images in batches:
        network(images)
    for module in training_modules:
        module.training = True
    for hook in hooks:
        hook.remove()
    for block in blocks:
        variances, means = torch.stack(moments[block.conv], 1)
        _set_statistics(block, means.mean(0), variances.mean(0) + means.var(0, correction=0))


def _set_statistics(block: Conv, mean: Tensor, variance: Tensor) -> None:
    """Reparameterize `block` for the `mean` and `variance` of its convolution's output."""
    norm = block.norm
    assert isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    filter_norms = block.conv.weight.square().sum((1, 2, 3)).sqrt().clamp(min=_MIN_FILTER_NORM)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    block.conv.weight.div_(filter_norms.view(-1, 1, 1, 1))
    norm.bias.add_(gain * (mean - norm.running_mean))
    norm.running_mean.copy_(mean / filter_norms)
    norm.running_var.copy_(variance / filter_norms.square())
    norm.weight.copy_(gain * filter_norms * (norm.running_var + norm.eps).sqrt())
