"""The interface of a backbone and of its specification."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor, nn


class Backbone(nn.Module):
    """A stem followed by stages, the last of which produce the feature maps for the neck."""

    stem: nn.Sequential
    stages: nn.ModuleList
    out_channels: tuple[int, ...]
    """The channel count of each output feature map, finest first."""
    stem_stage_count = 0
    """The number of leading stages that are frozen with the stem."""

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps of NCHW `images` at each of the network's strides, finest first."""
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[-len(self.out_channels) :]


class BackboneSpec(Protocol):
    """The hyperparameters of a backbone."""

    def build(self) -> Backbone:
        """Create the backbone with random weights."""
