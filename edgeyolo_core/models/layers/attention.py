"""Attention modules. Each multiplies a feature map by weights that it computes from that feature map."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyolo_core.models.layers.convolutions import Conv

_MIN_HIDDEN_CHANNELS = 8


def _compute_channel_means(x: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(x, 1)


def _create_bottleneck(channel_count: int) -> nn.Sequential:
    hidden_channels = max(_MIN_HIDDEN_CHANNELS, channel_count // 16)
    return nn.Sequential(
        nn.Conv2d(channel_count, hidden_channels, 1), nn.ReLU(), nn.Conv2d(hidden_channels, channel_count, 1)
    )


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation (Hu et al. 2017, arXiv 1709.01507). `channels` computes the channel attention logits."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.channels = _create_bottleneck(channel_count)

    def forward(self, x: Tensor) -> Tensor:
        """Scale each channel of `x` by a weight computed from the channel means."""
        return x * self.channels(_compute_channel_means(x)).sigmoid()


class EffectiveSqueezeExcite(nn.Module):
    """Effective squeeze-and-excitation (ESE): one 1x1 convolution, `channels`, replaces the bottleneck.

    `gate_function` maps the attention logits to weights.
    """

    def __init__(self, channel_count: int, gate_function: Callable[[Tensor], Tensor] = functional.hardsigmoid) -> None:
        super().__init__()
        self.channels = nn.Conv2d(channel_count, channel_count, 1)
        self._gate_function = gate_function

    def forward(self, x: Tensor) -> Tensor:
        """Scale each channel of `x` by a weight computed from the channel means."""
        return x * self._gate_function(self.channels(_compute_channel_means(x)))


class Cbam(nn.Module):
    """Convolutional block attention module (Woo et al. 2018, arXiv 1807.06521).

    `channels` computes the channel attention logits, and `places` the spatial attention logits.
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.channels = _create_bottleneck(channel_count)
        self.places = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        """Apply channel attention to `x`, then spatial attention."""
        x = x * (self.channels(_compute_channel_means(x)) + self.channels(x.amax((2, 3), keepdim=True))).sigmoid()
        return x * self.places(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()


class CoordinateAttention(nn.Module):
    """Coordinate attention (Hou et al. 2021, arXiv 2103.02907)."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        hidden_channels = max(_MIN_HIDDEN_CHANNELS, channel_count // 32)
        self.shared = Conv(channel_count, hidden_channels, "hard_swish")
        self.rows = nn.Conv2d(hidden_channels, channel_count, 1)
        self.columns = nn.Conv2d(hidden_channels, channel_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Scale each channel of `x` by one weight per row and one weight per column."""
        height = x.shape[2]
        encoded = self.shared(torch.cat([x.mean(3, keepdim=True), x.mean(2, keepdim=True).transpose(2, 3)], 2))
        x = x * self.rows(encoded[:, :, :height]).sigmoid()
        return x * self.columns(encoded[:, :, height:]).sigmoid().transpose(2, 3)


class PointAttention(nn.Module):
    """YOLOv4's point-wise spatial attention module (SAM), which has no pooling."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.gate = Conv(channel_count, channel_count, "none")

    def forward(self, x: Tensor) -> Tensor:
        """Scale each element of `x` by its own weight."""
        return x * self.gate(x).sigmoid()


# The keys are the values of `Variant.attention`. Each constructor takes the channel count.
ATTENTION_MODULES: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "se": SqueezeExcite,
    "cbam": Cbam,
    "coordinate": CoordinateAttention,
}
