"""Element-wise loss functions, and the criterion that selects them for one step. docs/networks.md has the formulas."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgeyolo_core.training.losses.iou import BOX_LOSSES, BoxPairs
from edgeyolo_core.training.losses.settings import LossSettings


def compute_bce_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return the element-wise binary cross-entropy of `logits` against the probabilities in `target`."""
    return functional.binary_cross_entropy_with_logits(logits, target, reduction="none")


def compute_balanced_focal_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return EdgeYOLO's element-wise focal loss of `logits` against `target`.

    It weights negatives three times as much as positives.
    """
    # Bounded away from 0 and 1, to keep the logarithms finite.
    probability = 0.999 * logits.sigmoid() + 0.0005
    positive_term = 3.75 * (1 - probability).square() * target * probability.log()
    negative_term = 11.25 * probability.square() * (1 - target) * (1 - probability).log()
    return -positive_term - negative_term


def compute_varifocal_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return the element-wise varifocal loss (Zhang et al. 2020, arXiv 2008.13367) of `logits` against `target`."""
    return compute_bce_loss(logits, target) * torch.where(target > 0, target, 0.75 * logits.sigmoid().square())


def compute_distribution_focal_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return the distribution focal loss (Li et al. 2020, arXiv 2006.04388).

    `target` is a distance in bins. `logits` has one more dimension, with one entry per bin.
    """
    bins = torch.arange(logits.shape[-1], device=logits.device)
    bin_weights = (1 - (target.clamp(0, logits.shape[-1] - 1.01)[..., None] - bins).abs()).clamp(min=0)
    return -(bin_weights * logits.log_softmax(-1)).sum(-1)


SCORE_LOSSES = {"bce": compute_bce_loss, "focal": compute_balanced_focal_loss, "varifocal": compute_varifocal_loss}


@dataclass(frozen=True)
class Criterion:
    """The assigner and the loss functions of one training step."""

    settings: LossSettings
    """With every `auto` resolved."""
    assigner: str
    box_loss: str
    score_loss: str
    use_l1: bool = False
    bce_weights: tuple[float, float] = (0.5, 0.5)
    """The weight of BCE in the hybrid objectness and class loss. The balanced focal loss has 1 minus that weight."""

    def compute_box_loss(self, boxes: Tensor, targets: Tensor) -> Tensor:
        """Return `box_loss` for each pair of cxcywh `boxes` and `targets`."""
        return BOX_LOSSES[self.box_loss](BoxPairs(boxes, targets))

    def compute_objectness_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the element-wise `score_loss` of objectness `logits` against `target`."""
        return self._compute_score_loss(logits, target, self.bce_weights[0])

    def compute_class_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the element-wise `score_loss` of class `logits` against `target`."""
        return self._compute_score_loss(logits, target, self.bce_weights[1])

    def create_class_targets(self, class_ids: Tensor, class_count: int, scores: Tensor | None = None) -> Tensor:
        """Return one-hot rows of `class_count` columns for `class_ids`.

        They are multiplied by `scores` if given, and label smoothing is then applied.
        """
        targets = functional.one_hot(class_ids, class_count).float()
        if scores is not None:
            targets = targets * scores[:, None]
        smoothing = self.settings.label_smoothing
        return targets * (1 - smoothing) + smoothing / 2

    def _compute_score_loss(self, logits: Tensor, target: Tensor, bce_weight: float) -> Tensor:
        if self.score_loss == "hybrid":
            bce_term = bce_weight * compute_bce_loss(logits, target)
            return bce_term + (1 - bce_weight) * compute_balanced_focal_loss(logits, target)
        return SCORE_LOSSES[self.score_loss](logits, target)
