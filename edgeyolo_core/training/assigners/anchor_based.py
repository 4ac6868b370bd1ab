"""The label assigners of YOLOv4 and YOLOv7, for anchor-based heads."""

from __future__ import annotations

import torch

from edgeyolo_core.models.heads.base import Prediction
from edgeyolo_core.training.assigners.base import (
    AssignerOptions,
    Assignment,
    PaddedTargets,
    compute_center_offsets,
    compute_grid_distance,
    compute_iou_matrix,
    gather_assigned_values,
    resolve_assignment_conflicts,
)
from edgeyolo_core.training.assigners.simota import MAX_DYNAMIC_K, assign_lowest_cost_cells

_IGNORE_IOU_THRESHOLD = 0.7
_MAX_ANCHOR_RATIO = 4.0


def assign_by_anchor_shape(prediction: Prediction, targets: PaddedTargets, options: AssignerOptions) -> Assignment:
    """Assign the anchors at the center of `targets` as YOLOv4 does: the best by shape IoU, and any above `anchor_iou`.

    `anchor_iou` comes from `options`, and the anchors from `prediction`.
    """
    cells = prediction.cells
    width, height = targets.boxes[..., 2:].split(1, 2)
    intersection = torch.minimum(width, cells[:, 3]) * torch.minimum(height, cells[:, 4])
    shape_iou = intersection / (width * height + cells[:, 3] * cells[:, 4] - intersection)
    is_shape_match = (shape_iou > options.anchor_iou) | (shape_iou == shape_iou.amax(2, keepdim=True))
    is_selected = is_shape_match & (compute_grid_distance(targets.boxes, cells) == 0) & targets.is_object
    target_indices = resolve_assignment_conflicts(is_selected, shape_iou)
    iou = compute_iou_matrix(targets.boxes, prediction.boxes)
    quality = gather_assigned_values(iou, target_indices)
    anchor_count = prediction.anchors_per_position * len(prediction.strides)
    return Assignment(is_selected.any(1), target_indices, quality, anchor_count, iou.amax(1) > _IGNORE_IOU_THRESHOLD)


def assign_by_anchor_cost(prediction: Prediction, targets: PaddedTargets, options: AssignerOptions) -> Assignment:
    """Run SimOTA as YOLOv7 does, on the anchors of `prediction` that have a similar size to `targets`.

    Candidates are in a target's center cell and its two nearest neighbors, or all four neighbors if `options` specifies
    an auxiliary head.
    """
    cells = prediction.cells
    ratios = (targets.boxes[..., 2 + axis, None] / cells[:, 3 + axis] for axis in range(2))
    max_ratio = torch.maximum(*(torch.maximum(ratio, 1 / ratio) for ratio in ratios))
    # The best anchor always matches. Otherwise an object with an unusual size would be trained as background.
    is_shape_match = (max_ratio < _MAX_ANCHOR_RATIO) | (max_ratio == max_ratio.amin(2, keepdim=True))
    is_preferred = is_shape_match & (compute_grid_distance(targets.boxes, cells) <= 1)
    if options.head_role != "auxiliary":
        is_preferred &= torch.maximum(*compute_center_offsets(targets.boxes, cells)) < cells[:, 2]
    max_k = MAX_DYNAMIC_K if options.head_role == "single" else 2 * MAX_DYNAMIC_K
    return assign_lowest_cost_cells(prediction, targets, is_preferred, is_preferred, max_k)
