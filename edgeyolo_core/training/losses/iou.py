"""IoU and the bounding box regression losses that are based on it."""

from __future__ import annotations

import math
from typing import Callable

import torch
from torch import Tensor

EPSILON = 1e-7


class BoxPairs:
    """The geometry of predicted `boxes` relative to `targets`. Both are cxcywh, and their shapes broadcast.

    Attributes:
        size: The width and height of the predicted box.
        target_size: The width and height of the target.
        offset: The vector from the predicted center to the target's center.
        enclosing_size: The width and height of the smallest box that encloses both.
        union: The area of the union.
        iou: The intersection over union.
    """

    def __init__(self, boxes: Tensor, targets: Tensor) -> None:
        self.size = boxes[..., 2:]
        self.target_size = targets[..., 2:]
        self.offset = targets[..., :2] - boxes[..., :2]
        box_min = boxes[..., :2] - self.size / 2
        box_max = boxes[..., :2] + self.size / 2
        target_min = targets[..., :2] - self.target_size / 2
        target_max = targets[..., :2] + self.target_size / 2
        intersection_size = (torch.minimum(box_max, target_max) - torch.maximum(box_min, target_min)).clamp(min=0)
        intersection = _compute_area(intersection_size)
        self.enclosing_size = torch.maximum(box_max, target_max) - torch.minimum(box_min, target_min)
        self.union = _compute_area(self.size) + _compute_area(self.target_size) - intersection + EPSILON
        self.iou = intersection / self.union


def compute_giou_loss(pairs: BoxPairs) -> Tensor:
    """Return the generalized IoU loss of each of `pairs`, which penalizes the empty part of the enclosing box."""
    enclosing_area = _compute_area(pairs.enclosing_size) + EPSILON
    return 1 - pairs.iou + (enclosing_area - pairs.union) / enclosing_area


def compute_diou_loss(pairs: BoxPairs) -> Tensor:
    """Return the distance IoU loss of each of `pairs`, which penalizes the distance between the centers."""
    return 1 - pairs.iou + pairs.offset.square().sum(-1) / (pairs.enclosing_size.square().sum(-1) + EPSILON)


def compute_ciou_loss(pairs: BoxPairs) -> Tensor:
    """Return the complete IoU loss of each of `pairs`: DIoU plus an aspect ratio penalty."""
    angle = torch.atan(pairs.size[..., 0] / (pairs.size[..., 1] + EPSILON))
    target_angle = torch.atan(pairs.target_size[..., 0] / (pairs.target_size[..., 1] + EPSILON))
    aspect_penalty = 4 / math.pi**2 * (target_angle - angle).square()
    alpha = (aspect_penalty / (1 - pairs.iou + aspect_penalty + EPSILON)).detach()
    return compute_diou_loss(pairs) + aspect_penalty * alpha


def compute_siou_loss(pairs: BoxPairs) -> Tensor:
    """Return the SIoU loss (Gevorgyan 2022, arXiv 2205.12740) of each of `pairs`, with a shape exponent of 4."""
    # The sine of twice the angle between the offset and an axis. This form avoids the poles of the paper's arcsine.
    angle_cost = 2 * _compute_area(pairs.offset).abs() / (pairs.offset.square().sum(-1) + EPSILON)
    distance_cost = 1 - torch.exp(
        (angle_cost[..., None] - 2) * (pairs.offset / (pairs.enclosing_size + EPSILON)).square()
    )
    size_error = (pairs.size - pairs.target_size).abs() / (torch.maximum(pairs.size, pairs.target_size) + EPSILON)
    return 1 - pairs.iou + (distance_cost + (1 - torch.exp(-size_error)) ** 4).sum(-1) / 2


def _compute_area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


BOX_LOSSES: dict[str, Callable[[BoxPairs], Tensor]] = {
    "giou": compute_giou_loss,
    "diou": compute_diou_loss,
    "ciou": compute_ciou_loss,
    "siou": compute_siou_loss,
}
