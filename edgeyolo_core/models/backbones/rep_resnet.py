"""CSPRepResNet, the backbone of PP-YOLOE."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from edgeyolo_core.models.backbones.base import Backbone
from edgeyolo_core.models.layers.attention import EffectiveSqueezeExcite
from edgeyolo_core.models.layers.convolutions import Conv, Residual
from edgeyolo_core.models.layers.stages import CspBlock, create_rep_res_layers


@dataclass(frozen=True)
class RepResNetSpec:
    """The hyperparameters of `RepResNet`."""

    stem_channels: int
    stages: tuple[tuple[int, int], ...]
    """The output channels and the residual block count of each stage."""
    activation: str = "silu"

    def build(self) -> Backbone:
        """Create the backbone with random weights."""
        return RepResNet(self)


class RepResNet(Backbone):
    """A stem, then stages of a strided convolution and a CSP block. All stages after the first produce feature maps."""

    def __init__(self, spec: RepResNetSpec) -> None:
        super().__init__()
        activation = spec.activation
        channels = spec.stem_channels
        self.stem = nn.Sequential(
            Conv(3, channels // 2, activation, 3, 2),
            Conv(channels // 2, channels // 2, activation, 3),
            Conv(channels // 2, channels, activation, 3),
        )
        self.stages = nn.ModuleList()
        for out_channels, depth in spec.stages:
            hidden_channels = (channels + out_channels) // 2
            branch_channels = hidden_channels // 2
            blocks = [Residual(*create_rep_res_layers(branch_channels, activation)) for _ in range(depth)]
            attention = EffectiveSqueezeExcite(hidden_channels)
            csp_block = CspBlock(hidden_channels, branch_channels, out_channels, blocks, activation, attention)
            self.stages.append(nn.Sequential(Conv(channels, hidden_channels, activation, 3, 2), csp_block))
            channels = out_channels
        self.out_channels = tuple(out_channels for out_channels, _ in spec.stages[1:])
