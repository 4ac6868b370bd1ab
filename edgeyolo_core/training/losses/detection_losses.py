"""The four detection losses, which differ in how they weight and normalize their terms. See docs/networks.md.

Each returns the sums of the box, objectness, class and L1 terms, and the normalizer to divide them by. Sums and
normalizers are additive over micro-batches and processes.
"""

from __future__ import annotations

from typing import Callable, Sequence, Tuple, Union

import torch
from torch import Tensor

from edgeyolo_core.models.heads.base import Prediction
from edgeyolo_core.training.assigners.base import AssignerOptions, Targets
from edgeyolo_core.training.assigners.batch_assignment import BatchAssignment, assign_batch
from edgeyolo_core.training.device import copy_to_device
from edgeyolo_core.training.losses.loss_terms import Criterion, compute_distribution_focal_loss

# Stored in checkpoints and in results.csv.
TERMS = ("box", "objectness", "class", "l1", "teacher")
BOX_WEIGHT = 5.0
_AUXILIARY_HEAD_WEIGHT = 0.25
# The objectness weight of each level, by the number of levels.
_LEVEL_WEIGHTS = {2: (4, 1), 3: (4, 1, 0.4), 4: (4, 1, 0.25, 0.06)}
# YOLOv7 sums its loss over images, and its learning rates assume this batch size.
_NOMINAL_BATCH_SIZE = 64

Normalizer = Union[Tensor, float]
LossSums = Tuple[Sequence[Tensor], Normalizer]
DetectionLoss = Callable[[Prediction, BatchAssignment, Criterion, Sequence[int]], LossSums]


def compute_per_cell_loss(
    prediction: Prediction, assignment: BatchAssignment, criterion: Criterion, _input_hw: Sequence[int]
) -> LossSums:
    """Return EdgeYOLO's loss, which is normalized by the number of positive cells.

    `assignment` labels the cells of `prediction`, and `criterion` provides the loss functions.
    """
    boxes = assignment.gather_positives(prediction.boxes)
    box_loss = BOX_WEIGHT * _compute_box_loss(boxes, assignment, criterion).sum()
    objectness_targets = torch.ones_like(assignment.quality)
    objectness_loss = _compute_objectness_loss(prediction, assignment, criterion, objectness_targets).sum()
    class_loss = _compute_class_loss(prediction, assignment, criterion, assignment.quality).sum()
    terms = [box_loss, objectness_loss, class_loss]
    if criterion.use_l1:
        center_error = (boxes[:, :2] - assignment.boxes[:, :2]) / prediction.cells[assignment.cell_indices, 2:3]
        log_size_error = (boxes[:, 2:] + 1e-8).log() - (assignment.boxes[:, 2:] + 1e-8).log()
        terms.append(((center_error.abs() + log_size_error.abs()).sum(1) * assignment.weights).sum())
    return terms, assignment.weights.sum()


def compute_per_quality_loss(
    prediction: Prediction, assignment: BatchAssignment, criterion: Criterion, _input_hw: Sequence[int]
) -> LossSums:
    """Return PP-YOLOE's loss. A cell's assignment quality is its confidence target and the weight of its box loss.

    `assignment` labels the cells of `prediction`, and `criterion` provides the loss functions.
    """
    box_loss = 2.5 * criterion.compute_box_loss(assignment.gather_positives(prediction.boxes), assignment.boxes)
    bin_count = prediction.raw_boxes.shape[2] // 4
    if bin_count > 1:
        cells = prediction.cells[assignment.cell_indices]
        center_offset = assignment.boxes[:, :2] / cells[:, 2:] - cells[:, :2] - 0.5
        half_size = assignment.boxes[:, 2:] / cells[:, 2:] / 2
        side_distances = torch.cat([half_size - center_offset, half_size + center_offset], 1)
        bin_logits = assignment.gather_positives(prediction.raw_boxes).view(-1, 4, bin_count)
        box_loss = box_loss + 0.5 * compute_distribution_focal_loss(bin_logits, side_distances).mean(1)
    logits = prediction.classes
    if prediction.objectness is not None:
        log_scores = prediction.compute_log_scores()
        logits = log_scores - torch.log(-torch.expm1(log_scores.clamp(max=-1e-6)))
    positive_targets = criterion.create_class_targets(assignment.classes, logits.shape[2], assignment.quality)
    class_targets = assignment.scatter_positives(positive_targets)
    class_loss = (criterion.compute_class_loss(logits, class_targets).sum(2) * assignment.loss_mask).sum()
    terms = [(box_loss * assignment.quality).sum(), class_loss.new_zeros(()), class_loss]
    return terms, assignment.quality.sum()


def compute_per_level_loss(
    prediction: Prediction, assignment: BatchAssignment, criterion: Criterion, input_hw: Sequence[int]
) -> LossSums:
    """Return YOLOv7's loss, the sum of the per-level means. The objectness target is 1 minus the box loss.

    `assignment` labels the cells of `prediction`, and `criterion` provides the loss functions.
    `input_hw` is the input size in pixels.
    """
    level_count = len(prediction.strides)
    image_count = len(assignment.loss_mask)
    row_strides = prediction.cells[assignment.cell_indices, 2]
    is_at_level = torch.stack([row_strides == stride for stride in prediction.strides])
    positive_counts = (is_at_level * assignment.weights).sum(1, keepdim=True).clamp(min=1)
    positive_weights = (is_at_level * image_count / positive_counts).sum(0)
    box_loss = _compute_box_loss(assignment.gather_positives(prediction.boxes), assignment, criterion)
    objectness_loss = _compute_objectness_loss(prediction, assignment, criterion, (1 - box_loss.detach()).clamp(min=0))
    level_losses = zip(_LEVEL_WEIGHTS[level_count], objectness_loss.split(prediction.count_level_cells(), 1))
    weighted_objectness_loss = torch.stack([weight * loss.mean(1) for weight, loss in level_losses]).sum()
    terms = [
        0.05 * (box_loss * positive_weights).sum(),
        0.7 * input_hw[0] * input_hw[1] / 640**2 * weighted_objectness_loss,
        0.3 / 80 * (_compute_class_loss(prediction, assignment, criterion) * positive_weights).sum(),
    ]
    return [_NOMINAL_BATCH_SIZE * 3 / level_count * term for term in terms], image_count


def compute_per_image_loss(
    prediction: Prediction, assignment: BatchAssignment, criterion: Criterion, input_hw: Sequence[int]
) -> LossSums:
    """Return YOLOv4's loss, which is normalized by the number of images.

    The box gradient is Darknet's, not the true gradient of the loss. It is computed in coordinates normalized to the
    image, and is passed unchanged to the center logits, and to the size logits multiplied by their exponential. The
    weight of 0.07 is valid only for that gradient.

    `assignment` labels the cells of `prediction`, and `criterion` provides the loss functions.
    `input_hw` is the input size in pixels.
    """
    boxes = assignment.gather_positives(prediction.boxes).detach().requires_grad_()
    raw_boxes = assignment.gather_positives(prediction.raw_boxes)
    box_loss = 0.07 * _compute_box_loss(boxes, assignment, criterion).sum()
    gradient = torch.autograd.grad(box_loss, boxes)[0]
    gradient[:, 0::2] *= input_hw[1]
    gradient[:, 1::2] *= input_hw[0]
    gradient[:, 2:] *= boxes.detach()[:, 2:] / prediction.cells[assignment.cell_indices, 3:]
    # The second summand is 0, and backpropagates `gradient` to `raw_boxes`.
    box_loss = box_loss.detach() + ((raw_boxes - raw_boxes.detach()) * gradient.clamp(-5, 5)).sum()
    objectness_targets = torch.ones_like(assignment.quality)
    objectness_loss = _compute_objectness_loss(prediction, assignment, criterion, objectness_targets).sum()
    class_loss = _compute_class_loss(prediction, assignment, criterion).sum()
    return [box_loss, objectness_loss, class_loss], len(assignment.loss_mask)


LOSSES: dict[str, DetectionLoss] = {
    "per_cell": compute_per_cell_loss,
    "per_quality": compute_per_quality_loss,
    "per_level": compute_per_level_loss,
    "per_image": compute_per_image_loss,
}


def compute_loss_sums(
    predictions: Sequence[Prediction], targets: Sequence[Targets], input_hw: Sequence[int], criterion: Criterion
) -> tuple[Tensor, Normalizer]:
    """Assign labels and compute the detection loss of one micro-batch.

    Args:
        predictions: The output of the lead head, then that of the auxiliary head if there is one. Labels are assigned
            to both heads from the lead head's output.
        targets: The ground truth of each image, on the CPU.
        input_hw: The height and width of the network input, in pixels.
        criterion: The assigner and loss functions of this step.

    Returns:
        The weighted sum of each of `TERMS` except `teacher`, and the normalizer to divide them by.
    """
    settings = criterion.settings
    lead_prediction = predictions[0]
    head_roles = ("lead", "auxiliary") if len(predictions) > 1 else ("single",)
    sums = lead_prediction.boxes.new_zeros(len(TERMS) - 1)
    normalizers = []
    for prediction, head_role, head_weight in zip(predictions, head_roles, (1, _AUXILIARY_HEAD_WEIGHT)):
        options = AssignerOptions(settings.anchor_iou, head_role)
        assignment = assign_batch(lead_prediction, targets, criterion.assigner, options)
        terms, normalizer = LOSSES[settings.loss](prediction, assignment, criterion, input_hw)
        sums[: len(terms)] += head_weight * torch.stack(list(terms))
        normalizers.append(normalizer)
    weights = [settings.box_weight, settings.objectness_weight, settings.class_weight, settings.box_weight]
    return sums * copy_to_device(torch.tensor(weights), sums.device), normalizers[0]


def _compute_box_loss(boxes: Tensor, assignment: BatchAssignment, criterion: Criterion) -> Tensor:
    """Return the loss of `boxes`, which has one row for each row of `assignment`."""
    return criterion.compute_box_loss(boxes, assignment.boxes) * assignment.weights


def _compute_objectness_loss(
    prediction: Prediction, assignment: BatchAssignment, criterion: Criterion, positive_targets: Tensor
) -> Tensor:
    """Return the objectness loss, of shape (batch, cells)."""
    assert prediction.objectness is not None
    targets = assignment.scatter_positives(positive_targets)
    return criterion.compute_objectness_loss(prediction.objectness[..., 0], targets) * assignment.loss_mask


def _compute_class_loss(
    prediction: Prediction, assignment: BatchAssignment, criterion: Criterion, scores: Tensor | None = None
) -> Tensor:
    """Return the classification loss, summed over the classes, for each row of `assignment`."""
    targets = criterion.create_class_targets(assignment.classes, prediction.classes.shape[2], scores)
    losses = criterion.compute_class_loss(assignment.gather_positives(prediction.classes), targets)
    return losses.sum(1) * assignment.weights
