import math
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.training.assigners import batch_assignment
from edgeyolo_core.training.assigners.base import AssignerOptions, PaddedTargets, Targets
from edgeyolo_core.training.assigners.batch_assignment import ASSIGNERS, assign_batch
from fixtures.heads import create_targets, decode_logits, decode_zero_logits

DEFAULT_OPTIONS = AssignerOptions(anchor_iou=0.213)


def run_assigner(name, prediction, targets, options):
    """Return the rows of the positive cells of a single image."""
    is_object = torch.ones(1, len(targets.boxes), 1, dtype=torch.bool)
    assignment = ASSIGNERS[name](
        prediction, PaddedTargets(targets.boxes[None], targets.classes[None], is_object), options
    )
    cell_indices = assignment.is_positive[0].nonzero()[:, 0]
    assert len(cell_indices) <= assignment.max_cells_per_target * len(targets.boxes)
    return SimpleNamespace(
        cell_indices=cell_indices,
        target_indices=assignment.target_indices[0, cell_indices],
        quality=assignment.quality[0, cell_indices],
    )


def get_cell_coordinates(prediction, cell_indices):
    """Return the column, row, stride and optional anchor size of each cell."""
    return {tuple(row) for row in prediction.cells[cell_indices].int().tolist()}


def find_cell_index(prediction, *coordinates):
    return prediction.cells.tolist().index(list(coordinates))


def create_box_with_iou(box, iou):
    return torch.tensor([box[0], box[1], box[2] * iou, box[3]])


@pytest.mark.parametrize("image_index", [0, 2])
def test_simota_matches_official_implementation(shared_directory, image_index):
    reference = np.load(shared_directory / "parity/loss.npz")
    prediction = decode_logits("edgeyolo", torch.tensor(reference["raw"]), reference["image_hw"].tolist())
    prediction = prediction.select_images(slice(image_index, image_index + 1))
    assignment = run_assigner(
        "simota",
        prediction,
        create_targets([row for row in reference["targets"][image_index] if row.any()]),
        DEFAULT_OPTIONS,
    )
    matched_targets = np.full(len(prediction.cells), -1)
    iou = np.zeros(len(prediction.cells))
    matched_targets[assignment.cell_indices] = assignment.target_indices
    iou[assignment.cell_indices] = assignment.quality
    assert matched_targets.tolist() == reference["matched_gt"][image_index].tolist()
    assert iou == pytest.approx(reference["matched_iou"][image_index], abs=1e-5)


def test_atss_selects_anchors_above_mean_plus_standard_deviation():
    # The object equals the anchor of cell (7, 7). The 27 IoUs are 1, 4 x 0.667, 4 x 0.471, 9 x 0.25 and 9 x 0.0625, so
    # the threshold is 0.310 + 0.254. Each cell of stride 8 predicts a square of 128.
    prediction = decode_zero_logits("ppyoloe_s", (128, 128))
    assignment = run_assigner("atss", prediction, create_targets([(0, 60, 60, 40, 40)]), DEFAULT_OPTIONS)
    assert get_cell_coordinates(prediction, assignment.cell_indices) == {
        (7, 7, 8),
        (6, 7, 8),
        (8, 7, 8),
        (7, 6, 8),
        (7, 8, 8),
    }
    assert assignment.quality.tolist() == pytest.approx([40**2 / 128**2] * 5)


def test_atss_resolves_conflicts_by_iou_and_excludes_cells_outside_box():
    prediction = decode_zero_logits("ppyoloe_s", (128, 128))
    assignment = run_assigner(
        "atss", prediction, create_targets([(0, 60, 60, 40, 40), (0, 68, 60, 40, 40)]), DEFAULT_OPTIONS
    )
    target_by_cell = dict(zip(assignment.cell_indices.tolist(), assignment.target_indices.tolist()))
    assert [target_by_cell[find_cell_index(prediction, column, 7, 8)] for column in (6, 7, 8, 9)] == [0, 0, 1, 1]
    thin_assignment = run_assigner("atss", prediction, create_targets([(0, 60, 60, 40, 10)]), DEFAULT_OPTIONS)
    assert {row for _, row, _ in get_cell_coordinates(prediction, thin_assignment.cell_indices)} == {7}


def test_task_aligned_selects_top_13_and_normalizes_quality_to_max_iou():
    prediction = decode_zero_logits("ppyoloe_s")
    box = (16, 16, 32, 32)
    prediction.boxes[:] = create_box_with_iou(box, 0.1)
    cells = [find_cell_index(prediction, column, row, 8) for row in range(4) for column in range(4)]
    for rank, cell in enumerate(cells):
        prediction.boxes[0, cell] = create_box_with_iou(box, 0.9 - 0.02 * rank)
    prediction.boxes[0, find_cell_index(prediction, 4, 0, 8)] = create_box_with_iou(box, 1)
    # The best box has a confidence near 0, the second best has 1/4, and all others have 1/2.
    prediction.classes[0, cells[0], 1] = -9
    prediction.classes[0, cells[1], 1] = -math.log(3)
    assignment = run_assigner("task_aligned", prediction, create_targets([(1, *box)]), DEFAULT_OPTIONS)
    assert assignment.cell_indices.tolist() == cells[1:14]
    assert assignment.quality[:3].tolist() == pytest.approx(
        [0.88 * (0.88 / 0.86) ** 6 / 2, 0.88, 0.88 * (0.84 / 0.86) ** 6], rel=1e-4
    )


def test_task_aligned_resolves_conflict_by_iou():
    prediction = decode_zero_logits("ppyoloe_s")
    prediction.boxes[:] = torch.tensor([4, 4, 5, 6])
    prediction.classes[..., 1] = -9
    assignment = run_assigner(
        "task_aligned", prediction, create_targets([(0, 4, 4, 6, 6), (1, 4, 4, 5, 6)]), DEFAULT_OPTIONS
    )
    assert (assignment.cell_indices.tolist(), assignment.target_indices.tolist()) == ([0], [1])


@pytest.mark.parametrize(
    ("anchor_iou", "expected"),
    [
        # The anchors' shape IoUs with 40x60 are 0.08, 0.29, 0.47; 0.73, 0.50, 0.23; 0.15 and less.
        (0.213, {(12, 6, 8, 19, 36), (12, 6, 8, 40, 28), (6, 3, 16, 36, 75), (6, 3, 16, 76, 55), (6, 3, 16, 72, 146)}),
        (1, {(6, 3, 16, 36, 75)}),
    ],
)
def test_anchor_shape_selects_center_cell_anchors_by_shape_iou(anchor_iou, expected):
    prediction = decode_zero_logits("yolov4", (128, 128))
    assignment = run_assigner(
        "anchor_shape", prediction, create_targets([(0, 100, 50, 40, 60)]), AssignerOptions(anchor_iou)
    )
    assert get_cell_coordinates(prediction, assignment.cell_indices) == expected


def test_anchor_shape_ignores_negative_cell_above_iou_threshold():
    prediction = decode_zero_logits("yolov4", (128, 128))
    box = (100, 50, 40, 60)
    prediction.boxes[:] = create_box_with_iou(box, 0.69)
    positive_index = find_cell_index(prediction, 6, 3, 16, 36, 75)
    prediction.boxes[0, [5, positive_index]] = create_box_with_iou(box, 0.71)
    assignment = assign_batch(prediction, [create_targets([(0, *box)])], "anchor_shape", DEFAULT_OPTIONS)
    assert (assignment.loss_mask[0] == 0).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    ("head_role", "cells"),
    [("lead", {(3, 2), (2, 2), (3, 3)}), ("auxiliary", {(3, 2), (2, 2), (3, 3), (4, 2), (3, 1)})],
)
def test_anchor_cost_selects_lowest_cost_anchors_in_neighboring_cells(head_role, cells):
    # The center is at (3.25, 2.75) cells. Only the first level's anchors are within 4 times 16x16. With IoUs of 0.95,
    # 9 candidates sum to 8.55 and 15 to 14.25, so the one with the highest cost is excluded.
    prediction = decode_zero_logits("yolov7")
    box = (26, 22, 16, 16)
    prediction.boxes[:] = create_box_with_iou(box, 0.95)
    prediction.objectness[0, find_cell_index(prediction, 3, 2, 8, 19, 36)] = -5
    assignment = run_assigner("anchor_cost", prediction, create_targets([(0, *box)]), AssignerOptions(0, head_role))
    candidates = {(*cell, 8, *anchor) for cell in cells for anchor in ((12, 16), (19, 36), (40, 28))}
    assert get_cell_coordinates(prediction, assignment.cell_indices) == candidates - {(3, 2, 8, 19, 36)}


@pytest.mark.parametrize(("head_role", "expected_count"), [("single", 9), ("lead", 13), ("auxiliary", 18)])
def test_anchor_cost_doubles_max_k_for_two_heads(head_role, expected_count):
    # Five anchors are within 4 times 30x30, in 3 or 5 cells.
    prediction = decode_zero_logits("yolov7")
    box = (26, 22, 30, 30)
    prediction.boxes[:] = create_box_with_iou(box, 0.93)
    assignment = run_assigner("anchor_cost", prediction, create_targets([(0, *box)]), AssignerOptions(0, head_role))
    assert len(assignment.cell_indices) == expected_count


@pytest.mark.parametrize("assigner", ASSIGNERS)
@pytest.mark.parametrize("box", [(17, 17, 2, 2), (32, 33, 64, 2), (63, 63, 2, 2)])
def test_assigner_gives_positive_cell_to_tiny_or_thin_object(assigner, box):
    prediction = decode_zero_logits("yolov7" if "anchor" in assigner else "ppyoloe_s")
    assert len(run_assigner(assigner, prediction, create_targets([(0, *box)]), DEFAULT_OPTIONS).cell_indices) >= 1


@pytest.mark.parametrize("assigner", ASSIGNERS)
@pytest.mark.parametrize("box_counts", [[(9, 0), (0, 2), (1, 1), (0, 0), (25, 3)], [(0, 0), (0, 0)]])
def test_padding_to_longest_image_does_not_change_assignment(assigner, box_counts, monkeypatch):
    torch.manual_seed(0)
    name = "yolov7" if "anchor" in assigner else "edgeyolo"
    logits = torch.randn(len(box_counts), len(decode_zero_logits(name, (64, 96)).cells), 8)
    logits[..., 2:4] += 1

    def sample_boxes(count):
        return torch.rand(count, 4) * torch.tensor([96, 64, 50, 50]) + torch.tensor([0, 0, 2, 2])

    targets = [
        Targets(
            sample_boxes(object_count),
            torch.randint(3, (object_count,)),
            sample_boxes(ignored_count),
            torch.randint(-1, 3, (ignored_count,)),
        )
        for object_count, ignored_count in box_counts
    ]
    prediction = decode_logits(name, logits, (64, 96))

    def assign_in_groups(max_pair_count):
        monkeypatch.setattr(batch_assignment, "_MAX_CPU_PAIRS", max_pair_count)
        *row_fields, weights, loss_mask = assign_batch(prediction, targets, assigner, DEFAULT_OPTIONS)
        return [*(rows[weights > 0] for rows in row_fields), loss_mask]

    torch.testing.assert_close(assign_in_groups(10**9), assign_in_groups(1))
