"""EdgeYOLO's lite decoupled head: anchor-free, with one 3x3 block in each branch and implicit layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor, nn

from edgeyolo_core.models.heads.base import (
    MAX_LOG_SIZE,
    PRIOR_LOGIT,
    Head,
    Prediction,
    Predictor,
    copy_output_channels,
    create_implicit_parameter,
    fold_implicit_parameters,
    initialize_bias,
)
from edgeyolo_core.models.layers.convolutions import Conv, create_conv3x3, create_fused_conv


@dataclass(frozen=True)
class DecoupledSpec:
    """The hyperparameters of EdgeYOLO's head. `create_conv3x3` lists the values of `block_type`."""

    block_type: str = "R"
    activation: str = "silu"

    def build(self, in_channels: Sequence[int], strides: Sequence[int], class_count: int) -> Head:
        """Create an untrained head for `class_count` classes, on feature maps with `in_channels` at `strides`."""
        levels = [DecoupledLevel(channels, in_channels[0], class_count, self) for channels in in_channels]
        return DecoupledHead(levels, strides)


class DecoupledPredictor(Predictor):
    """The 1x1 output convolutions of a level, between an implicit `shift` of the input and `scale` of the output."""

    def __init__(self, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.box = nn.Conv2d(in_channels, 4, 1)
        self.objectness = initialize_bias(nn.Conv2d(in_channels, 1, 1), PRIOR_LOGIT)
        self.classes = initialize_bias(nn.Conv2d(in_channels, class_count, 1), PRIOR_LOGIT)
        self.shift = create_implicit_parameter(in_channels, 0)
        self.scale = create_implicit_parameter(5 + class_count, 1)
        self.is_fused = False

    def forward(self, box_features: Tensor, class_features: Tensor) -> Tensor:
        """Return 4 box channels and objectness from `box_features`, then the class logits from `class_features`."""
        if self.is_fused:
            return torch.cat([self.box(box_features), self.classes(class_features)], 1)
        shifted = box_features + self.shift
        outputs = [self.box(shifted), self.objectness(shifted), self.classes(class_features + self.shift)]
        return torch.cat(outputs, 1) * self.scale

    @torch.no_grad()
    def remap_classes(self, source_indices: Sequence[int | None]) -> None:
        """Rebuild the class convolution and the class channels of `scale` for the classes in `source_indices`."""
        new = DecoupledPredictor(self.box.in_channels, len(source_indices))
        new.scale[:, :5] = self.scale[:, :5]
        copy_output_channels(new.classes, self.classes, source_indices, (new.scale[0, 5:], self.scale[0, 5:]))
        self.classes = new.classes
        self.scale = new.scale

    @torch.no_grad()
    def fuse(self) -> None:
        """Fold `shift` and `scale` into the convolutions, and make objectness the fifth channel of `box`."""
        if self.is_fused:
            return
        weight, bias = fold_implicit_parameters((self.box, self.objectness, self.classes), self.shift, self.scale)
        self.box = create_fused_conv(weight[:5], bias[:5])
        self.classes = create_fused_conv(weight[5:], bias[5:])
        del self.objectness, self.shift, self.scale
        self.is_fused = True


class DecoupledLevel(nn.Module):
    """One level of the head: a 1x1 stem, a box branch and a class branch of `hidden_channels`, and the predictor."""

    def __init__(self, in_channels: int, hidden_channels: int, class_count: int, spec: DecoupledSpec) -> None:
        super().__init__()
        self.stem = Conv(in_channels, hidden_channels, spec.activation)
        self.box_branch = create_conv3x3(spec.block_type, hidden_channels, hidden_channels, spec.activation)
        self.class_branch = create_conv3x3(spec.block_type, hidden_channels, hidden_channels, spec.activation)
        self.predictor = DecoupledPredictor(hidden_channels, class_count)

    def forward(self, x: Tensor) -> Tensor:
        """Return the raw outputs for the feature map `x`, with `5 + class_count` channels."""
        x = self.stem(x)
        return self.predictor(self.box_branch(x), self.class_branch(x))


class DecoupledHead(Head):
    """An anchor-free head whose `levels` each output 4 box channels, objectness and the class logits."""

    def __init__(self, levels: Sequence[nn.Module], strides: Sequence[int]) -> None:
        super().__init__(strides)
        self.levels = nn.ModuleList(levels)

    def decode(self, raw: Tensor, cells: Tensor) -> Prediction:
        """Decode `raw` as a center offset from its cell in `cells` and a log size, both in strides."""
        boxes = torch.cat([raw[:, :, :2] + cells[:, :2], raw[:, :, 2:4].clamp(max=MAX_LOG_SIZE).exp()], 2)
        return Prediction(boxes * cells[:, 2:], raw[:, :, 4:5], raw[:, :, 5:], raw[:, :, :4], cells, self.strides)
