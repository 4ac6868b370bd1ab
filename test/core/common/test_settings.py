import re

import pytest

from edgeyolo_core import UserError
from edgeyolo_core.common.detector_settings import BackendSettings, PostprocessSettings
from edgeyolo_core.common.settings import parse_size


@pytest.mark.parametrize(
    ("settings_class", "name", "value"),
    [
        (PostprocessSettings, "score_threshold", 25),
        (PostprocessSettings, "score_threshold", float("nan")),
        (PostprocessSettings, "score_threshold", "0.5"),
        (PostprocessSettings, "nms_iou", True),
        (PostprocessSettings, "agnostic_nms", "yes"),
        (PostprocessSettings, "classes", 0.5),
        (PostprocessSettings, "max_detections", -1),
        (PostprocessSettings, "max_detections", 2.5),
        (BackendSettings, "backend", "cuda"),
        (BackendSettings, "input_size", "640"),
        (BackendSettings, "input_size", "64000x64000"),
        (BackendSettings, "threads", -1),
        (BackendSettings, "tile", 31),
    ],
)
def test_settings_reject_invalid_value_and_state_constraint(settings_class, name, value):
    with pytest.raises(UserError, match=f"{name} is {re.escape(repr(value))}, but must be "):
        settings_class(**{name: value})


@pytest.mark.parametrize(
    ("name", "raw_value", "expected"),
    [
        ("score_threshold", 1, 1.0),
        ("max_detections", 5.0, 5),
        ("classes", [""], ()),
        ("classes", "traffic light", ("traffic light",)),
        ("classes", [1, 2], ("1", "2")),
    ],
)
def test_settings_normalize_value_to_field_type(name, raw_value, expected):
    value = getattr(PostprocessSettings(**{name: raw_value}), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(("text", "expected"), [("640x384", (640, 384)), (" 64 X 32", (64, 32)), ("0x32", None)])
def test_parse_size_returns_width_and_height(text, expected):
    assert parse_size(text) == expected
