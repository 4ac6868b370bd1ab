"""The neck of PP-YOLOE."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from torch import nn

from edgeyolo_core.models.layers.convolutions import Conv
from edgeyolo_core.models.layers.stages import CspBlock, Spp, create_rep_res_layers
from edgeyolo_core.models.necks.base import Neck, Pan


@dataclass(frozen=True)
class RepPanSpec:
    """The hyperparameters of `RepPan`."""

    out_channels: tuple[int, ...]
    depth: int
    """The number of RepResBlocks in each CSP block."""
    activation: str = "silu"

    def build(self, in_channels: Sequence[int]) -> Neck:
        """Create the neck with random weights, for feature maps with `in_channels`."""
        return RepPan(in_channels, self)


def _create_csp_block(in_channels: int, out_channels: int, spec: RepPanSpec, has_spp: bool = False) -> CspBlock:
    branch_channels = out_channels // 2
    blocks = [nn.Sequential(*create_rep_res_layers(branch_channels, spec.activation)) for _ in range(spec.depth)]
    if has_spp:
        spp = nn.Sequential(Spp(), Conv(4 * branch_channels, branch_channels, spec.activation))
        blocks.insert((spec.depth + 1) // 2, spp)
    return CspBlock(in_channels, branch_channels, out_channels, blocks, spec.activation)


class RepPan(Pan):
    """A PAN of CSP blocks, with spatial pyramid pooling inside the first."""

    has_skips_after_reducers = False

    def __init__(self, in_channels: Sequence[int], spec: RepPanSpec) -> None:
        super().__init__()
        activation = spec.activation
        adjacent_channels = list(zip(spec.out_channels, spec.out_channels[1:]))
        self.entry = _create_csp_block(in_channels[-1], spec.out_channels[-1], spec, has_spp=True)
        self.reducers = nn.ModuleList(Conv(coarse, coarse // 2, activation) for _, coarse in adjacent_channels[::-1])
        top_down_blocks = [
            _create_csp_block(coarse // 2 + lateral, fine, spec)
            for (fine, coarse), lateral in zip(adjacent_channels, in_channels)
        ]
        self.tops = nn.ModuleList(top_down_blocks[::-1])
        self.downs = nn.ModuleList(Conv(fine, fine, activation, 3, 2) for fine, _ in adjacent_channels)
        self.bottoms = nn.ModuleList(
            _create_csp_block(fine + coarse, coarse, spec) for fine, coarse in adjacent_channels
        )
