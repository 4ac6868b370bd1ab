"""Mistakes in `label --prompt` that are reported before a model is loaded, so also without transformers."""

import pytest

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.labeling.zero_shot import prompt_labeler
from edgeyolo_core.labeling.zero_shot.prompts import parse_prompts
from edgeyolo_ros.cli import main


def test_parse_prompts_splits_at_first_equals_sign_and_normalizes_whitespace():
    prompts = parse_prompts(["traffic light= a  traffic\nlight ", "看板=a sign with x=1"])
    assert list(prompts.items()) == [("traffic light", "a traffic light"), ("看板", "a sign with x=1")]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["owlvit"], 'describe each class, as in --prompt cone="'),
        (["owlvit", "--prompt", ""], "--prompt is '', but must be CLASS=TEXT"),
        (["owlvit", "--prompt", "a cone"], "--prompt is 'a cone', but must be CLASS=TEXT"),
        (["owlvit", "--prompt", "=a cone"], "must be CLASS=TEXT"),
        (["owlvit", "--prompt", "cone="], "The prompt for 'cone' is empty"),
        (["owlvit", "--prompt", "cone= ... "], "The prompt for 'cone' is empty"),
        (["owlvit", "--prompt", "cone=a \udcff cone"], "Remove its unprintable characters"),
        (["owlvit", "--prompt", "cone=a cone", "--prompt", "Cone=a pylon"], "--prompt is given twice for 'Cone'"),
        (["owlvit", "--prompt", "a=a cone", "--prompt", "b=A cone"], "'a' and 'b' have the same prompt"),
        (["owlvit", "--prompt", "cone=a cone", "--tile", "320"], "--tile does not apply to --prompt"),
        (["owlvit", "--prompt", "cone=a cone", "--class-thresholds", "cones=0.1"], "Did you mean 'cone'?"),
        (["starter", "--prompt", "cone=a cone"], "--prompt needs a zero-shot detector, but MODEL is starter"),
        (["none", "--prompt", "cone=a cone"], "--prompt needs a zero-shot detector, but MODEL is none"),
        (["none", "--classes", "cone,cube"], "Separate the names with spaces"),
        (["run/best.onnx", "--prompt", "cone=a cone"], "--prompt needs a zero-shot detector"),
        (["owlvit", "--prompt", "cone=a cone"], "`prompts` extra"),
    ],
)
def test_label_rejects_invalid_classes_or_prompts_and_writes_nothing(
    arguments, expected_message, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(prompt_labeler, "is_installed", lambda module: False)
    model, *flags = arguments
    assert main(["label", model, str(SAMPLE_IMAGE_PATH), "--out", str(tmp_path / "data"), *flags]) == 1
    assert expected_message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
