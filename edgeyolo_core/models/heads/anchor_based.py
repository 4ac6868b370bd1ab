"""The anchor-based head of YOLOv4 and YOLOv7."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterator, Sequence, cast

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
)
from edgeyolo_core.models.layers.convolutions import create_fused_conv


@dataclass(frozen=True)
class AnchorBasedSpec:
    """The hyperparameters of `AnchorBasedHead`."""

    anchors: tuple[tuple[tuple[int, int], ...], ...]
    """The anchor widths and heights of each level, in input pixels."""
    xy_scales: tuple[float, ...]
    """The range of a box center per level, in cells (Darknet's scale_x_y). At 1, an edge needs an infinite logit."""
    has_bounded_size: bool = False
    """Decode a size as (2 * sigmoid) ** 2, at most 4 times the anchor, instead of as an exponential."""
    has_implicit: bool = False
    """Add YOLOR's implicit shift and scale around each convolution."""

    def build(self, in_channels: Sequence[int], strides: Sequence[int], class_count: int) -> Head:
        """Create an untrained head for `class_count` classes, on feature maps with `in_channels` at `strides`."""
        return AnchorBasedHead(in_channels, strides, class_count, self)


class AnchorBasedPredictor(Predictor):
    """A 1x1 convolution that predicts 4 box values, objectness and the class logits for each anchor."""

    def __init__(self, in_channels: int, anchor_count: int, class_count: int, has_implicit: bool) -> None:
        super().__init__()
        self.anchor_count = anchor_count
        self.values_per_anchor = 5 + class_count
        self.has_implicit = has_implicit
        self.conv = nn.Conv2d(in_channels, anchor_count * self.values_per_anchor, 1)
        assert self.conv.bias is not None
        anchor_biases = self.conv.bias.data.view(anchor_count, -1)
        anchor_biases[:, 4] = PRIOR_LOGIT
        # The class loss applies only to positive cells, where the prior over the classes is uniform.
        anchor_biases[:, 5:] = -math.log(class_count)
        if has_implicit:
            self.shift = create_implicit_parameter(in_channels, 0)
            self.scale = create_implicit_parameter(self.conv.out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the raw outputs for `x`, with `values_per_anchor` consecutive channels for each anchor."""
        return self.conv(x + self.shift) * self.scale if self.has_implicit else self.conv(x)

    @torch.no_grad()
    def remap_classes(self, source_indices: Sequence[int | None]) -> None:
        """Rebuild the convolution for the classes in `source_indices`, keeping its box and objectness channels."""
        new = AnchorBasedPredictor(self.conv.in_channels, self.anchor_count, len(source_indices), self.has_implicit)
        offsets = [*range(5), *(None if index is None else 5 + index for index in source_indices)]
        anchor_starts = range(0, self.conv.out_channels, self.values_per_anchor)
        channels = [None if offset is None else start + offset for start in anchor_starts for offset in offsets]
        scales = (new.scale[0], self.scale[0]) if self.has_implicit else None
        copy_output_channels(new.conv, self.conv, channels, scales)
        self.conv = new.conv
        self.values_per_anchor = new.values_per_anchor
        if self.has_implicit:
            self.scale = new.scale

    @torch.no_grad()
    def fuse(self) -> None:
        """Fold the implicit shift and scale, if any, into the convolution."""
        if self.has_implicit:
            self.conv = create_fused_conv(*fold_implicit_parameters([self.conv], self.shift, self.scale))
            self.has_implicit = False
            del self.shift, self.scale


class AnchorBasedHead(Head):
    """A head with one `AnchorBasedPredictor` per level."""

    has_anchors = True

    def __init__(
        self, in_channels: Sequence[int], strides: Sequence[int], class_count: int, spec: AnchorBasedSpec
    ) -> None:
        super().__init__(strides)
        self._spec = spec
        self.levels = nn.ModuleList(
            AnchorBasedPredictor(channels, len(anchors), class_count, spec.has_implicit)
            for channels, anchors in zip(in_channels, spec.anchors)
        )
        # The anchors are saved with the weights, because training may fit them to a dataset.
        self.anchors: Tensor
        self.register_buffer("anchors", torch.tensor(spec.anchors).float())

    def flatten_outputs(self, outputs: Sequence[Tensor]) -> Tensor:
        """Concatenate `outputs` into the shape (batch, cells, values), with the anchors of a position adjacent."""
        value_count = cast(AnchorBasedPredictor, self.levels[0]).values_per_anchor
        return torch.cat([x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, value_count) for x in outputs], 1)

    def decode(self, raw: Tensor, cells: Tensor) -> Prediction:
        """Decode each center in `raw` relative to its cell in `cells`, and each size relative to its anchor."""
        stride = cells[:, 2:3]
        xy_scales = self._spec.xy_scales
        xy_scale = torch.full_like(stride, xy_scales[0])
        for level_stride, level_scale in zip(self.strides, xy_scales):
            if level_scale != xy_scales[0]:
                xy_scale = torch.where(stride == level_stride, level_scale, xy_scale)
        center = ((raw[:, :, :2].sigmoid() - 0.5) * xy_scale + 0.5 + cells[:, :2]) * stride
        raw_size = raw[:, :, 2:4]
        if self._spec.has_bounded_size:
            relative_size = (2 * raw_size.sigmoid()).square()
        else:
            relative_size = raw_size.clamp(max=MAX_LOG_SIZE).exp()
        boxes = torch.cat([center, relative_size * cells[:, 3:]], 2)
        anchor_count = len(self._spec.anchors[0])
        return Prediction(boxes, raw[:, :, 4:5], raw[:, :, 5:], raw[:, :, :4], cells, self.strides, anchor_count)

    def _iterate_origin_cells(self) -> Iterator[Tensor]:
        for level, origin in enumerate(super()._iterate_origin_cells()):
            anchors = self.anchors[level]
            yield origin + anchors[:, :1] * self.axes[3] + anchors[:, 1:] * self.axes[4]
