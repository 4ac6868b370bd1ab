"""CutMix for object detection: a rectangular patch of one sample replaces the same region of another."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.datasets.dataset import ANY_CLASS
from edgeyolo_core.structures.boxes import compute_box_sizes
from edgeyolo_core.training.data.affine_warp import SampleLabels, concatenate_labels, is_below_min_visibility


def apply_cutmix(
    canvas: np.ndarray, labels: SampleLabels, source: np.ndarray, source_labels: SampleLabels, patch_xyxy: np.ndarray
) -> SampleLabels:
    """Copy the region `patch_xyxy` of `source` onto `canvas`, and return the labels of both that remain visible.

    `labels` belong to `canvas`, and `source_labels` to `source`.
    """
    left, top, right, bottom = patch_xyxy.tolist()
    canvas[top:bottom, left:right] = source[top:bottom, left:right]
    patch_min = np.tile(patch_xyxy[:2], 2)
    patch_max = np.tile(patch_xyxy[2:], 2)
    pasted_xyxy = np.clip(source_labels.xyxy, patch_min, patch_max)
    pasted_area = compute_box_sizes(pasted_xyxy).prod(1)

    occluded_xyxy = np.clip(labels.xyxy, patch_min, patch_max)
    remaining_xyxy = labels.xyxy.copy()
    is_in_patch = occluded_xyxy == labels.xyxy
    for side in range(4):
        # A box shrinks only if the patch covers one of its sides entirely.
        is_covered = is_in_patch[:, side] & is_in_patch[:, (side + 1) % 4] & is_in_patch[:, (side + 3) % 4]
        remaining_xyxy[is_covered, side] = occluded_xyxy[is_covered, (side + 2) % 4]
    remaining_area = compute_box_sizes(labels.xyxy).prod(1) - compute_box_sizes(occluded_xyxy).prod(1)
    return concatenate_labels(
        [
            _select_visible_labels(labels, remaining_xyxy, remaining_area),
            _select_visible_labels(source_labels, pasted_xyxy, pasted_area),
        ]
    )


def _select_visible_labels(labels: SampleLabels, visible_xyxy: np.ndarray, visible_area: np.ndarray) -> SampleLabels:
    full_area = compute_box_sizes(labels.xyxy).prod(1)
    ignored = labels.ignored | is_below_min_visibility(compute_box_sizes(visible_xyxy), visible_area, full_area)
    is_visible = visible_area > 0
    class_id = np.where(ignored & ~labels.ignored, ANY_CLASS, labels.class_id)
    return SampleLabels(visible_xyxy[is_visible], class_id[is_visible], ignored[is_visible])
