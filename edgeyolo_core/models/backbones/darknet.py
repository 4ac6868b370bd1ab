"""The backbones of YOLOv4 (CSPDarknet53) and YOLOv4-tiny."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyolo_core.models.backbones.base import Backbone
from edgeyolo_core.models.layers.convolutions import Conv, Residual


@dataclass(frozen=True)
class CspDarknetSpec:
    """The hyperparameters of `CspDarknet`."""

    stem_channels: int
    stages: tuple[tuple[int, int], ...]
    """The output channels and the residual block count of each stage."""
    activation: str = "mish"

    def build(self) -> Backbone:
        """Create the backbone with random weights."""
        return CspDarknet(self)


class CspStage(nn.Module):
    """A strided convolution, `down`, then two cross-stage branches with `depth` residual blocks on the `main` one."""

    def __init__(self, in_channels: int, out_channels: int, branch_channels: int, depth: int, activation: str) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.down = Conv(in_channels, out_channels, activation, 3, 2)
        self.bypass = Conv(out_channels, branch_channels, activation)
        blocks = [
            Residual(
                Conv(branch_channels, hidden_channels, activation),
                Conv(hidden_channels, branch_channels, activation, 3),
            )
            for _ in range(depth)
        ]
        self.main = nn.Sequential(
            Conv(out_channels, branch_channels, activation), *blocks, Conv(branch_channels, branch_channels, activation)
        )
        self.mix = Conv(2 * branch_channels, out_channels, activation)

    def forward(self, x: Tensor) -> Tensor:
        """Halve the resolution of `x`, concatenate both branches, and apply the 1x1 transition `mix`."""
        x = self.down(x)
        return self.mix(torch.cat([self.main(x), self.bypass(x)], 1))


class CspDarknet(Backbone):
    """CSPDarknet53. Its last three stages produce the feature maps."""

    def __init__(self, spec: CspDarknetSpec) -> None:
        super().__init__()
        self.stem = nn.Sequential(Conv(3, spec.stem_channels, spec.activation, 3))
        self.stages = nn.ModuleList()
        in_channels = spec.stem_channels
        for index, (out_channels, depth) in enumerate(spec.stages):
            branch_channels = out_channels if index == 0 else out_channels // 2
            self.stages.append(CspStage(in_channels, out_channels, branch_channels, depth, spec.activation))
            in_channels = out_channels
        self.out_channels = tuple(channels for channels, _ in spec.stages[-3:])


@dataclass(frozen=True)
class TinyDarknetSpec:
    """The hyperparameters of `TinyDarknet`."""

    block_channels: tuple[int, ...]
    """The input channels of each block. Each must be twice the previous one."""
    activation: str = "leaky_relu"

    def build(self) -> Backbone:
        """Create the backbone with random weights."""
        return TinyDarknet(self)


class TinyBlock(nn.Module):
    """YOLOv4-tiny's CSP block, whose two inner 3x3 convolutions process the second half of the channels."""

    def __init__(self, channel_count: int, activation: str) -> None:
        super().__init__()
        self._split_index = half_channels = channel_count // 2
        self.entry = Conv(channel_count, channel_count, activation, 3)
        self.first = Conv(half_channels, half_channels, activation, 3)
        self.second = Conv(half_channels, half_channels, activation, 3)
        self.mix = Conv(channel_count, channel_count, activation)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output for `x`, at half its resolution and twice its channels, and the lateral feature map."""
        entry = self.entry(x)
        first = self.first(entry[:, self._split_index :])
        lateral = self.mix(torch.cat([self.second(first), first], 1))
        return functional.max_pool2d(torch.cat([entry, lateral], 1), 2), lateral


class TinyDarknet(Backbone):
    """The backbone of YOLOv4-tiny."""

    def __init__(self, spec: TinyDarknetSpec) -> None:
        super().__init__()
        activation = spec.activation
        first_channels = spec.block_channels[0]
        last_channels = spec.block_channels[-1]
        self.stem = nn.Sequential(
            Conv(3, first_channels // 2, activation, 3, 2), Conv(first_channels // 2, first_channels, activation, 3, 2)
        )
        self.stages = nn.ModuleList(TinyBlock(channels, activation) for channels in spec.block_channels)
        self.last = Conv(2 * last_channels, 2 * last_channels, activation, 3)
        self.out_channels = (last_channels, 2 * last_channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps of NCHW `images` at strides 16 and 32."""
        x = self.stem(images)
        for block in self.stages:
            x, lateral = block(x)
        return [lateral, self.last(x)]
