"""The slim-neck (Li et al. 2022, arXiv 2206.02424)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor, nn

from edgeyolo_core.models.layers.convolutions import Conv, Shortcut
from edgeyolo_core.models.layers.stages import CspBlock, Spp
from edgeyolo_core.models.necks.base import Neck, Pan


@dataclass(frozen=True)
class SlimNeckSpec:
    """The hyperparameters of `SlimNeck`."""

    out_channels: tuple[int, ...]
    """Each must be a multiple of 4."""
    activation: str
    shuffle: str = "transpose"
    """The channel shuffle; see `GsConv`."""

    def build(self, in_channels: Sequence[int]) -> Neck:
        """Create the neck with random weights, for feature maps with `in_channels`."""
        return SlimNeck(in_channels, self)


class GsConv(nn.Module):
    """GSConv: a dense convolution to half of `out_channels`, a depthwise convolution of that, and a channel shuffle.

    `shuffle` is "transpose", which interleaves the channels of both halves, or "linear", a 1x1 convolution for hardware
    that does not support that transpose.
    """

    def __init__(
        self, in_channels: int, out_channels: int, activation: str, shuffle: str, kernel_size: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        half_channels = out_channels // 2
        self.dense = Conv(in_channels, half_channels, activation, kernel_size, stride)
        self.depthwise = Conv(half_channels, half_channels, activation, 5, groups=half_channels)
        self.linear = nn.Conv2d(out_channels, out_channels, 1, bias=False) if shuffle == "linear" else None

    def forward(self, x: Tensor) -> Tensor:
        """Return the shuffled concatenation of the dense and depthwise outputs for `x`."""
        dense = self.dense(x)
        halves = [dense, self.depthwise(dense)]
        if self.linear is not None:
            return self.linear(torch.cat(halves, 1)).relu()
        # Indexing the channels would export a Gather, with which OpenVINO computes wrong results for this network.
        return torch.stack(halves, 2).flatten(1, 2)


class GsBottleneck(nn.Module):
    """The GS bottleneck: two GSConvs, with a 1x1 convolution, `bypass`, on the residual connection."""

    def __init__(self, channel_count: int, activation: str, shuffle: str) -> None:
        super().__init__()
        self.main = nn.Sequential(
            GsConv(channel_count, channel_count, activation, shuffle),
            GsConv(channel_count, channel_count, "none", shuffle, 3),
        )
        self.bypass = Conv(channel_count, channel_count, "none")
        self.shortcut = Shortcut()

    def forward(self, x: Tensor) -> Tensor:
        """Return the sum of both branches' outputs for `x`."""
        return self.shortcut(self.bypass(x), self.main(x))


def _create_vov_gscsp(in_channels: int, out_channels: int, spec: SlimNeckSpec) -> CspBlock:
    """Create the paper's first VoV-GSCSP variant, which it recommends."""
    branch_channels = out_channels // 2
    bottleneck = GsBottleneck(branch_channels, spec.activation, spec.shuffle)
    return CspBlock(in_channels, branch_channels, out_channels, [bottleneck], spec.activation)


class SlimNeck(Pan):
    """A PAN of GSConv and VoV-GSCSP blocks, after spatial pyramid pooling."""

    has_skips_after_reducers = True

    def __init__(self, in_channels: Sequence[int], spec: SlimNeckSpec) -> None:
        super().__init__()
        activation = spec.activation
        channels = spec.out_channels
        adjacent_channels = list(zip(channels, channels[1:]))
        pooled_channels = channels[-1] // 2
        self.entry = nn.Sequential(
            Conv(in_channels[-1], pooled_channels, activation),
            Spp(),
            Conv(4 * pooled_channels, channels[-1], activation),
        )
        self.reducers = nn.ModuleList(
            GsConv(coarse, fine, activation, spec.shuffle) for fine, coarse in adjacent_channels[::-1]
        )
        top_down_blocks = [
            _create_vov_gscsp(fine + lateral, fine, spec) for fine, lateral in zip(channels[:-1], in_channels)
        ]
        self.tops = nn.ModuleList(top_down_blocks[::-1])
        self.downs = nn.ModuleList(GsConv(fine, fine, activation, spec.shuffle, 3, 2) for fine, _ in adjacent_channels)
        self.bottoms = nn.ModuleList(_create_vov_gscsp(2 * fine, coarse, spec) for fine, coarse in adjacent_channels)
