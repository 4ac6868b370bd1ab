"""The verbs, run with `ros2 run` from the installed workspace."""

import json
import re
from pathlib import Path

import pytest

from edgeyolo_ros.cli import NODES, VERBS
from fixtures.paths import ROOT

pytestmark = pytest.mark.launch

RUN_ARGUMENTS = ("run", "edgeyolo_ros")


@pytest.mark.parametrize("verb", [*VERBS, *NODES])
def test_verb_prints_help_or_names_missing_extra(ros2, verb):
    command = ros2.start_command(*RUN_ARGUMENTS, verb, "--help")
    pattern = f"edgeyolo {verb}: .* extra" if command.wait() else f"usage: edgeyolo {verb}"
    assert re.search(pattern, command.read_output())


def test_share_directory_contains_configs_and_recipes(ros2):
    share_directory = Path(ros2.run_command("pkg", "prefix", "--share", "edgeyolo_ros").strip())
    for file in (*ROOT.glob("config/*"), *ROOT.glob("training/*")):
        assert (share_directory / file.relative_to(ROOT)).read_bytes() == file.read_bytes()


def test_doctor_passes_detection_check(ros2):
    assert re.search("ok +Detection +a person", ros2.run_command(*RUN_ARGUMENTS, "doctor"))


def test_demo_detects_person_over_dds(ros2):
    assert "Detected: 1 person" in ros2.run_command(*RUN_ARGUMENTS, "demo", "--seconds", "0.5")
    assert Path("edgeyolo_demo.jpg").read_bytes().startswith(b"\xff\xd8")


def test_detect_reports_class_name_set_by_export(ros2):
    Path("classes.txt").write_text("astronaut\n")
    ros2.run_command(*RUN_ARGUMENTS, "export", "starter", "--classes", "classes.txt", "-o", "renamed.onnx")
    ros2.run_command(
        *RUN_ARGUMENTS,
        "detect",
        "renamed.onnx",
        ROOT / "edgeyolo_core/media/astronaut.jpg",
        "--json",
        "detections.json",
    )
    assert [detection["class"] for detection in json.loads(Path("detections.json").read_text())["detections"]] == [
        "astronaut"
    ]
