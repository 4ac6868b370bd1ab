"""YOLOX's decoupled head: anchor-free, with two 3x3 blocks in each branch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor, nn

from edgeyolo_core.models.heads.base import PRIOR_LOGIT, Head, Predictor, copy_output_channels, initialize_bias
from edgeyolo_core.models.heads.decoupled import DecoupledHead
from edgeyolo_core.models.layers.convolutions import Conv
from edgeyolo_core.models.layers.yolox_blocks import ACTIVATION, create_spatial_conv


@dataclass(frozen=True)
class YoloxHeadSpec:
    """The hyperparameters of YOLOX's head."""

    is_separable: bool

    def build(self, in_channels: Sequence[int], strides: Sequence[int], class_count: int) -> Head:
        """Create an untrained head for `class_count` classes, on feature maps with `in_channels` at `strides`."""
        levels = [YoloxLevel(channels, in_channels[0], class_count, self.is_separable) for channels in in_channels]
        return DecoupledHead(levels, strides)


class YoloxPredictor(Predictor):
    """The 1x1 output convolutions of a level."""

    def __init__(self, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.classes = initialize_bias(nn.Conv2d(in_channels, class_count, 1), PRIOR_LOGIT)
        self.box = nn.Conv2d(in_channels, 4, 1)
        self.objectness = initialize_bias(nn.Conv2d(in_channels, 1, 1), PRIOR_LOGIT)

    def forward(self, box_features: Tensor, class_features: Tensor) -> Tensor:
        """Return 4 box channels and objectness from `box_features`, then the class logits from `class_features`."""
        class_logits = self.classes(class_features)
        return torch.cat([self.box(box_features), self.objectness(box_features), class_logits], 1)

    def remap_classes(self, source_indices: Sequence[int | None]) -> None:
        """Rebuild the class convolution for the classes in `source_indices`."""
        classes = YoloxPredictor(self.box.in_channels, len(source_indices)).classes
        copy_output_channels(classes, self.classes, source_indices)
        self.classes = classes


class YoloxLevel(nn.Module):
    """One level of the head: a 1x1 stem, a class branch and a box branch of `hidden_channels`, and the predictor."""

    def __init__(self, in_channels: int, hidden_channels: int, class_count: int, is_separable: bool) -> None:
        super().__init__()
        self.stem = Conv(in_channels, hidden_channels, ACTIVATION)
        self.class_branch, self.box_branch = (
            nn.Sequential(*(create_spatial_conv(hidden_channels, hidden_channels, is_separable) for _ in range(2)))
            for _ in range(2)
        )
        self.predictor = YoloxPredictor(hidden_channels, class_count)

    def forward(self, x: Tensor) -> Tensor:
        """Return the raw outputs for the feature map `x`, with `5 + class_count` channels."""
        x = self.stem(x)
        class_features = self.class_branch(x)
        return self.predictor(self.box_branch(x), class_features)
