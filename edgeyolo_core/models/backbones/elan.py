"""The backbone of EdgeYOLO and YOLOv7."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edgeyolo_core.models.backbones.base import Backbone
from edgeyolo_core.models.layers.convolutions import create_conv3x3
from edgeyolo_core.models.layers.stages import Downsample, Elan, ElanSpec, ExtendedElan


@dataclass(frozen=True)
class ElanBackboneSpec:
    """The hyperparameters of `ElanBackbone`."""

    stem: tuple[tuple[int, int], ...]
    """The output channels and the stride of each 3x3 block of the stem."""
    elans: tuple[ElanSpec, ...]
    downsample_channels: tuple[int, ...] | None
    """The branch channels of the `Downsample` before each ELAN except the first. None selects plain max pooling."""
    block_type: str = "R"
    """The type of the 3x3 blocks outside the ELANs; see `create_conv3x3`."""
    activation: str = "silu"
    is_extended: bool = False
    """Start with `SpaceToDepth`, and use E-ELANs, each of which (the first too) follows a wide `Downsample`."""

    def build(self) -> Backbone:
        """Create the backbone with random weights."""
        return ElanBackbone(self)


class SpaceToDepth(nn.Module):
    """Halves the resolution without loss, by moving each 2x2 block of pixels into channels."""

    def forward(self, x: Tensor) -> Tensor:
        """Concatenate the four subsampled copies of `x`, in column-major order of their offsets."""
        return torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


class ElanBackbone(Backbone):
    """A stem, then one ELAN at each stride from 4. All ELANs except the first produce feature maps."""

    def __init__(self, spec: ElanBackboneSpec) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        channels = 3
        if spec.is_extended:
            self.stem.append(SpaceToDepth())
            channels *= 4
        for out_channels, stride in spec.stem:
            self.stem.append(create_conv3x3(spec.block_type, channels, out_channels, spec.activation, stride))
            channels = out_channels

        self.stages = nn.ModuleList()
        elan_specs = list(spec.elans)
        elan_class = ExtendedElan if spec.is_extended else Elan
        if not spec.is_extended:
            first_spec = elan_specs.pop(0)
            self.stages.append(Elan(channels, first_spec, spec.activation))
            channels = first_spec.out_channels
        for index, elan_spec in enumerate(elan_specs):
            downsample: nn.Module = nn.MaxPool2d(2)
            if spec.downsample_channels:
                branch_channels = spec.downsample_channels[index]
                downsample = Downsample(channels, branch_channels, spec.block_type, spec.activation, spec.is_extended)
                channels = 2 * branch_channels
            self.stages.append(nn.Sequential(downsample, elan_class(channels, elan_spec, spec.activation)))
            channels = elan_spec.out_channels
        self.out_channels = tuple(elan_spec.out_channels for elan_spec in spec.elans[1:])
