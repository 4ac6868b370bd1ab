"""PP-YOLOE's efficient task-aligned head: no anchors, no objectness, and a distribution for each side of a box."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor, nn

from edgeyolo_core.models.heads.base import (
    PRIOR_LOGIT,
    Head,
    Prediction,
    Predictor,
    copy_output_channels,
    initialize_bias,
)
from edgeyolo_core.models.layers.attention import EffectiveSqueezeExcite
from edgeyolo_core.models.layers.convolutions import Conv

# Each side of a box is 0 to 16 strides from the center of its cell.
_BIN_COUNT = 17


@dataclass(frozen=True)
class TaskAlignedSpec:
    """The hyperparameters of `TaskAlignedHead`."""

    activation: str = "silu"

    def build(self, in_channels: Sequence[int], strides: Sequence[int], class_count: int) -> Head:
        """Create an untrained head for `class_count` classes, on feature maps with `in_channels` at `strides`."""
        return TaskAlignedHead(in_channels, strides, class_count, self.activation)


def _create_zero_weight_conv(in_channels: int, out_channels: int, bias: float) -> nn.Conv2d:
    conv = initialize_bias(nn.Conv2d(in_channels, out_channels, 3, padding=1), bias)
    nn.init.zeros_(conv.weight)
    return conv


class TaskAlignedPredictor(Predictor):
    """The 3x3 output convolutions of a level. `sides` predicts the distance distribution of each side of a box."""

    def __init__(self, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.sides = _create_zero_weight_conv(in_channels, 4 * _BIN_COUNT, 1.0)
        self.classes = _create_zero_weight_conv(in_channels, class_count, PRIOR_LOGIT)

    def forward(self, box_features: Tensor, class_features: Tensor) -> Tensor:
        """Return the bin logits from `box_features`, then the class logits from `class_features`."""
        return torch.cat([self.sides(box_features), self.classes(class_features)], 1)

    def remap_classes(self, source_indices: Sequence[int | None]) -> None:
        """Rebuild the class convolution for the classes in `source_indices`."""
        new_classes = _create_zero_weight_conv(self.classes.in_channels, len(source_indices), PRIOR_LOGIT)
        copy_output_channels(new_classes, self.classes, source_indices)
        self.classes = new_classes


def _create_attention_branch(channel_count: int, activation: str) -> nn.Sequential:
    attention = EffectiveSqueezeExcite(channel_count, torch.sigmoid)
    return nn.Sequential(attention, Conv(channel_count, channel_count, activation))


class TaskAlignedLevel(nn.Module):
    """One level of the head: a box branch and a class branch, each with channel attention, and the predictor."""

    def __init__(self, channel_count: int, class_count: int, activation: str) -> None:
        super().__init__()
        self.box_branch = _create_attention_branch(channel_count, activation)
        self.class_branch = _create_attention_branch(channel_count, activation)
        self.predictor = TaskAlignedPredictor(channel_count, class_count)

    def forward(self, x: Tensor) -> Tensor:
        """Return the raw outputs for the feature map `x`. Only the class branch has a residual connection."""
        return self.predictor(self.box_branch(x), self.class_branch(x) + x)


class TaskAlignedHead(Head):
    """A head with one `TaskAlignedLevel` per level. The buffer `bins` has the distance of each bin, in strides."""

    has_objectness = False

    def __init__(self, in_channels: Sequence[int], strides: Sequence[int], class_count: int, activation: str) -> None:
        super().__init__(strides)
        self.levels = nn.ModuleList(TaskAlignedLevel(channels, class_count, activation) for channels in in_channels)
        self.bins: Tensor
        self.register_buffer("bins", torch.arange(_BIN_COUNT).float(), persistent=False)

    def decode(self, raw: Tensor, cells: Tensor) -> Prediction:
        """Decode each side in `raw` as its expected distance from the center of its cell in `cells`."""
        bin_logits = raw[:, :, : 4 * _BIN_COUNT]
        # As a convolution, this sum would run in the reduced precision of the convolutional subgraph.
        distances = (bin_logits.reshape(raw.shape[0], -1, 4, _BIN_COUNT).softmax(3) * self.bins).sum(3)
        left_top = distances[:, :, :2]
        right_bottom = distances[:, :, 2:]
        center = cells[:, :2] + 0.5 + (right_bottom - left_top) / 2
        boxes = torch.cat([center, left_top + right_bottom], 2) * cells[:, 2:]
        return Prediction(boxes, None, raw[:, :, 4 * _BIN_COUNT :], bin_logits, cells, self.strides)
