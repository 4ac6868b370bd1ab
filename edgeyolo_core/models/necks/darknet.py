"""The necks of YOLOv4 (SPP and a concatenating PAN) and YOLOv4-tiny (a top-down path only)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyolo_core.models.layers.convolutions import Conv
from edgeyolo_core.models.layers.stages import Spp, UpsampleMerge
from edgeyolo_core.models.necks.base import Neck


@dataclass(frozen=True)
class DarknetNeckSpec:
    """The hyperparameters of `DarknetPan`, or of `TinyNeck` if `tiny` is set."""

    out_channels: tuple[int, ...]
    tiny: bool = False
    activation: str = "leaky_relu"

    def build(self, in_channels: Sequence[int]) -> Neck:
        """Create the neck with random weights, for feature maps with `in_channels`."""
        neck_class = TinyNeck if self.tiny else DarknetPan
        return neck_class(in_channels, self)


def _create_conv_stack(in_channels: int, out_channels: int, layer_count: int, activation: str) -> nn.Sequential:
    """Alternate 1x1 convolutions of `out_channels` with 3x3 convolutions of twice as many. `layer_count` is odd."""
    layers = nn.Sequential(Conv(in_channels, out_channels, activation))
    for _ in range(layer_count // 2):
        layers.append(Conv(out_channels, 2 * out_channels, activation, 3))
        layers.append(Conv(2 * out_channels, out_channels, activation))
    return layers


class DarknetPan(Neck):
    """The neck of YOLOv4.

    `merges` and `tops` are the top-down path, `downs` and `bottoms` the bottom-up path, and `outs` the output
    convolutions. Each list is ordered finest first.
    """

    def __init__(self, in_channels: Sequence[int], spec: DarknetNeckSpec) -> None:
        super().__init__()
        activation = spec.activation
        channels = [count // 2 for count in spec.out_channels]
        adjacent_channels = list(zip(channels, channels[1:]))
        self.pool = nn.Sequential(
            _create_conv_stack(in_channels[-1], channels[-1], 3, activation),
            Spp(),
            _create_conv_stack(4 * channels[-1], channels[-1], 3, activation),
        )
        self.merges = nn.ModuleList(
            UpsampleMerge(coarse, lateral, fine, activation)
            for (fine, coarse), lateral in zip(adjacent_channels, in_channels)
        )
        self.tops = nn.ModuleList(_create_conv_stack(2 * count, count, 5, activation) for count in channels[:-1])
        self.downs = nn.ModuleList(Conv(fine, coarse, activation, 3, 2) for fine, coarse in adjacent_channels)
        self.bottoms = nn.ModuleList(_create_conv_stack(2 * count, count, 5, activation) for count in channels[1:])
        self.outs = nn.ModuleList(Conv(count, 2 * count, activation, 3) for count in channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Pool the coarsest of `features`, then run the top-down path and the bottom-up path."""
        fused = [*features[:-1], self.pool(features[-1])]
        for level in reversed(range(len(self.tops))):
            fused[level] = self.tops[level](self.merges[level](fused[level + 1], features[level]))
        for level, (downsample, block) in enumerate(zip(self.downs, self.bottoms), 1):
            fused[level] = block(torch.cat([downsample(fused[level - 1]), fused[level]], 1))
        return [block(x) for block, x in zip(self.outs, fused)]


class TinyNeck(Neck):
    """The neck of YOLOv4-tiny. `fine` and `coarse` are the output convolutions of its two levels."""

    def __init__(self, in_channels: Sequence[int], spec: DarknetNeckSpec) -> None:
        super().__init__()
        activation = spec.activation
        fine_in_channels, coarse_in_channels = in_channels
        fine_channels, coarse_channels = spec.out_channels
        self.entry = Conv(coarse_in_channels, coarse_channels // 2, activation)
        self.coarse = Conv(coarse_channels // 2, coarse_channels, activation, 3)
        self.reducer = Conv(coarse_channels // 2, fine_channels // 2, activation)
        self.fine = Conv(fine_channels // 2 + fine_in_channels, fine_channels, activation, 3)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Merge the coarser of the two `features` into the finer, and return the outputs of both levels."""
        entry = self.entry(features[1])
        upsampled = functional.interpolate(self.reducer(entry), scale_factor=2.0)
        return [self.fine(torch.cat([upsampled, features[0]], 1)), self.coarse(entry)]
