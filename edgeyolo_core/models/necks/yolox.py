"""YOLOX's neck: a path aggregation network of cross-stage partial blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from torch import nn

from edgeyolo_core.models.layers.convolutions import Conv
from edgeyolo_core.models.layers.yolox_blocks import ACTIVATION, BottleneckCsp, create_spatial_conv
from edgeyolo_core.models.necks.base import Neck, Pan


@dataclass(frozen=True)
class YoloxNeckSpec:
    """The hyperparameters of `YoloxNeck`."""

    out_channels: tuple[int, ...]
    is_separable: bool
    activation: str = ACTIVATION

    def build(self, in_channels: Sequence[int]) -> Neck:
        """Create the neck with random weights. `in_channels` must equal `out_channels`."""
        assert tuple(in_channels) == self.out_channels
        return YoloxNeck(self)


class YoloxNeck(Pan):
    """A PAN that preserves the channel count of each feature map."""

    has_skips_after_reducers = True

    def __init__(self, spec: YoloxNeckSpec) -> None:
        super().__init__()
        pairs = list(zip(spec.out_channels, spec.out_channels[1:]))
        self.entry = nn.Identity()
        self.reducers = nn.ModuleList(Conv(coarse, fine, spec.activation) for fine, coarse in pairs[::-1])
        self.tops = nn.ModuleList(BottleneckCsp(2 * fine, fine, 1, spec.is_separable) for fine, _ in pairs[::-1])
        self.downs = nn.ModuleList(create_spatial_conv(fine, fine, spec.is_separable, stride=2) for fine, _ in pairs)
        self.bottoms = nn.ModuleList(BottleneckCsp(2 * fine, coarse, 1, spec.is_separable) for fine, coarse in pairs)
