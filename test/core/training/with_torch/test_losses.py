import math
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.training.assigners.base import AssignerOptions
from edgeyolo_core.training.assigners.batch_assignment import BatchAssignment, assign_batch
from edgeyolo_core.training.losses.detection_losses import LOSSES, compute_loss_sums
from edgeyolo_core.training.losses.iou import BOX_LOSSES, BoxPairs
from edgeyolo_core.training.losses.loss_terms import (
    compute_balanced_focal_loss,
    compute_distribution_focal_loss,
    compute_varifocal_loss,
)
from fixtures.heads import (
    CLOSING_PROGRESS,
    build_head,
    create_cell_grid,
    create_network_criterion,
    create_targets,
    decode_logits,
    decode_zero_logits,
)

LN2 = math.log(2)


@pytest.mark.parametrize("case", ["bce_giou", "bce_ciou_l1", "hybrid_giou", "hybrid_ciou_l1"])
def test_loss_and_gradient_match_official_implementation(shared_directory, case):
    reference = np.load(shared_directory / "parity/loss.npz")
    score_loss, box_loss = case.split("_")[:2]
    criterion = replace(
        create_network_criterion(),
        score_loss=score_loss,
        box_loss=box_loss,
        use_l1=case.endswith("l1"),
        bce_weights=(0.3, 0.3),
    )
    logits = torch.tensor(reference["raw"], requires_grad=True)
    size_hw = reference["image_hw"].tolist()
    targets = [create_targets(rows[rows.any(1)]) for rows in reference["targets"]]
    sums, positive_count = compute_loss_sums([decode_logits("edgeyolo", logits, size_hw)], targets, size_hw, criterion)
    (sums.sum() / positive_count).backward()
    assert (sums / positive_count).tolist() == pytest.approx(reference[f"loss_{case}"][1:], rel=1e-4)
    np.testing.assert_allclose(logits.grad, reference[f"grad_{case}"], rtol=1e-3, atol=1e-5)


# A 2x2 box at the origin, and a 2x4 target at (1, 1): the intersection is 2, the union 10, and the enclosing box 3x4.
ASPECT_PENALTY = 4 / math.pi**2 * (math.atan(0.5) - math.pi / 4) ** 2
EXPECTED_BOX_LOSSES = {
    "giou": 0.8 + 2 / 12,
    "diou": 0.8 + 2 / 25,
    "ciou": 0.8 + 2 / 25 + ASPECT_PENALTY**2 / (0.8 + ASPECT_PENALTY),
    "siou": 0.8 + (2 - math.exp(-1 / 9) - math.exp(-1 / 16) + (1 - math.exp(-0.5)) ** 4) / 2,
}


@pytest.mark.parametrize("name", BOX_LOSSES)
def test_box_loss_matches_manual_calculation(name):
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 1, 2, 4]], requires_grad=True)
    loss = BOX_LOSSES[name](BoxPairs(boxes, torch.tensor([1.0, 1, 2, 4])))
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([EXPECTED_BOX_LOSSES[name], 0], abs=1e-5)
    assert boxes.grad.isfinite().all()


def test_balanced_focal_loss_matches_manual_calculation_at_probability_one_half():
    assert compute_balanced_focal_loss(torch.zeros(2), torch.tensor([1.0, 0])).tolist() == pytest.approx(
        [3.75 / 4 * LN2, 11.25 / 4 * LN2]
    )


def test_varifocal_loss_weights_positive_by_target_and_negative_by_score():
    loss = compute_varifocal_loss(torch.tensor([math.log(4)] * 2), torch.tensor([0.6, 0]))
    expected = [-0.6 * (0.6 * math.log(0.8) + 0.4 * math.log(0.2)), -0.75 * 0.8**2 * math.log(0.2)]
    assert loss.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("distance", "bin_weights"), [(1.25, [0, 0.75, 0.25]), (-3, [1, 0, 0]), (9, [0, 0.01, 0.99])])
def test_distribution_focal_loss_interpolates_between_nearest_bins(distance, bin_weights):
    probabilities = [0.1, 0.6, 0.3]
    loss = compute_distribution_focal_loss(torch.tensor(probabilities).log() + 5, torch.tensor(float(distance)))
    assert loss.item() == pytest.approx(-np.dot(bin_weights, np.log(probabilities)))


def test_create_class_targets_applies_label_smoothing():
    rows = create_network_criterion(label_smoothing=0.1).create_class_targets(torch.tensor([2]), 3)
    assert rows.tolist() == [pytest.approx([0.05, 0.05, 0.95])]


def compute_terms(name, prediction, positives, size_hw=(64, 64), **settings):
    """Each of `positives` is a cell index in image 0, the cxcywh of a target of class 1, and the quality."""
    padding_row = (7, 0, 0, 0, 0, 0)
    rows = torch.tensor([*positives, padding_row]).float()
    criterion = create_network_criterion(name, **settings)
    cell_indices = rows[:, 0].long()
    assignment = BatchAssignment(
        image_indices=torch.zeros_like(cell_indices),
        cell_indices=cell_indices,
        boxes=rows[:, 1:5],
        classes=torch.ones_like(cell_indices),
        quality=rows[:, 5],
        weights=torch.tensor([1.0] * len(positives) + [0.0]),
        loss_mask=torch.ones(prediction.boxes.shape[:2]),
    )
    terms, normalizer = LOSSES[criterion.settings.loss](prediction, assignment, criterion, size_hw)
    return torch.stack(terms), float(normalizer)


def test_per_quality_loss_matches_manual_calculation():
    # The first cell predicts a square of 128, with all 17 bins equally likely. The object has a quarter of its area.
    terms, normalizer = compute_terms("ppyoloe_s", decode_zero_logits("ppyoloe_s"), [(0, 4, 4, 64, 64, 0.4)])
    box_loss = 0.4 * (2.5 * 0.75 + 0.5 * math.log(17))
    class_loss = 0.4 * LN2 + (84 * 2 - 1) * 0.75 / 4 * LN2
    assert (terms.tolist(), normalizer) == (pytest.approx([box_loss, 0, class_loss]), pytest.approx(0.4))


def test_per_quality_loss_regresses_each_side_distance():
    logits = torch.full((1, 84, 70), -40.0)
    # From (12, 4), the object's sides are 1, 0, 3 and 5 strides away.
    logits[0, 1, [1, 17, 34 + 3, 51 + 5]] = 0
    assert compute_terms("ppyoloe_s", decode_logits("ppyoloe_s", logits), [(1, 20, 24, 32, 40, 1)])[0][0] < 1e-4


def test_per_quality_loss_uses_product_of_objectness_and_class_score():
    terms, _ = compute_terms("edgeyolo", decode_zero_logits("edgeyolo"), [(0, 0, 0, 8, 8, 1)], loss="per_quality")
    assert terms.tolist() == pytest.approx([0, 0, math.log(4) - 167 * 0.75 / 16 * math.log(0.75)], abs=1e-5)


def test_per_level_loss_matches_manual_calculation():
    # Each predicted box equals its anchor. The first object has four times that area, and the other two are exact.
    prediction = decode_zero_logits("yolov7", batch_size=2)
    prediction.objectness[:] = 1
    terms, normalizer = compute_terms(
        "yolov7", prediction, [(0, 4, 4, 24, 32, 0), (1, 4, 4, 19, 36, 0), (192, 8, 8, 36, 75, 0)]
    )
    background_loss = math.log(1 + math.e)
    objectness = 4 * (background_loss - (0.25 + 1) / 384) + (background_loss - 1 / 96) + 0.4 * background_loss
    expected = [0.05 * 0.75 / 2, 0.7 * (64 / 640) ** 2 * objectness, 0.3 * 2 / 80 * 2 * LN2]
    assert (terms / normalizer / 64).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("size_hw", "expected_gradient"),
    [
        # The 12x16 box is inside the 24x32 object and 2 pixels left of its center. Per pixel, the loss
        # falls by 2 x 2 / 40^2 along x, and by 16 / 768 and 12 / 768 with the width and the height.
        ((64, 128), [-0.07 * 128 / 400, 0, -0.07 * 128 / 48, -0.07 * 64 / 64]),
        ((6400, 6400), [-0.07 * 6400 / 400, 0, -5, -5]),
    ],
)
def test_per_image_loss_has_darknet_box_gradient(size_hw, expected_gradient):
    logits = torch.zeros(1, 252, 7, requires_grad=True)
    terms, normalizer = compute_terms("yolov4", decode_logits("yolov4", logits), [(0, 6, 4, 24, 32, 0)], size_hw)
    terms.sum().backward()
    assert (terms.tolist(), normalizer) == (pytest.approx([0.07 * (0.75 + 4 / 1600), 252 * LN2, 2 * LN2]), 1)
    assert logits.grad[0, 0].tolist() == pytest.approx([*expected_gradient, -0.5, 0.5, -0.5], abs=1e-5)


def test_auxiliary_head_trains_on_coarse_lead_assignment_at_quarter_weight():
    torch.manual_seed(0)
    lead, auxiliary = (torch.randn(1, 252, 7, requires_grad=True) for _ in range(2))
    targets = [create_targets([(0, 26, 22, 30, 30)])]
    predictions = [decode_logits("yolov7", logits) for logits in (lead, auxiliary)]
    compute_loss_sums(predictions, targets, (64, 64), create_network_criterion("yolov7"))[0].sum().backward()
    assignments = (
        assign_batch(predictions[0], targets, "anchor_cost", AssignerOptions(0, role)) for role in ("lead", "auxiliary")
    )
    fine, coarse = (assignment.cell_indices[assignment.weights > 0] for assignment in assignments)
    assert [logits.grad[0, :, 5].nonzero()[:, 0].tolist() for logits in (lead, auxiliary)] == [
        fine.tolist(),
        coarse.tolist(),
    ]
    assert len(fine) < len(coarse)
    one_head, two_heads = (
        compute_loss_sums(
            predictions[:1] * head_count, [create_targets()], (64, 64), create_network_criterion("yolov7")
        )[0][1]
        for head_count in (1, 2)
    )
    assert two_heads.item() == pytest.approx(1.25 * one_head.item())


def test_loss_weights_multiply_their_terms():
    arguments = [decode_zero_logits("edgeyolo")], [create_targets([(0, 30, 30, 20, 20)])], (64, 64)
    unweighted, weighted = (
        compute_loss_sums(*arguments, create_network_criterion(progress=CLOSING_PROGRESS, **weights))[0]
        for weights in ({}, {"box_weight": 2, "objectness_weight": 3, "class_weight": 4})
    )
    assert (weighted / unweighted).tolist() == pytest.approx([2, 3, 4, 2])


@pytest.mark.parametrize(
    ("name", "settings", "expected_stages"),
    [
        ("edgeyolo", {"late": 0.1}, ["simota bce giou", "simota hybrid giou", "simota hybrid ciou"]),
        ("ppyoloe_s", {}, ["atss varifocal giou", "task_aligned varifocal giou", "task_aligned varifocal giou"]),
        ("yolov7", {}, ["anchor_cost bce ciou"] * 3),
        ("yolov4", {"box_loss": "siou"}, ["anchor_shape bce siou"] * 2 + ["anchor_shape bce ciou"]),
        (
            "edgeyolo",
            {"loss": "per_quality", "assigner": "task_aligned", "early": 0},
            ["task_aligned varifocal giou"] * 3,
        ),
    ],
)
def test_create_criterion_switches_assigner_and_losses_by_stage(name, settings, expected_stages):
    criteria = [create_network_criterion(name, progress, **settings) for progress in (0.3, 0.75, CLOSING_PROGRESS)]
    assert [f"{item.assigner} {item.score_loss} {item.box_loss}" for item in criteria] == expected_stages
    assert [item.use_l1 for item in criteria] == [False, False, True]


def test_hybrid_loss_weights_are_resampled_at_each_step():
    assert len({*create_network_criterion(step=5).bce_weights, *create_network_criterion(step=6).bce_weights}) == 4


@pytest.mark.parametrize("name", ["edgeyolo", "ppyoloe_s", "yolov7", "yolov4"])
@pytest.mark.parametrize("box_loss", BOX_LOSSES)
@pytest.mark.parametrize("signs", ["positive", "negative", "mixed"])
def test_loss_is_finite_for_extreme_fp16_logits_and_empty_box(name, box_loss, signs):
    shape = 1, len(decode_zero_logits(name).cells), 70 if name == "ppyoloe_s" else 7
    random_signs = torch.randint(2, shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    sign_patterns = {"positive": random_signs.abs(), "negative": -random_signs.abs(), "mixed": random_signs}
    logits = (60 * sign_patterns[signs]).half().requires_grad_()
    targets = create_targets([(0, 30, 30, 20, 20), (1, 10, 10, 0, 0)])
    sums, _ = compute_loss_sums(
        [decode_logits(name, logits)],
        [targets],
        (64, 64),
        create_network_criterion(name, CLOSING_PROGRESS, closing_box_loss=box_loss),
    )
    sums.sum().backward()
    assert sums.isfinite().all()
    assert logits.grad.isfinite().all()
    assert logits.grad.any()


@pytest.mark.parametrize("name", ["edgeyolo", "ppyoloe_s", "yolov7", "yolov4"])
def test_background_loss_excludes_ignored_region(name):
    unmasked, half_masked = (
        compute_loss_sums(
            [decode_zero_logits(name)], [create_targets(ignored=ignored)], (64, 64), create_network_criterion(name)
        )[0]
        for ignored in ([], [(16, 32, 32, 64)])
    )
    assert (unmasked > 0).sum() == 1
    assert half_masked.tolist() == pytest.approx((unmasked / 2).tolist())


@pytest.mark.parametrize("name", ["edgeyolo", "ppyoloe_s", "yolov7", "yolov4"])
@pytest.mark.parametrize("progress", [0, CLOSING_PROGRESS])
def test_loss_reads_no_tensor_value_on_host(name, progress):
    """A meta tensor has no values, so an operation that would synchronize with a GPU raises an error."""
    head = build_head(name).to("meta")
    cells = create_cell_grid(head, (64, 64))
    logits = torch.empty(2, len(cells), 7 if head.has_objectness else 70, device="meta", requires_grad=True)
    targets = [create_targets([(0, 30, 30, 20, 20)], ignored=[(8, 8, 9, 9)]), create_targets()]
    criterion = create_network_criterion(name, progress)
    compute_loss_sums([head.decode(logits, cells)], targets, (64, 64), criterion)[0].sum().backward()
    assert logits.grad.shape == logits.shape


def test_object_inside_ignored_region_still_has_loss():
    targets = create_targets([(0, 30, 30, 20, 20)], ignored=[(32, 32, 64, 64)])
    sums, positive_count = compute_loss_sums(
        [decode_zero_logits("edgeyolo")], [targets], (64, 64), create_network_criterion()
    )
    assert sums[1].item() == pytest.approx(positive_count.item() * LN2)
    assert positive_count >= 1
