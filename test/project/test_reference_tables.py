"""Compares the manual's tables with the code. test/ros/nodes/test_reference.py covers those that need a node."""

import ast
import re
from dataclasses import fields
from importlib import import_module

import pytest
import yaml

from edgeyolo_core.backends.registry import BACKENDS
from edgeyolo_core.common.detector_settings import BackendSettings
from edgeyolo_core.export.convert import CONVERTERS
from edgeyolo_core.imaging.encodings import ENCODINGS
from edgeyolo_core.model_zoo.registry import KNOWN_MODELS
from edgeyolo_core.models.catalog import CATALOG, format_network_name
from edgeyolo_ros.launch_support.arguments import DETECTOR, DRONE, RGBD
from fixtures.manual import extract_names, read_table
from fixtures.paths import ROOT


def get_choices(group, name):
    (item,) = (item for item in fields(group) if item.name == name)
    return set(item.metadata["rule"].description[len("one of ") :].split(", ")) - {"auto"}


def list_ast_nodes(path, function):
    tree = ast.parse((ROOT / path).read_text())
    (definition,) = (node for node in ast.walk(tree) if getattr(node, "name", "") == function)
    return list(ast.walk(definition))


@pytest.mark.parametrize("node", ["detector", "locator", "camera"])
def test_documented_parameters_match_settings_and_defaults(node):
    groups = pytest.importorskip(f"edgeyolo_ros.nodes.{node}.node", exc_type=ImportError).SETTINGS
    rows = read_table("positions.md" if node == "locator" else "nodes.md", "Parameter", f"`{node}`")
    documented = {name: yaml.safe_load(row[1].strip("`")) for row in rows for name in extract_names([row])}
    assert documented == {i.name: [""] if i.default == () else i.default for group in groups for i in fields(group)}


@pytest.mark.parametrize("launch_file", [DETECTOR, RGBD, DRONE], ids=lambda launch_file: launch_file.name)
def test_documented_launch_arguments_match_launch_file(launch_file):
    rows = [row for row in read_table("launch.md", "Launch argument") if row[1] == "all" or launch_file.name in row[1]]
    assert extract_names(rows) == set(launch_file.own_arguments)


def test_documented_diagnostic_states_match_source():
    functions = {
        "detector/diagnostics": "_evaluate_state",
        "detector/topic_input": "find_problem",
        "detector/source_input": "find_problem",
        "common/frame_capture": "find_problem",
    }
    returned = [
        node.elts[1]
        for module, function in functions.items()
        for node in list_ast_nodes(f"edgeyolo_ros/nodes/{module}.py", function)
        if _is_triple(node)
    ]
    model_and_lifecycle_states = {"loading model", "building engine", "unconfigured", "inactive", "finalized"}
    assert (
        extract_names(read_table("nodes.md", "State"))
        == {n.value for n in returned if isinstance(n, ast.Constant)} | model_and_lifecycle_states
    )


def _is_triple(node):
    return isinstance(node, ast.Tuple) and len(node.elts) == 3


def test_documented_encodings_match_decoders():
    listed = {name.lower() for name in extract_names(read_table("inputs.md", "Type", "Encodings")[:-1], 1)}
    colors = {name for name in listed if name.isalpha() and name[:3] in ("bgr", "rgb")}
    in_both_depths = {name + bits for name in colors for bits in ("8", "16")}
    assert (listed - colors) | in_both_depths == {name for name in ENCODINGS if not name.startswith("bayer")}


def test_documented_backends_match_registry():
    assert (
        extract_names(read_table("backends.md", "Backend")) == set(BACKENDS) == get_choices(BackendSettings, "backend")
    )


def test_documented_import_formats_match_converters():
    assert extract_names(read_table("importing.md", "`--from`")) == set(CONVERTERS) - {"edgeyolo"}


def test_documented_pretrained_models_match_registry():
    listed = extract_names(read_table("models.md", "Names")) - {"-visdrone"}
    assert listed | {name.replace("-coco", "-visdrone") for name in listed} == set(KNOWN_MODELS)


def test_documented_networks_match_catalog():
    rows = [re.findall("`(.+?)`", row[1]) for row in read_table("networks.md", "Family")]
    listed = {row[0].split("-")[0] + name if name[0] == "-" else name for row in rows for name in row}
    assert listed == set(map(format_network_name, CATALOG))


def test_documented_assigners_and_losses_match_registries():
    pytest.importorskip("torch")
    from edgeyolo_core.training.assigners import batch_assignment
    from edgeyolo_core.training.losses import detection_losses, settings

    assert extract_names(read_table("networks.md", "Name", "Assigners")) == set(batch_assignment.ASSIGNERS)
    assert extract_names(read_table("networks.md", "Name", "Losses")) == set(detection_losses.LOSSES)
    assert get_choices(settings.LossSettings, "assigner") == set(batch_assignment.ASSIGNERS)
    assert get_choices(settings.LossSettings, "loss") == set(detection_losses.LOSSES)


def test_documented_recipes_match_files():
    assert extract_names(read_table("training.md", "Recipe")) == {
        f"training/{path.name}" for path in ROOT.glob("training/*.yaml")
    }


def test_documented_limits_match_constants():
    """Each row names its constant in an HTML comment."""
    modules = {
        name: ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in ROOT.glob("edgeyolo_core/**/*.py")
        for name in re.findall(r"^(MAX_\w+) =", path.read_text(), re.M)
    }
    documented = {}
    for _, cell in read_table("limits.md", "Input"):
        value, unit, name = re.fullmatch(r"([\d,]+) (?:([MG]B) )?<!--(\w+)-->", cell).groups()
        documented[name] = int(value.replace(",", "")) * {None: 1, "MB": 10**6, "GB": 10**9}[unit]
    assert len(documented) > 10
    assert documented == {name: getattr(import_module(modules[name]), name) for name in documented}
