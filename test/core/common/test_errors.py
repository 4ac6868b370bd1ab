import pytest

from edgeyolo_core.common.errors import format_suggestion

DETECTOR_KEYS = ["model", "score_threshold", "nms_iou", "max_detections", "input_size", "precision", "batch"]
RECIPE_KEYS = ["model", "size", "batch", "rate", "final_rate", "workers", "mixed_precision"]


@pytest.mark.parametrize(
    ("name", "choices", "expected"),
    [
        ("conf", DETECTOR_KEYS, "score_threshold"),
        ("imgsz", DETECTOR_KEYS, "input_size"),
        ("imgsz", RECIPE_KEYS, "size"),
        ("half", RECIPE_KEYS, "mixed_precision"),
        ("lr", RECIPE_KEYS, "rate"),
        ("LR0", RECIPE_KEYS, "rate"),
        ("batch_size", RECIPE_KEYS, "batch"),
        ("num_workers", RECIPE_KEYS, "workers"),
        ("--conf-thres", ["--nms-iou", "--score-threshold"], "--score-threshold"),
    ],
)
def test_format_suggestion_maps_synonym_to_valid_name(name, choices, expected):
    assert format_suggestion(name, iter(choices)) == f" Did you mean {expected!r}?"


@pytest.mark.parametrize(
    ("name", "choices", "expected"),
    [("learning_rate", RECIPE_KEYS, "rate"), ("iou_threshold", DETECTOR_KEYS, "nms_iou")],
)
def test_format_suggestion_prefers_synonym_to_similar_spelling(name, choices, expected):
    assert format_suggestion(name, choices) == f" Did you mean {expected!r}?"


def test_format_suggestion_corrects_misspelling():
    assert format_suggestion("presicion", DETECTOR_KEYS) == " Did you mean 'precision'?"


def test_format_suggestion_ignores_synonym_whose_target_is_not_a_choice():
    assert format_suggestion("lr", DETECTOR_KEYS) == ""
