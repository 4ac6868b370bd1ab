"""The interface of a detection head, its decoded output, and the layer operations that several heads use.

Each head decodes its own boxes, with the same code in training and in an exported model file.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Protocol, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

# An untrained head predicts an object probability of 0.01. At 0.5, the background loss would dominate the first steps.
PRIOR_LOGIT = math.log(0.01 / 0.99)
# exp(10) is 22,000 times a stride or an anchor. A much larger limit lets the area of a box overflow.
MAX_LOG_SIZE = 10.0


class Prediction(NamedTuple):
    """The decoded output of a head.

    All tensors except `cells` have the shape (batch, cells, values). An anchor-based head has one cell per anchor.
    """

    boxes: Tensor
    """Center x, center y, width and height, in input pixels."""
    objectness: Tensor | None
    """The objectness logits, or None if the head predicts none."""
    classes: Tensor
    """The class logits."""
    raw_boxes: Tensor
    """The regression output that `boxes` was decoded from: 4 values, or the bin logits of each side."""
    cells: Tensor
    """The grid; see `Head.create_cell_grid`."""
    strides: tuple[int, ...]
    """The stride of each level."""
    anchors_per_position: int = 1

    def select_images(self, images: slice) -> Prediction:
        """Return the prediction for the slice `images` of the batch."""
        return self._replace(
            boxes=self.boxes[images],
            objectness=None if self.objectness is None else self.objectness[images],
            classes=self.classes[images],
            raw_boxes=self.raw_boxes[images],
        )

    def count_level_cells(self) -> list[int]:
        """Return the number of cells at each of `strides`, without reading `cells` from its device."""
        relative_counts = [(self.strides[-1] // stride) ** 2 for stride in self.strides]
        return [len(self.cells) // sum(relative_counts) * count for count in relative_counts]

    def compute_log_scores(self) -> Tensor:
        """Return the logarithm of objectness times class probability."""
        log_probabilities = functional.logsigmoid(self.classes)
        if self.objectness is None:
            return log_probabilities
        return functional.logsigmoid(self.objectness) + log_probabilities

    def to_tensor(self) -> Tensor:
        """Concatenate `boxes`, the objectness probability (1 if there is none) and the class probabilities."""
        objectness = torch.ones_like(self.boxes[..., :1]) if self.objectness is None else self.objectness.sigmoid()
        return torch.cat([self.boxes, objectness, self.classes.sigmoid()], -1)


class Predictor(nn.Module):
    """The output layers of one level. Feature distillation compares their inputs with the teacher's."""

    def remap_classes(self, source_indices: Sequence[int | None]) -> None:
        """Replace the class layer. New class i copies old class `source_indices[i]`, or is reinitialized for None."""
        raise NotImplementedError


class Head(nn.Module):
    """A detection head for feature maps at `strides`.

    Each module in `levels` outputs the shape (batch, anchors * values, height, width). The buffer `axes` has the unit
    vector of each column of the cell grid.
    """

    levels: nn.ModuleList
    has_objectness = True
    has_anchors = False

    def __init__(self, strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self._grid_column_count = 5 if self.has_anchors else 3
        self.axes: Tensor
        self.register_buffer("axes", torch.eye(self._grid_column_count), persistent=False)

    def forward(self, features: Sequence[Tensor]) -> Prediction:
        """Run each level on its feature map in `features`, and decode the outputs in FP32."""
        outputs = [level(x).float() for level, x in zip(self.levels, features)]
        return self.decode(self.flatten_outputs(outputs), self.create_cell_grid([x.shape[2:] for x in outputs]))

    def decode(self, raw: Tensor, cells: Tensor) -> Prediction:
        """Decode `raw`, from `flatten_outputs`, on the grid `cells`, from `create_cell_grid`."""
        raise NotImplementedError

    def flatten_outputs(self, outputs: Sequence[Tensor]) -> Tensor:
        """Concatenate the `outputs` of all levels into the shape (batch, cells, values)."""
        return torch.cat([x.flatten(2) for x in outputs], 2).transpose(1, 2)

    def create_cell_grid(self, sizes_hw: Sequence[Sequence[int]]) -> Tensor:
        """Return the column, row and stride of each cell, followed by its anchor's width and height if it has one.

        `sizes_hw` are the feature map sizes. Cells are ordered finest level first, then row by row. The grid is a sum
        of broadcast ranges, which the ONNX exporter traces with dynamic shapes, so a model file accepts any input size.
        """
        level_grids = []
        for (height, width), origin in zip(sizes_hw, self._iterate_origin_cells()):
            columns = torch.arange(width, device=self.axes.device).float()
            rows = torch.arange(height, device=self.axes.device).float()
            grid = columns.view(1, -1, 1, 1) * self.axes[0] + rows.view(-1, 1, 1, 1) * self.axes[1] + origin
            level_grids.append(grid.view(-1, self._grid_column_count))
        return torch.cat(level_grids)

    def _iterate_origin_cells(self) -> Iterator[Tensor]:
        """Yield the grid entries at column 0 and row 0 of each level."""
        return (stride * self.axes[2] for stride in self.strides)


class HeadSpec(Protocol):
    """The hyperparameters of a head."""

    def build(self, in_channels: Sequence[int], strides: Sequence[int], class_count: int) -> Head:
        """Create an untrained head for `class_count` classes, on feature maps with `in_channels` at `strides`."""


def copy_output_channels(
    target: nn.Conv2d,
    source: nn.Conv2d,
    source_indices: Sequence[int | None],
    scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Copy output channel `source_indices[i]` of `source` to channel i of `target`, skipping each None.

    `scales` are the per-channel implicit scales of `target` and `source`, which are copied in the same way.
    """
    assert target.bias is not None
    assert source.bias is not None
    target_channels = [channel for channel, index in enumerate(source_indices) if index is not None]
    source_channels = [index for index in source_indices if index is not None]
    tensor_pairs: list[tuple[Tensor, Tensor]] = [(target.weight, source.weight), (target.bias, source.bias)]
    if scales is not None:
        tensor_pairs.append(scales)
    for target_tensor, source_tensor in tensor_pairs:
        target_tensor.data[target_channels] = source_tensor.data[source_channels]


def initialize_bias(conv: nn.Conv2d, value: float) -> nn.Conv2d:
    """Fill the bias of `conv` with `value`, and return `conv`."""
    assert conv.bias is not None
    nn.init.constant_(conv.bias, value)
    return conv


def create_implicit_parameter(channel_count: int, mean: float) -> nn.Parameter:
    """Create YOLOR's implicit knowledge: a learned per-channel shift (`mean` 0) or scale (`mean` 1).

    It has `channel_count` channels.
    """
    return nn.Parameter(torch.empty(1, channel_count, 1, 1).normal_(mean, 0.02))


def fold_implicit_parameters(convs: Sequence[nn.Conv2d], shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals `cat(conv(x + shift) for conv in convs) * scale`.

    The kernels of `convs` must be 1x1.
    """
    weight = torch.cat([conv.weight for conv in convs]) * scale.view(-1, 1, 1, 1)
    # The fused bias is the output for x = 0.
    return weight, torch.cat([conv(shift) for conv in convs], 1).mul(scale).flatten()
