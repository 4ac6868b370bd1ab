"""The blocks of YOLOX's backbone, neck and head.

They execute their convolutions in the order of the official ONNX files, which export/yolox_recovery.py relies on.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from edgeyolo_core.models.layers.convolutions import Conv, Residual

ACTIVATION = "silu"


def create_spatial_conv(in_channels: int, out_channels: int, is_separable: bool, stride: int = 1) -> nn.Module:
    """Create a 3x3 `Conv` with `stride`, or a depthwise one followed by a pointwise one if `is_separable`."""
    if not is_separable:
        return Conv(in_channels, out_channels, ACTIVATION, 3, stride)
    return nn.Sequential(
        Conv(in_channels, in_channels, ACTIVATION, 3, stride, groups=in_channels),
        Conv(in_channels, out_channels, ACTIVATION),
    )


class BottleneckCsp(nn.Module):
    """A cross-stage partial block with a `chain` of `depth` bottlenecks, which have shortcuts if `is_residual`."""

    def __init__(
        self, in_channels: int, out_channels: int, depth: int, is_separable: bool, is_residual: bool = False
    ) -> None:
        super().__init__()
        channels = out_channels // 2
        bottleneck_class = Residual if is_residual else nn.Sequential
        self.entry = Conv(in_channels, channels, ACTIVATION)
        self.bypass = Conv(in_channels, channels, ACTIVATION)
        self.chain = nn.Sequential()
        for _ in range(depth):
            layers = Conv(channels, channels, ACTIVATION), create_spatial_conv(channels, channels, is_separable)
            self.chain.append(bottleneck_class(*layers))
        self.mix = Conv(2 * channels, out_channels, ACTIVATION)

    def forward(self, x: Tensor) -> Tensor:
        """Concatenate the outputs of the chain and the bypass for `x`, and apply the transition `mix`."""
        entry, bypass = self.entry(x), self.bypass(x)
        return self.mix(torch.cat([self.chain(entry), bypass], 1))
