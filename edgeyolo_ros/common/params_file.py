"""Read the detector's parameters in a ROS parameter file, and diagnose files that ROS cannot parse."""

from __future__ import annotations

import logging
import os
import posixpath
from pathlib import Path
from typing import Any, Sequence

from edgeyolo_core.common.detector_settings import BackendSettings
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.params_format import PARAMETERS_KEY
from edgeyolo_core.common.settings import STRING
from edgeyolo_ros.common.rcl_yaml import Sections, matches_node, read_sections, select_parameters

log = logging.getLogger(__name__)

_ENGINE_PARAMETERS = ("model", "cameras", *BackendSettings.get_field_names())


def get_ros_distro() -> str:
    """Return the name of the sourced ROS distribution, or "" without one."""
    return os.environ.get("ROS_DISTRO", "")


def read_engine_parameters(path: Path, node: str | None) -> dict[str, Any]:
    """Return the values that the file sets for the detector's `model`, `cameras` and `BackendSettings` fields.

    Args:
        path: The ROS parameter file.
        node: The detector's fully qualified name, or None to infer it from the file's sections.

    Raises:
        UserError: The file or a value is invalid, or `node` is None and cannot be inferred.
    """
    sections = read_sections(path)
    distro = get_ros_distro()
    node_name = f"/{node.strip('/')}" if node else _infer_detector_name(sections, path)
    skipped = [pattern for pattern in sections if not matches_node(pattern, node_name, distro)]
    if len(skipped) == len(sections) and not node:
        patterns = ", ".join(posixpath.join("/", pattern) for pattern in sections)
        available = f"only for {patterns}. Name the node with --node" if sections else "none"
        raise UserError(f"{path} has no {PARAMETERS_KEY} for {node_name}: {available}.")
    for pattern in skipped:
        if not set(sections[pattern]).isdisjoint(_ENGINE_PARAMETERS):
            message = "%s: the section %s is ignored, because the node is %s. Select another node with --node."
            log.warning(message, path, posixpath.join("/", pattern), node_name)

    parameters = select_parameters(sections, node_name, distro)
    for name in parameters:
        if name not in _ENGINE_PARAMETERS and (hint := format_suggestion(name, _ENGINE_PARAMETERS)):
            log.warning("%s: the detector has no parameter %r.%s", path, name, hint)
    selected = {
        name: _validate_value(name, value, path) for name, value in parameters.items() if name in _ENGINE_PARAMETERS
    }
    if not distro:
        foxy_parameters = select_parameters(sections, node_name, "foxy")
        if differing_names := [name for name in selected if foxy_parameters.get(name) != parameters[name]]:
            message = "%s resolves to a different %s on Foxy. For a node on Foxy, source ROS or set ROS_DISTRO=foxy."
            log.warning(message, path, " and ".join(differing_names))
    return selected


def check_params_files(argv: Sequence[str]) -> None:
    """Raise `UserError` if a `--params-file` in `argv` is invalid. rcl reports only "Error parsing a event"."""
    for flag, name in zip(argv, argv[1:]):
        if flag == "--params-file" and Path(name).is_file():
            read_sections(Path(name))


def _infer_detector_name(sections: Sections, path: Path) -> str:
    patterns = {posixpath.join("/", pattern) for pattern in sections}
    names = sorted(name for name in patterns if name.endswith("/detector") and "*" not in name)
    if len(names) > 1:
        raise UserError(f"{path} has sections for {' and '.join(names)}. Choose one with --node.")
    return names[0] if names else "/detector"


def _validate_value(name: str, value: Any, path: Path) -> Any:
    if isinstance(value, list) and name != "cameras":
        raise UserError(f"{path}: {name} must be a single value.")
    if name != "model":
        return value
    if not STRING.accepts(value):
        raise UserError(f"{path}: model is {value!r}, but must be a string. Put it in quotes.")
    return STRING.normalize(value)
