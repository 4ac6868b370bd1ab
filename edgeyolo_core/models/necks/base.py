"""The interface of a neck and of its specification, and a generic path aggregation network (PAN)."""

from __future__ import annotations

from typing import Protocol, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class Neck(nn.Module):
    """Fuses feature maps across strides. Its inputs and outputs are ordered finest first."""

    auxiliary_channels: tuple[int, ...] = ()
    """The channel counts of the feature maps for an auxiliary head, which follow the other outputs."""


class NeckSpec(Protocol):
    """The hyperparameters of a neck."""

    @property
    def out_channels(self) -> tuple[int, ...]:
        """The channel count of each feature map for the head, finest first."""

    @property
    def activation(self) -> str:
        """A key of `ACTIVATIONS`."""

    def build(self, in_channels: Sequence[int]) -> Neck:
        """Create the neck with random weights, for feature maps with `in_channels`."""


class Pan(Neck):
    """A path aggregation network whose subclasses supply the blocks. Each list is in execution order.

    Attributes:
        entry: The block on the coarsest input.
        reducers: The channel reduction before each upsampling.
        tops: The fusion blocks of the top-down path.
        downs: The downsampling blocks of the bottom-up path.
        bottoms: The fusion blocks of the bottom-up path.
        has_skips_after_reducers: Whether the skip connections to the bottom-up path start after the reducers, instead
            of before them.
    """

    entry: nn.Module
    reducers: nn.ModuleList
    tops: nn.ModuleList
    downs: nn.ModuleList
    bottoms: nn.ModuleList
    has_skips_after_reducers: bool

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Run the top-down path and then the bottom-up path on `features`."""
        x = self.entry(features[-1])
        skips = []
        for reducer, block, lateral in zip(self.reducers, self.tops, features[-2::-1]):
            reduced = reducer(x)
            skips.append(reduced if self.has_skips_after_reducers else x)
            x = block(torch.cat([functional.interpolate(reduced, scale_factor=2.0), lateral], 1))
        outputs = [x]
        for downsample, block in zip(self.downs, self.bottoms):
            outputs.append(block(torch.cat([downsample(outputs[-1]), skips.pop()], 1)))
        return outputs
