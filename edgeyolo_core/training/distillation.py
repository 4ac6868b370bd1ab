"""Knowledge distillation from a teacher model. docs/training.md has the formulas."""

from __future__ import annotations

import logging
from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.evaluation.coco_metrics import match_class_names
from edgeyolo_core.export.verification import create_probe_images
from edgeyolo_core.models.heads.base import Head, Prediction
from edgeyolo_core.structures.boxes import compute_box_centers
from edgeyolo_core.training.losses.detection_losses import BOX_WEIGHT, Normalizer
from edgeyolo_core.training.losses.iou import BoxPairs, compute_giou_loss
from edgeyolo_core.training.teacher_model import load_teacher_model

log = logging.getLogger(__name__)

# Below this confidence, the teacher's box is too unreliable to be a regression target.
_MIN_BOX_CONFIDENCE = 0.02
_FOREGROUND_WEIGHT = 20.0
_RIDGE_PENALTY = 0.01
_EPSILON = 1e-6
_PROBE_SIDE_PIXELS = 256
_CPU = torch.device("cpu")


class Teacher:
    """Runs a model on the student's input, and computes the distillation loss.

    Args:
        model: A path or model name; see `load_teacher_model`.
        student_head: The head of the network in training.
        classes: The student's class names, which are matched to the teacher's by name.
        feature_weight: The weight of the feature distillation term.
        device: The training device.

    Raises:
        UserError: The student is anchor-based, or `model` is not a compatible teacher.
    """

    def __init__(
        self, model: str, student_head: Head, classes: Sequence[str], feature_weight: float, device: torch.device = _CPU
    ) -> None:
        if student_head.has_anchors:
            raise UserError(f"teacher is {model}, but distillation needs an anchor-free student. Remove teacher.")
        self._model = load_teacher_model(model, device)
        class_map = match_class_names(classes, self._model.classes)
        student_class_ids = [index for index, teacher_id in enumerate(class_map) if teacher_id is not None]
        self._student_class_ids = torch.tensor(student_class_ids, dtype=torch.long, device=device)
        self._teacher_class_ids = torch.tensor([class_map[index] for index in student_class_ids], device=device)
        self._feature_weight = feature_weight
        if not self._has_same_cell_grid(student_head):
            raise UserError(
                f"The teacher {model} does not output one box for each of the student's cells, in the same order. "
                "Use a YOLOX model or an anchor-free model from `edgeyolo train`."
            )
        common_classes = ", ".join(classes[index] for index in student_class_ids)
        device_name = self._model.device.type.upper()
        log.info("The teacher %s runs on %s. Distilled classes: %s.", model, device_name, common_classes or "none")

    def compute_loss_sum(
        self, pixels: Tensor, student: Prediction, student_maps: Sequence[Tensor], normalizer: Normalizer
    ) -> Tensor:
        """Return the sum of the confidence, box and feature distillation terms for one micro-batch.

        Args:
            pixels: The student's input on the CPU: BGR uint8, of shape (batch, height, width, 3).
            student: The output of the student's lead head.
            student_maps: The input feature maps of the student's predictors.
            normalizer: The normalizer from `compute_loss_sums`. The caller divides the result by it.
        """
        candidates, *teacher_maps = self._model.compute_outputs(pixels)
        # A candidate holds only its top class, so the confidence of every other class is 0.
        teacher_scores = candidates[..., 4:5] * (candidates[..., 5:6] == self._teacher_class_ids)
        student_log_scores = student.compute_log_scores().index_select(2, self._student_class_ids)

        confidence = teacher_scores.sum(2)
        is_confident = confidence > _MIN_BOX_CONFIDENCE
        top_left, bottom_right = candidates[..., :4].where(is_confident[..., None], 0).chunk(2, dim=2)
        teacher_boxes = torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], 2)
        box_weights = BOX_WEIGHT * confidence.sqrt() * is_confident
        box_loss = compute_giou_loss(BoxPairs(student.boxes, teacher_boxes)) * box_weights

        feature_loss = candidates.new_zeros(())
        for stride, level_confidence in zip(student.strides, confidence.split(student.count_level_cells(), 1)):
            weights = 1 + _FOREGROUND_WEIGHT * level_confidence.flatten().sqrt()
            level_hw = (pixels.shape[1] // stride, pixels.shape[2] // stride)
            student_features = _flatten_level_features(student_maps, level_hw)
            teacher_features = _flatten_level_features(teacher_maps, level_hw)
            level_loss = compute_unexplained_variance(student_features, teacher_features, weights)
            feature_loss = feature_loss + level_loss / len(student.strides)
        score_loss = _compute_kl_divergence(student_log_scores, teacher_scores)
        return score_loss.sum() + box_loss.sum() + self._feature_weight * normalizer * feature_loss

    def _has_same_cell_grid(self, student_head: Head) -> bool:
        level_sizes = [(_PROBE_SIDE_PIXELS // stride,) * 2 for stride in student_head.strides]
        cells = student_head.create_cell_grid(level_sizes).cpu().numpy()
        pixels = torch.from_numpy(create_probe_images(1, (_PROBE_SIDE_PIXELS, _PROBE_SIDE_PIXELS)))
        candidates, *feature_maps = (output.cpu().numpy() for output in self._model.compute_outputs(pixels))
        teacher_level_sizes = {feature_map.shape[2:] for feature_map in feature_maps}
        if candidates.shape != (1, len(cells), 6) or not teacher_level_sizes.issuperset(level_sizes):
            return False
        # If the cell order differs, a box is on average about a third of the image away from its cell.
        cell_centers = (cells[:, :2] + 0.5) * cells[:, 2:]
        return np.median(np.abs(compute_box_centers(candidates[0, :, :4]) - cell_centers)) < _PROBE_SIDE_PIXELS / 8


def compute_unexplained_variance(student_features: Tensor, teacher_features: Tensor, weights: Tensor) -> Tensor:
    """Return the fraction of the teacher's feature variance that a linear map of the student's does not explain.

    The map is fitted to each batch by ridge regression, so there is no adapter to train, synchronize or save.

    Args:
        student_features: Of shape (cells, student channels).
        teacher_features: Of shape (cells, teacher channels).
        weights: The regression weight of each cell.
    """
    weights = (weights / weights.sum())[:, None]
    inputs = _standardize_features(student_features, weights)
    targets = _standardize_features(teacher_features, weights)
    with torch.no_grad():
        ridge = _RIDGE_PENALTY * torch.eye(inputs.shape[1], device=inputs.device)
        projection = torch.linalg.solve_ex(inputs.T @ inputs + ridge, inputs.T @ targets).result
    return (inputs @ projection - targets).square().sum() / targets.shape[1]


def _standardize_features(features: Tensor, weights: Tensor) -> Tensor:
    """Subtract the weighted mean, apply the weights, and scale to a mean variance of 1 per channel."""
    centered = (features - (weights * features).sum(0)) * weights.sqrt()
    return centered / (centered.square().sum() / centered.shape[1] + _EPSILON).sqrt()


def _compute_kl_divergence(student_log_scores: Tensor, teacher_scores: Tensor) -> Tensor:
    """Return the element-wise Kullback-Leibler divergence of two Bernoulli distributions."""
    log_positive = student_log_scores.clamp(max=-_EPSILON)
    log_negative = torch.log(-torch.expm1(log_positive))
    entropy = torch.special.entr(teacher_scores) + torch.special.entr(1 - teacher_scores)
    return -teacher_scores * log_positive - (1 - teacher_scores) * log_negative - entropy


def _flatten_level_features(feature_maps: Sequence[Tensor], level_hw: tuple[int, int]) -> Tensor:
    """Concatenate the channels of all `feature_maps` of size `level_hw`, into the shape (cells, channels)."""
    level_maps = [feature_map.permute(0, 2, 3, 1) for feature_map in feature_maps if feature_map.shape[2:] == level_hw]
    return torch.cat(level_maps, 3).flatten(0, 2).float()
