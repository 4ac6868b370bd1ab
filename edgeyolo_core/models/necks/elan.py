"""The neck of EdgeYOLO and YOLOv7: spatial pyramid pooling, then a PAN of ELAN blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from edgeyolo_core.models.layers.convolutions import create_conv3x3
from edgeyolo_core.models.layers.stages import (
    Downsample,
    Elan,
    ElanSpec,
    ExtendedElan,
    LightSpp,
    SppCsp,
    UpsampleMerge,
)
from edgeyolo_core.models.necks.base import Neck


@dataclass(frozen=True)
class ElanNeckSpec:
    """The hyperparameters of `ElanNeck`."""

    elans: tuple[ElanSpec, ...]
    """One for each level, from stride 8. The pooling block has the output channels of the last."""
    out_channels: tuple[int, ...]
    is_light: bool = False
    """Use `LightSpp`, and downsample with a single strided block."""
    block_type: str = "R"
    """The type of the downsampling 3x3 blocks; see `create_conv3x3`."""
    activation: str = "silu"
    output_block_type: str = "R"
    is_extended: bool = False
    """Use E-ELANs and wide `Downsample` blocks, and also output feature maps for an auxiliary head."""

    def build(self, in_channels: Sequence[int]) -> Neck:
        """Create the neck with random weights, for feature maps with `in_channels`."""
        return ElanNeck(in_channels, self)


class ElanNeck(Neck):
    """A PAN whose blocks are named by role and stride.

    After `pool`, the top-down path is merge16, top16, merge8, elan8, and the bottom-up path is down16, elan16, down32,
    elan32. A network with stride 64 has one more level. `outs` are the output convolutions.
    """

    def __init__(self, in_channels: Sequence[int], spec: ElanNeckSpec) -> None:
        super().__init__()
        activation = spec.activation
        elan_class = ExtendedElan if spec.is_extended else Elan
        pool_class = LightSpp if spec.is_light else SppCsp
        channels = [elan_spec.out_channels for elan_spec in spec.elans]
        self._coarsest_level = len(channels) - 1
        self.pool = pool_class(in_channels[-1], channels[-1], activation)
        for level in reversed(range(self._coarsest_level)):
            merge = UpsampleMerge(channels[level + 1], in_channels[level], channels[level], activation)
            self._add_block("merge", level, merge)
            elan = elan_class(2 * channels[level], spec.elans[level], activation)
            self._add_block(_get_top_down_role(level), level, elan)
        for level, finer_channels in enumerate(channels[:-1], 1):
            branch_channels = channels[level] // 2 if spec.is_extended else finer_channels
            downsample: nn.Module
            if spec.is_light:
                downsample = create_conv3x3(spec.block_type, finer_channels, 2 * branch_channels, activation, 2)
            else:
                downsample = Downsample(finer_channels, branch_channels, spec.block_type, activation, spec.is_extended)
            self._add_block("down", level, downsample)
            elan = elan_class(2 * branch_channels + channels[level], spec.elans[level], activation)
            self._add_block("elan", level, elan)
        self.outs = nn.ModuleList(
            create_conv3x3(spec.output_block_type, level_channels, out_channels, activation)
            for level_channels, out_channels in zip(channels, spec.out_channels)
        )
        self.auxiliary_channels = tuple(channels) if spec.is_extended else ()

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Fuse the backbone's `features` into the head's feature maps.

        If the neck is extended, those for the auxiliary head follow.
        """
        top_down = [self.pool(features[-1])]
        auxiliary = top_down.copy() if self.auxiliary_channels else []
        for level in reversed(range(self._coarsest_level)):
            merged = self._get_block("merge", level)(top_down[0], features[level])
            elan = self._get_block(_get_top_down_role(level), level)
            if self.auxiliary_channels:
                output, auxiliary_output = elan.forward_with_auxiliary(merged)
                auxiliary.insert(0, auxiliary_output)
            else:
                output = elan(merged)
            top_down.insert(0, output)
        bottom_up = top_down[:1]
        for level, skip in enumerate(top_down[1:], 1):
            downsampled = self._get_block("down", level)(bottom_up[-1])
            bottom_up.append(self._get_block("elan", level)(torch.cat([downsampled, skip], 1)))
        return [*(block(x) for block, x in zip(self.outs, bottom_up)), *auxiliary]

    def _add_block(self, role: str, level: int, block: nn.Module) -> None:
        self.add_module(_format_block_name(role, level), block)

    def _get_block(self, role: str, level: int) -> Any:
        return self.get_submodule(_format_block_name(role, level))


def _get_top_down_role(level: int) -> str:
    """Return the name prefix of the top-down ELAN at `level`. Both paths share the ELAN of the finest level."""
    return "elan" if level == 0 else "top"


def _format_block_name(role: str, level: int) -> str:
    return f"{role}{8 << level}"
