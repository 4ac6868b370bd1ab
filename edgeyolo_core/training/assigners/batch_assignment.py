"""Label assignment for a batch, and the registry of assigners."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from edgeyolo_core.datasets.dataset import ANY_CLASS
from edgeyolo_core.models.heads.base import Prediction
from edgeyolo_core.training.assigners.anchor_based import assign_by_anchor_cost, assign_by_anchor_shape
from edgeyolo_core.training.assigners.base import (
    Assigner,
    AssignerOptions,
    PaddedTargets,
    Targets,
    compute_center_offsets,
    compute_inside_mask,
)
from edgeyolo_core.training.assigners.simota import assign_simota
from edgeyolo_core.training.assigners.task_aligned import assign_atss, assign_task_aligned
from edgeyolo_core.training.device import copy_to_device

ASSIGNERS: dict[str, Assigner] = {
    "simota": assign_simota,
    "atss": assign_atss,
    "task_aligned": assign_task_aligned,
    "anchor_shape": assign_by_anchor_shape,
    "anchor_cost": assign_by_anchor_cost,
}
# A target-cell pair needs under 100 bytes, so this limits an assigner to a tenth of the GPU memory.
_GPU_BYTES_PER_PAIR = 1000
# On a CPU, larger groups of images cost more in padding and cache misses than they save in calls.
_MAX_CPU_PAIRS = 200_000


class BatchAssignment(NamedTuple):
    """The positive cells of a batch and their targets.

    Every field except `loss_mask` has one row per positive cell, followed by padding rows for other cells. Removing
    those would make the host wait for a GPU to count them.
    """

    image_indices: Tensor
    cell_indices: Tensor
    boxes: Tensor
    classes: Tensor
    quality: Tensor
    """0 for a padding row."""
    weights: Tensor
    """1 for a positive cell, and 0 for a padding row."""
    loss_mask: Tensor
    """Of shape (batch, cells): 0 for an ignored cell, which is neither positive nor background, otherwise 1."""

    def gather_positives(self, values: Tensor) -> Tensor:
        """Return each row's entry in `values`, of shape (batch, cells, ...)."""
        return values[self.image_indices, self.cell_indices]

    def scatter_positives(self, values: Tensor) -> Tensor:
        """Return a (batch, cells, ...) tensor with the rows of `values` at the positive cells and zeros elsewhere."""
        dense = values.new_zeros(*self.loss_mask.shape, *values.shape[1:])
        dense[self.image_indices, self.cell_indices] = values * self.weights.view(-1, *[1] * (values.ndim - 1))
        return dense


@torch.no_grad()
def assign_batch(
    prediction: Prediction, targets: Sequence[Targets], assigner: str, options: AssignerOptions
) -> BatchAssignment:
    """Run `assigner`, a key of `ASSIGNERS`, with `options` on every image of `prediction`. `targets` are on the CPU."""
    cells = prediction.cells
    device = cells.device
    max_pair_count = _MAX_CPU_PAIRS
    if device.type == "cuda":
        max_pair_count = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_PAIR
    max_box_count = max(1, *(max(len(item.boxes), len(item.ignored_boxes)) for item in targets))
    group_size = max(1, max_pair_count // (max_box_count * len(cells)))
    groups = []
    for start in range(0, len(targets), group_size):
        images = slice(start, start + group_size)
        boxes, classes, ignored_boxes, ignored_classes = zip(*targets[images])
        is_object = [torch.ones(len(image_boxes), 1, dtype=torch.bool) for image_boxes in boxes]
        padded = PaddedTargets(*(_pad_rows(column, device) for column in (boxes, classes, is_object)))
        assignment = ASSIGNERS[assigner](prediction.select_images(images), padded, options)
        regions = _pad_rows(ignored_boxes, device)
        is_in_region = compute_inside_mask(regions, compute_center_offsets(regions, cells))
        if any((class_ids != ANY_CLASS).any() for class_ids in ignored_classes):
            # Objectness is common to all classes, so a cell counts as its best class, which is what inference reports.
            best_classes = prediction.classes[images].argmax(2)[:, None]
            region_classes = _pad_rows(ignored_classes, device)[..., None]
            is_in_region &= (region_classes == ANY_CLASS) | (region_classes == best_classes)
        is_ignored = is_in_region.any(1)
        if assignment.ignore_mask is not None:
            is_ignored |= assignment.ignore_mask
        groups.append(
            (
                assignment.is_positive,
                padded.boxes.gather(1, assignment.target_indices[..., None].expand(-1, -1, 4)),
                padded.classes.gather(1, assignment.target_indices),
                assignment.quality.where(assignment.is_positive, 0),
                assignment.is_positive | ~is_ignored,
            )
        )
    is_positive, cell_boxes, cell_classes, quality, loss_mask = (torch.cat(column) for column in zip(*groups))
    row_count = assignment.max_cells_per_target * sum(len(item.boxes) for item in targets)
    flat_indices = (~is_positive).flatten().byte().argsort(stable=True)[:row_count]
    rows = (flat_indices // len(cells), flat_indices % len(cells))
    return BatchAssignment(
        *rows, cell_boxes[rows], cell_classes[rows], quality[rows], is_positive[rows].float(), loss_mask.float()
    )


def _pad_rows(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack `tensors` on `device`, padded with zeros to an equal length of at least 1."""
    single_row = tensors[0].new_zeros(1, *tensors[0].shape[1:])
    return copy_to_device(pad_sequence([*tensors, single_row], batch_first=True)[:-1], device)
