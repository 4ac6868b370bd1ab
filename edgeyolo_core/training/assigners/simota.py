"""SimOTA (Ge et al. 2021, arXiv 2107.08430): each target gets its k lowest-cost cells, and k grows with their IoU."""

from __future__ import annotations

import torch
from torch import Tensor

from edgeyolo_core.models.heads.base import Prediction
from edgeyolo_core.training.assigners.base import (
    AssignerOptions,
    Assignment,
    PaddedTargets,
    compute_center_offsets,
    compute_inside_mask,
    compute_iou_matrix,
    gather_assigned_values,
    gather_class_values,
)

MAX_DYNAMIC_K = 10
_CENTER_RADIUS_STRIDES = 2.5
_IOU_COST_WEIGHT = 3.0
_PENALTY_COST = 1e5
_MIN_LOG_PROBABILITY = -100.0


def assign_simota(prediction: Prediction, targets: PaddedTargets, _options: AssignerOptions) -> Assignment:
    """Run SimOTA on `prediction` and `targets`. Candidates are the cells inside a target or near its center."""
    offsets = compute_center_offsets(targets.boxes, prediction.cells)
    is_inside = compute_inside_mask(targets.boxes, offsets)
    is_near_center = torch.maximum(*offsets) < _CENTER_RADIUS_STRIDES * prediction.cells[:, 2]
    return assign_lowest_cost_cells(
        prediction, targets, is_inside | is_near_center, is_inside & is_near_center, MAX_DYNAMIC_K
    )


def assign_lowest_cost_cells(
    prediction: Prediction, targets: PaddedTargets, is_proposed: Tensor, is_preferred: Tensor, max_k: int
) -> Assignment:
    """Assign to each target its k lowest-cost candidates. A cell selected twice goes to its lowest-cost target.

    Args:
        prediction: The head's output.
        targets: The ground truth of the same images.
        is_proposed: A pairwise mask. A cell that one target proposes is a candidate for all targets of its image.
        is_preferred: A pairwise mask. A target gets other candidates only after all its preferred cells.
        max_k: The maximum number of cells that a target selects.
    """
    is_candidate = (is_proposed & targets.is_object).any(1, keepdim=True) & targets.is_object
    iou = compute_iou_matrix(targets.boxes, prediction.boxes).mul_(is_candidate)
    cost = _compute_assignment_cost(prediction.compute_log_scores(), targets.classes, iou, is_preferred)
    cost.masked_fill_(~is_candidate, torch.inf)
    is_selected = _select_dynamic_k(cost, iou, max_k) & is_candidate
    selection_counts = is_selected.sum(1, keepdim=True, dtype=torch.int32)
    target_indices = cost.masked_fill_((selection_counts == 1) & ~is_selected, torch.inf).min(1).indices
    return Assignment(selection_counts[:, 0] > 0, target_indices, gather_assigned_values(iou, target_indices), max_k)


def _compute_assignment_cost(log_scores: Tensor, classes: Tensor, iou: Tensor, is_preferred: Tensor) -> Tensor:
    # The cross-entropy against a one-hot row equals that against all zeros, plus a correction in the target's column.
    log_positive = (log_scores / 2).clamp_(min=_MIN_LOG_PROBABILITY)
    log_negative = log_positive.exp().neg_().log1p_().clamp_(min=_MIN_LOG_PROBABILITY)
    cost = gather_class_values(log_negative - log_positive, classes).sub_(log_negative.sum(2)[:, None])
    cost.sub_((iou + 1e-8).log_(), alpha=_IOU_COST_WEIGHT)
    # In float32, adding the penalty would round costs to multiples of 1/128 and create ties.
    return cost.double().add_(~is_preferred, alpha=_PENALTY_COST)


def _select_dynamic_k(cost: Tensor, iou: Tensor, max_k: int) -> Tensor:
    """Return a mask of each target's k lowest-cost cells, where k is the sum of its `max_k` highest IoUs."""
    max_k = min(max_k, cost.shape[-1])
    dynamic_k = iou.topk(max_k).values.sum(-1, keepdim=True).floor().clamp(min=1)
    is_within_k = torch.arange(max_k, device=cost.device) < dynamic_k
    return torch.zeros_like(cost, dtype=torch.bool).scatter_(-1, cost.topk(max_k, largest=False).indices, is_within_k)
