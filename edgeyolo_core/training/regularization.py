"""YOLOv4's training-only regularization: DropBlock, cross mini-batch normalization and self-adversarial training."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyolo_core.models.network import Network

_DROP_BLOCK_SIZE = 7


def apply_drop_block(features: Tensor, drop_fraction: float, generator: torch.Generator) -> Tensor:
    """Zero random squares that cover about `drop_fraction` of each channel, and rescale to preserve the mean.

    This is DropBlock (Ghiasi et al. 2018, arXiv 1810.12890). `features` is NCHW, and `generator` samples the squares.
    """
    batch_size, channel_count, height, width = features.shape
    block_size = min(_DROP_BLOCK_SIZE, height, width)
    row_count = height - block_size + 1
    column_count = width - block_size + 1
    probability = drop_fraction * height * width / (block_size**2 * row_count * column_count)
    noise = torch.rand(batch_size, channel_count, row_count, column_count, generator=generator, device=features.device)
    block_origins = (noise < probability).float()
    keep_mask = 1 - functional.max_pool2d(functional.pad(block_origins, [block_size - 1] * 4), block_size, 1)
    return features * (keep_mask / keep_mask.mean().clamp(min=1e-3)).to(features.dtype)


class CrossMiniBatchNorm2d(nn.BatchNorm2d):
    """CmBN: normalizes each micro-batch with statistics pooled over it and the earlier micro-batches of the step.

    Args:
        norm: The layer to replace. Its parameters and buffers are shared, so the state dict does not change.
        micro_batch_count: The number of forward passes per optimizer step.
    """

    def __init__(self, norm: nn.BatchNorm2d, micro_batch_count: int) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum)
        for name, tensor in (*norm.named_parameters(), *norm.named_buffers()):
            setattr(self, name, tensor)
        self.train(norm.training)
        self._micro_batch_count = micro_batch_count
        self._earlier_statistics: list[tuple[Tensor, Tensor]] = []

    def forward(self, features: Tensor) -> Tensor:
        """Normalize NCHW `features`. The last micro-batch of a step updates the running statistics."""
        if not self.training:
            return super().forward(features)
        current_variance, current_mean = torch.var_mean(features.float(), (0, 2, 3), correction=0)
        statistics = [*self._earlier_statistics, (current_mean, current_variance)]
        means, variances = (torch.stack(column) for column in zip(*statistics))
        mean = means.mean(0)
        variance = variances.mean(0) + means.var(0, correction=0)
        self._earlier_statistics.append((current_mean.detach(), current_variance.detach()))
        if len(self._earlier_statistics) == self._micro_batch_count:
            self._earlier_statistics.clear()
            assert self.momentum is not None
            self.get_buffer("running_mean").lerp_(mean.detach(), self.momentum)
            self.get_buffer("running_var").lerp_(variance.detach(), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return ((features - mean.view(-1, 1, 1)) * scale.view(-1, 1, 1) + self.bias.view(-1, 1, 1)).to(features.dtype)


def convert_to_cmbn(network: nn.Module, micro_batch_count: int) -> None:
    """Replace every `nn.BatchNorm2d` in `network` with a `CrossMiniBatchNorm2d`, preserving the parameter order.

    Each layer pools its statistics over the `micro_batch_count` micro-batches of a step.
    """
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, CrossMiniBatchNorm2d(child, micro_batch_count))


def apply_adversarial_perturbation(images: Tensor, network: Network, magnitude: float) -> Tensor:
    """Return `images` with each value moved by `magnitude` intensity levels, to lower the confidence of `network`."""
    images = images.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(network(images)[0].compute_log_scores().exp().square().sum(), images)
    return (images.detach() - magnitude * gradient.sign()).clamp(0, 255)
