import numpy as np
import pytest

from edgeyolo_core.backends.output_comparison import TOLERANCES, compare_outputs


def create_candidates(top_score):
    """Return one image's output: 200 disjoint 40x40 boxes, each scoring 3% less than the previous one."""
    indices = np.arange(200)
    x1 = indices * 50.0
    y1 = np.zeros(200)
    scores = top_score * 0.97**indices
    return np.stack([x1, y1, x1 + 40, y1 + 40, scores, indices % 3], 1)[None].astype(np.float32)


def perturb_candidates(candidates, shift_px=0, score_factor=1, class_offset=0):
    offsets = np.float32([shift_px, 0, shift_px, 0, 0, class_offset])
    return (candidates + offsets) * np.float32([1, 1, 1, 1, score_factor, 1])


@pytest.mark.parametrize("top_score", [0.1, 1e-3])
@pytest.mark.parametrize(
    ("perturbation", "expected_passing"),
    [
        ({}, "fp32 fp16 int8 calibrated"),
        ({"shift_px": 1}, "fp16 int8 calibrated"),
        ({"shift_px": 5}, "int8 calibrated"),
        ({"shift_px": 12}, ""),
        ({"score_factor": 1.1}, "fp16 int8 calibrated"),
        ({"score_factor": 0.5}, "int8 calibrated"),
        ({"score_factor": 0.2}, ""),
        ({"score_factor": 0}, ""),
        ({"class_offset": 1}, ""),
    ],
)
def test_compare_outputs_applies_tolerance_of_each_precision_to_low_scores(top_score, perturbation, expected_passing):
    expected = create_candidates(top_score)
    actual = perturb_candidates(expected, **perturbation)
    actual_passing = [
        name for name, tolerance in TOLERANCES.items() if compare_outputs(actual, expected, tolerance).passed
    ]
    assert actual_passing == expected_passing.split()


def test_compare_outputs_fails_on_one_missing_or_spurious_confident_candidate():
    without_object = create_candidates(0.2)
    with_object = without_object.copy()
    with_object[0, 0, 4] = 0.9
    missing = compare_outputs(without_object, with_object, TOLERANCES["int8"])
    assert not missing.passed
    assert str(missing).startswith("198 of the top 200 candidates match")
    assert str(missing).endswith("1 are missing and 0 spurious")
    spurious = compare_outputs(with_object, without_object, TOLERANCES["int8"])
    assert not spurious.passed
    assert spurious.spurious_count == 1


@pytest.mark.parametrize(("score", "expected_pass"), [(0.599, True), (0.9, False)])
def test_compare_outputs_allows_class_change_of_confident_box_only_on_tie(score, expected_pass):
    expected = create_candidates(0.6)
    actual = expected.copy()
    actual[0, 0, 4:] = score, 1
    assert compare_outputs(actual, expected, TOLERANCES["fp16"]).passed == expected_pass


def test_compare_outputs_fails_on_one_nan():
    expected = create_candidates(0.2)
    actual = expected.copy()
    actual[0, 150, 2] = np.nan
    result = compare_outputs(actual, expected, TOLERANCES["int8"])
    assert not result.passed
    assert str(result).startswith("1 candidates are NaN or infinite")


@pytest.mark.parametrize("score", [1e-4, 0])
def test_compare_outputs_accepts_any_subset_of_tied_cells_but_checks_boxes_and_scores(score):
    expected = create_candidates(0.2)
    expected[..., 4] = score
    subset = expected[:, 100:]
    tolerance = TOLERANCES["fp16"]
    assert compare_outputs(subset, expected, tolerance).passed
    assert not compare_outputs(perturb_candidates(subset, shift_px=25), expected, tolerance).passed
    assert not compare_outputs(subset + np.float32([0, 0, 0, 0, 1e-4, 0]), expected, tolerance).passed


def test_compare_outputs_accepts_sigmoid_more_precise_than_reference():
    actual = create_candidates(1e-6)
    expected = actual.copy()
    expected[..., 4] = np.round(actual[..., 4] / 6e-8) * 6e-8
    assert compare_outputs(actual, expected, TOLERANCES["fp32"]).passed


@pytest.mark.parametrize("fill_value", [-1, 0])
def test_compare_outputs_fails_on_output_of_only_padding_or_zeros(fill_value):
    expected = create_candidates(1e-4)
    assert not compare_outputs(np.full_like(expected, fill_value), expected, TOLERANCES["int8"]).passed
