"""Types and geometry that the label assigners share.

An assigner takes the prediction for several images, and their targets padded to equal length. No tensor's shape depends
on another's values, so the host never waits for a GPU. Boxes are cxcywh in input pixels, and `cells` is
`Prediction.cells`. A pairwise tensor has the shape (images, targets, cells).
"""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor

from edgeyolo_core.models.heads.base import Prediction
from edgeyolo_core.training.losses.iou import EPSILON


class Targets(NamedTuple):
    """The ground truth of one image."""

    boxes: Tensor
    classes: Tensor
    ignored_boxes: Tensor
    ignored_classes: Tensor
    """For each of `ignored_boxes`, `ANY_CLASS`, or the class that a cell must predict in order to be ignored."""


class PaddedTargets(NamedTuple):
    """The objects of several images. A padding row has class 0 and an empty box."""

    boxes: Tensor
    """Of shape (images, targets, 4)."""
    classes: Tensor
    """Of shape (images, targets)."""
    is_object: Tensor
    """False for a padding row. Of shape (images, targets, 1), to broadcast over the cells."""


class AssignerOptions(NamedTuple):
    """Parameters of the anchor-based assigners."""

    anchor_iou: float
    head_role: str = "single"
    """The head that the labels are for: `single`, or `lead` or `auxiliary` in a network with two heads."""


class Assignment(NamedTuple):
    """The labels of all cells, as (images, cells) tensors. Only a positive cell has a valid target and quality."""

    is_positive: Tensor
    target_indices: Tensor
    quality: Tensor
    """The soft confidence target, from 0 to 1."""
    max_cells_per_target: int
    """The maximum number of cells that a target can select, which bounds the number of positive cells."""
    ignore_mask: Tensor | None = None
    """Whether the cell's box overlaps an object too much to count as background."""


Assigner = Callable[[Prediction, PaddedTargets, AssignerOptions], Assignment]


def compute_center_offsets(boxes: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pairwise absolute distance in pixels between the centers of `boxes` and `cells`, along x and y."""
    x, y = (((cells[:, axis] + 0.5) * cells[:, 2] - boxes[..., axis, None]).abs_() for axis in range(2))
    return x, y


def compute_grid_distance(boxes: Tensor, cells: Tensor) -> Tensor:
    """Return the pairwise Manhattan distance, in cells, from `cells` to the cell at the center of each of `boxes`."""
    columns, rows = ((boxes[..., axis, None] / cells[:, 2]).floor_().sub_(cells[:, axis]).abs_() for axis in range(2))
    return columns.add_(rows)


def compute_inside_mask(boxes: Tensor, center_offsets: tuple[Tensor, Tensor]) -> Tensor:
    """Return whether each of `boxes` contains each cell's center, given their `center_offsets`."""
    x, y = center_offsets
    return (x < boxes[..., 2:3] / 2) & (y < boxes[..., 3:4] / 2)


def compute_iou_matrix(target_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Return the pairwise IoU of `target_boxes` and the cells' `boxes`.

    Unlike `BoxPairs`, it works in place on one axis at a time, which is several times faster and has no gradient.
    """

    def compute_overlap(axis: int) -> Tensor:
        center, half_size = boxes[..., None, :, axis], boxes[..., None, :, axis + 2] / 2
        target_center, target_half_size = target_boxes[..., axis, None], target_boxes[..., axis + 2, None] / 2
        end = torch.minimum(center + half_size, target_center + target_half_size)
        return end.sub_(torch.maximum(center - half_size, target_center - target_half_size)).clamp_(min=0)

    intersection = compute_overlap(0).mul_(compute_overlap(1))
    area_sum = (boxes[..., 2] * boxes[..., 3]).unsqueeze(-2) + target_boxes[..., 2:3] * target_boxes[..., 3:4]
    return intersection.div_(area_sum.sub_(intersection).add_(EPSILON))


def resolve_assignment_conflicts(is_selected: Tensor, priority: Tensor) -> Tensor:
    """Return the index of each cell's target: that with the highest `priority` among those for which `is_selected`."""
    return priority.masked_fill(~is_selected, -torch.inf).max(1).indices


def gather_assigned_values(pairwise_values: Tensor, target_indices: Tensor) -> Tensor:
    """Return each cell's entry in `pairwise_values` for its target in `target_indices`."""
    return pairwise_values.gather(1, target_indices[:, None])[:, 0]


def gather_class_values(class_values: Tensor, classes: Tensor) -> Tensor:
    """Return the pairwise entries of `class_values`, of shape (images, cells, classes), for the targets' `classes`."""
    return class_values.mT.gather(1, classes[..., None].expand(-1, -1, class_values.shape[1]))
