"""The multi-branch blocks that backbones and necks are built from.

Each registers its submodules in the layer order of the official checkpoints, which checkpoints/official_keys.py relies
on. In all of them, `bypass` is the cross-stage 1x1 branch and `mix` is the 1x1 transition after the concatenation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyolo_core.models.layers.convolutions import Conv, create_conv3x3


@dataclass(frozen=True)
class ElanSpec:
    """The channel counts and layout of an `Elan`."""

    entry_channels: int
    """The output channels of each of the two 1x1 branches."""
    hidden_channels: int
    """The output channels of each 3x3 block."""
    out_channels: int
    block_types: str
    """One letter for each 3x3 block; see `create_conv3x3`."""
    aggregation: str = "all"
    """Which outputs of the 3x3 blocks are concatenated: "all", every "second" one, or the "sums" of pairs."""


class Elan(nn.Module):
    """Efficient layer aggregation: two 1x1 branches, a `chain` of 3x3 blocks after `entry`, and a transition."""

    def __init__(self, in_channels: int, spec: ElanSpec, activation: str) -> None:
        super().__init__()
        self.aggregation = spec.aggregation
        self.bypass = Conv(in_channels, spec.entry_channels, activation)
        self.entry = Conv(in_channels, spec.entry_channels, activation)
        self.chain = nn.ModuleList()
        channels = spec.entry_channels
        for block_type in spec.block_types:
            self.chain.append(create_conv3x3(block_type, channels, spec.hidden_channels, activation))
            channels = spec.hidden_channels
        output_count = len(self.chain) if spec.aggregation == "all" else len(self.chain) // 2
        self.mix = Conv(2 * spec.entry_channels + output_count * spec.hidden_channels, spec.out_channels, activation)

    def forward(self, x: Tensor) -> Tensor:
        """Concatenate the selected outputs of the chain with both 1x1 branches of `x`, and apply the transition."""
        entry = self.entry(x)
        output = entry
        chain_outputs: list[Tensor] = []
        for block in self.chain:
            output = block(output)
            chain_outputs.insert(0, output)
        if self.aggregation == "second":
            chain_outputs = chain_outputs[::2]
        elif self.aggregation == "sums":
            chain_outputs = [later + earlier for later, earlier in zip(chain_outputs[::2], chain_outputs[1::2])][::-1]
        return self.mix(torch.cat([*chain_outputs, entry, self.bypass(x)], 1))


class ExtendedElan(nn.Module):
    """E-ELAN, in the form that YOLOv7 was released with: two parallel ELANs on the same input."""

    def __init__(self, in_channels: int, spec: ElanSpec, activation: str) -> None:
        super().__init__()
        self.first = Elan(in_channels, spec, activation)
        self.second = Elan(in_channels, spec, activation)

    def forward(self, x: Tensor) -> Tensor:
        """Return the sum of both ELANs' outputs for `x`."""
        return self.forward_with_auxiliary(x)[0]

    def forward_with_auxiliary(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of both ELANs' outputs for `x`, and the second ELAN's output for the auxiliary head."""
        second = self.second(x)
        return self.first(x) + second, second


class CspBlock(nn.Module):
    """A cross-stage partial (CSP) block: two 1x1 branches of `branch_channels`, with `blocks` on the `main` one.

    The optional `attention` module, stored as `gate`, is applied between the concatenation and the transition.
    """

    def __init__(
        self,
        in_channels: int,
        branch_channels: int,
        out_channels: int,
        blocks: Sequence[nn.Module],
        activation: str,
        attention: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.bypass = Conv(in_channels, branch_channels, activation)
        self.main = nn.Sequential(Conv(in_channels, branch_channels, activation), *blocks)
        self.gate = attention or nn.Identity()
        self.mix = Conv(2 * branch_channels, out_channels, activation)

    def forward(self, x: Tensor) -> Tensor:
        """Concatenate both branches' outputs for `x`, and apply the attention module and the transition."""
        return self.mix(self.gate(torch.cat([self.bypass(x), self.main(x)], 1)))


def create_rep_res_layers(channel_count: int, activation: str) -> tuple[nn.Module, nn.Module]:
    """Create the layers of PP-YOLOE's RepResBlock: a 3x3 `Conv`, then a `RepConv` with no identity branch.

    Both have `channel_count` channels and use `activation`.
    """
    return (
        create_conv3x3("C", channel_count, channel_count, activation),
        create_conv3x3("N", channel_count, channel_count, activation),
    )


class Downsample(nn.Module):
    """Halves the resolution with a max pooling branch and a strided convolution branch, each of `branch_channels`.

    If `is_wide` is set, the strided convolution has `in_channels` inputs instead of `branch_channels`.
    """

    def __init__(
        self, in_channels: int, branch_channels: int, block_type: str, activation: str, is_wide: bool = False
    ) -> None:
        super().__init__()
        hidden_channels = in_channels if is_wide else branch_channels
        self.after_pool = Conv(in_channels, branch_channels, activation)
        self.strided = nn.Sequential(
            Conv(in_channels, hidden_channels, activation),
            create_conv3x3(block_type, hidden_channels, branch_channels, activation, stride=2),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the concatenation of both branches' outputs for `x`, with `2 * branch_channels` channels."""
        return torch.cat([self.strided(x), self.after_pool(functional.max_pool2d(x, 2))], 1)


class UpsampleMerge(nn.Module):
    """The top-down merge of a feature pyramid. A 1x1 convolution reduces each input to `branch_channels`."""

    def __init__(self, coarse_channels: int, fine_channels: int, branch_channels: int, activation: str) -> None:
        super().__init__()
        self.coarse = Conv(coarse_channels, branch_channels, activation)
        self.fine = Conv(fine_channels, branch_channels, activation)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        """Concatenate the reduced `fine` feature map with the reduced `coarse` one, upsampled by 2."""
        return torch.cat([self.fine(fine), functional.interpolate(self.coarse(coarse), scale_factor=2.0)], 1)


def _compute_pooling_pyramid(x: Tensor) -> list[Tensor]:
    """Return `x` and its 5x5, 9x9 and 13x13 max pools.

    Chained 5x5 pools give the same result with fewer operations, and are within the kernel limit of a Jetson's DLA.
    """
    levels = [x]
    for _ in range(3):
        levels.append(functional.max_pool2d(levels[-1], 5, 1, 2))
    return levels


class Spp(nn.Module):
    """Spatial pyramid pooling (SPP)."""

    def forward(self, x: Tensor) -> Tensor:
        """Concatenate `x` with its three max pools, which multiplies the channel count by 4."""
        return torch.cat(_compute_pooling_pyramid(x), 1)


class SppCsp(nn.Module):
    """Spatial pyramid pooling on one of two cross-stage branches, between the convolutions `before` and `after`."""

    def __init__(self, in_channels: int, out_channels: int, activation: str) -> None:
        super().__init__()
        self.entry = Conv(in_channels, out_channels, activation)
        self.bypass = Conv(in_channels, out_channels, activation)
        self.before = nn.Sequential(
            Conv(out_channels, out_channels, activation, 3), Conv(out_channels, out_channels, activation)
        )
        self.after = nn.Sequential(
            Conv(4 * out_channels, out_channels, activation), Conv(out_channels, out_channels, activation, 3)
        )
        self.mix = Conv(2 * out_channels, out_channels, activation)

    def forward(self, x: Tensor) -> Tensor:
        """Concatenate the outputs of the pooling branch and the bypass for `x`, and apply the transition."""
        pooled = torch.cat(_compute_pooling_pyramid(self.before(self.entry(x))), 1)
        return self.mix(torch.cat([self.after(pooled), self.bypass(x)], 1))


class LightSpp(nn.Module):
    """A variant of `SppCsp` with only 1x1 convolutions, for the tiny networks."""

    def __init__(self, in_channels: int, out_channels: int, activation: str) -> None:
        super().__init__()
        self.bypass = Conv(in_channels, out_channels, activation)
        self.entry = Conv(in_channels, out_channels, activation)
        self.after = Conv(4 * out_channels, out_channels, activation)
        self.mix = Conv(2 * out_channels, out_channels, activation)

    def forward(self, x: Tensor) -> Tensor:
        """Concatenate the outputs of the pooling branch and the bypass for `x`, and apply the transition."""
        pooled = torch.cat(_compute_pooling_pyramid(self.entry(x))[::-1], 1)
        return self.mix(torch.cat([self.after(pooled), self.bypass(x)], 1))
