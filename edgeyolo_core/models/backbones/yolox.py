"""YOLOX's backbone: a CSPDarknet that ends with spatial pyramid pooling."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from edgeyolo_core.models.backbones.base import Backbone
from edgeyolo_core.models.layers.convolutions import Conv
from edgeyolo_core.models.layers.stages import Spp
from edgeyolo_core.models.layers.yolox_blocks import ACTIVATION, BottleneckCsp, create_spatial_conv

_STAGE_DEPTHS = (1, 3, 3, 1)


@dataclass(frozen=True)
class YoloxBackboneSpec:
    """The hyperparameters of `YoloxBackbone`. Each stage doubles the channel count."""

    stem_channels: int
    is_separable: bool

    def build(self) -> Backbone:
        """Create the backbone with random weights."""
        return YoloxBackbone(self)


class YoloxBackbone(Backbone):
    """The backbone of YOLOX.

    Its stem is one 6x6 convolution with stride 2. That equals the official Focus layer, a space-to-depth transform
    followed by a 3x3 convolution, and needs no strided slices.
    """

    stem_stage_count = 1

    def __init__(self, spec: YoloxBackboneSpec) -> None:
        super().__init__()
        channels = spec.stem_channels
        self.stem = nn.Sequential(Conv(3, channels, ACTIVATION, 6, 2))
        self.stages = nn.ModuleList()
        for index, depth in enumerate(_STAGE_DEPTHS):
            is_last = index == len(_STAGE_DEPTHS) - 1
            stage = nn.Sequential(create_spatial_conv(channels, 2 * channels, spec.is_separable, stride=2))
            channels *= 2
            if is_last:
                reducer = Conv(channels, channels // 2, ACTIVATION)
                stage.append(nn.Sequential(reducer, Spp(), Conv(2 * channels, channels, ACTIVATION)))
            stage.append(BottleneckCsp(channels, channels, depth, spec.is_separable, is_residual=not is_last))
            self.stages.append(stage)
        self.out_channels = (channels // 4, channels // 2, channels)
