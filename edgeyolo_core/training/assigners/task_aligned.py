"""PP-YOLOE's assigners: ATSS (Zhang et al. 2019, arXiv 1912.02424) and TAL (Feng et al. 2021, arXiv 2108.07755)."""

from __future__ import annotations

import torch
from torch import Tensor

from edgeyolo_core.models.heads.base import Prediction
from edgeyolo_core.training.assigners.base import (
    AssignerOptions,
    Assignment,
    PaddedTargets,
    compute_center_offsets,
    compute_grid_distance,
    compute_inside_mask,
    compute_iou_matrix,
    gather_assigned_values,
    gather_class_values,
    resolve_assignment_conflicts,
)

_ATSS_ANCHOR_SIDE_STRIDES = 5.0
_ATSS_TOP_K = 9
_TAL_IOU_EXPONENT = 6
_TAL_TOP_K = 13
_MIN_ALIGNMENT = 1e-30


def assign_atss(prediction: Prediction, targets: PaddedTargets, _options: AssignerOptions) -> Assignment:
    """Assign the nearest cells of each level whose square anchor's IoU exceeds the mean plus one standard deviation.

    The selection depends on `targets`, not on the boxes or scores of `prediction`, so it suits an untrained network.
    """
    cells = prediction.cells
    strides = cells[:, 2:3]
    anchors = torch.cat([cells[:, :2] + 0.5, torch.full_like(cells[:, :2], _ATSS_ANCHOR_SIDE_STRIDES)], 1) * strides
    anchor_iou = compute_iou_matrix(targets.boxes, anchors)
    x_offset, y_offset = compute_center_offsets(targets.boxes, cells)
    candidates_by_level = []
    level_start = 0
    for squared_distance in (x_offset.square() + y_offset.square()).split(prediction.count_level_cells(), 2):
        cell_count = squared_distance.shape[2]
        nearest = squared_distance.topk(min(_ATSS_TOP_K, cell_count), largest=False).indices
        candidates_by_level.append(level_start + nearest)
        level_start += cell_count
    candidates = torch.cat(candidates_by_level, 2)
    candidate_iou = anchor_iou.gather(2, candidates)
    threshold = candidate_iou.mean(2, keepdim=True) + candidate_iou.std(2, keepdim=True)
    is_selected = torch.zeros_like(anchor_iou, dtype=torch.bool).scatter_(2, candidates, candidate_iou > threshold)
    is_selected &= _compute_eligible_mask(targets, cells)
    target_indices = resolve_assignment_conflicts(is_selected, anchor_iou)
    quality = gather_assigned_values(compute_iou_matrix(targets.boxes, prediction.boxes), target_indices)
    return Assignment(is_selected.any(1), target_indices, quality, candidates.shape[2])


def assign_task_aligned(prediction: Prediction, targets: PaddedTargets, _options: AssignerOptions) -> Assignment:
    """Assign to each of `targets` the cells of `prediction` with the highest alignment of confidence and IoU."""
    is_eligible = _compute_eligible_mask(targets, prediction.cells)
    iou = compute_iou_matrix(targets.boxes, prediction.boxes)
    scores = gather_class_values(prediction.compute_log_scores(), targets.classes).exp_()
    alignment = (scores * iou**_TAL_IOU_EXPONENT + _MIN_ALIGNMENT) * is_eligible
    top_cells = alignment.topk(min(_TAL_TOP_K, len(prediction.cells))).indices
    is_selected = torch.zeros_like(is_eligible).scatter_(2, top_cells, True) & is_eligible
    is_positive = is_selected.any(1)
    target_indices = resolve_assignment_conflicts(is_selected, iou)

    def compute_max_per_target(cell_values: Tensor) -> Tensor:
        maxima = cell_values.new_zeros(targets.classes.shape)
        return maxima.scatter_reduce(1, target_indices, cell_values * is_positive, "amax").gather(1, target_indices)

    cell_alignment = gather_assigned_values(alignment, target_indices)
    max_iou = compute_max_per_target(gather_assigned_values(iou, target_indices))
    quality = cell_alignment / compute_max_per_target(cell_alignment) * max_iou
    return Assignment(is_positive, target_indices, quality, _TAL_TOP_K)


def _compute_eligible_mask(targets: PaddedTargets, cells: Tensor) -> Tensor:
    """Return a pairwise mask of the cells inside each target, and of the finest cell that contains its center.

    Without the latter, a small box that contains no cell center would be trained as background.
    """
    is_center_cell = (compute_grid_distance(targets.boxes, cells) == 0) & (cells[:, 2] == cells[0, 2])
    is_inside = compute_inside_mask(targets.boxes, compute_center_offsets(targets.boxes, cells))
    return (is_inside | is_center_cell) & targets.is_object
