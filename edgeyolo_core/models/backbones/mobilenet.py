"""MobileNetV4-Conv-Small (Qin et al. 2024, arXiv 2404.10518), without its classifier.

It has only convolutions, ReLUs and additions, which are efficient on a CPU, in INT8 and on a Jetson's DLA.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from edgeyolo_core.models.backbones.base import Backbone
from edgeyolo_core.models.layers.convolutions import Conv, Shortcut

# The ImageNet weights were trained with this value.
_BATCH_NORM_EPS = 1e-5


@dataclass(frozen=True)
class BottleneckSpec:
    """The hyperparameters of an `InvertedBottleneck`. A kernel size of 0 omits that depthwise convolution."""

    start_kernel_size: int
    """The size of the depthwise kernel before the expansion."""
    middle_kernel_size: int
    """The size of the depthwise kernel after the expansion."""
    expansion_ratio: int


@dataclass(frozen=True)
class MobileNetSpec:
    """The hyperparameters of `MobileNet`."""

    stem: tuple[tuple[int, int, int], ...]
    """The output channels, kernel size and stride of each plain convolution. Together they have stride 8."""
    stages: tuple[tuple[int, tuple[BottleneckSpec, ...]], ...]
    """The output channels and the blocks of the stages at strides 16 and 32."""
    imagenet_weights: str
    """The Hugging Face repository of the pretrained weights, in timm's format."""

    def build(self) -> Backbone:
        """Create the backbone with random weights."""
        return MobileNet(self)


CONV_SMALL = MobileNetSpec(
    stem=((32, 3, 2), (32, 3, 2), (32, 1, 1), (96, 3, 2), (64, 1, 1)),
    stages=(
        (96, (BottleneckSpec(5, 5, 3), *[BottleneckSpec(0, 3, 2)] * 4, BottleneckSpec(3, 0, 4))),
        (
            128,
            (
                BottleneckSpec(3, 3, 6),
                BottleneckSpec(5, 5, 4),
                BottleneckSpec(0, 5, 4),
                BottleneckSpec(0, 5, 3),
                BottleneckSpec(0, 3, 4),
                BottleneckSpec(0, 3, 4),
            ),
        ),
    ),
    imagenet_weights="timm/mobilenetv4_conv_small.e2400_r224_in1k",
)


class InvertedBottleneck(nn.Module):
    """MobileNetV4's universal inverted bottleneck."""

    def __init__(self, in_channels: int, out_channels: int, spec: BottleneckSpec, stride: int) -> None:
        super().__init__()
        hidden_channels = in_channels * spec.expansion_ratio
        self.convs = nn.Sequential()
        if spec.start_kernel_size:
            self.convs.append(Conv(in_channels, in_channels, "none", spec.start_kernel_size, groups=in_channels))
        self.convs.append(Conv(in_channels, hidden_channels, "relu"))
        if spec.middle_kernel_size:
            self.convs.append(
                Conv(hidden_channels, hidden_channels, "relu", spec.middle_kernel_size, stride, groups=hidden_channels)
            )
        self.convs.append(Conv(hidden_channels, out_channels, "none"))
        self.shortcut = Shortcut() if stride == 1 else None

    def forward(self, x: Tensor) -> Tensor:
        """Apply the convolutions to `x`, with a residual connection if the stride is 1."""
        return self.shortcut(x, self.convs(x)) if self.shortcut else self.convs(x)


class MobileNet(Backbone):
    """The MobileNetV4 backbone. Its stem and its two stages each produce a feature map."""

    def __init__(self, spec: MobileNetSpec) -> None:
        super().__init__()
        self.imagenet_weights = spec.imagenet_weights
        self.stem = nn.Sequential()
        channels = 3
        for out_channels, kernel_size, stride in spec.stem:
            self.stem.append(Conv(channels, out_channels, "relu", kernel_size, stride))
            channels = out_channels
        self.out_channels = (channels, *(out_channels for out_channels, _ in spec.stages))
        self.stages = nn.ModuleList()
        for out_channels, (first_spec, *other_specs) in spec.stages:
            blocks = [InvertedBottleneck(out_channels, out_channels, block_spec, 1) for block_spec in other_specs]
            self.stages.append(nn.Sequential(InvertedBottleneck(channels, out_channels, first_spec, 2), *blocks))
            channels = out_channels
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = _BATCH_NORM_EPS
