"""Scoping of launch configurations: selects those that are arguments of one of this package's launch files.

launch keeps one dictionary for all files. It holds the including file's own arguments, such as a URDF `model`, and
everything passed to earlier includes. Only the include actions distinguish these from this file's arguments.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Collection, Mapping

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription
from launch.logging import get_logger
from launch.utilities import normalize_to_list_of_substitutions, perform_substitutions

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_ros.common.rcl_yaml import Sections, read_sections
from edgeyolo_ros.launch_support.plan import ParentScope

# A key of the launch context's globals: the (name, value) pairs passed to this package's launch files so far.
_PASSED_KEY = "edgeyolo_ros_passed_arguments"
_VISITOR_NAME = "visit_all_entities_and_collect_futures"


@dataclass(frozen=True)
class ScopedArguments:
    """The arguments that apply to one launch file, and the scope that it is included in."""

    # Excludes empty values, which count as unset.
    values: dict[str, str]
    # All names that the innermost include passes, declared or not.
    passed_names: list[str]
    is_included: bool
    parent: ParentScope


def resolve_arguments(context: Any, description: Any, names: Collection[str]) -> ScopedArguments:
    """Return the arguments for `description`, which launch is visiting in `context`, among `names`.

    An argument of an enclosing include, or of the command line, applies unless a launch file in between declares that
    name for itself.
    """
    configurations = context.launch_configurations
    ancestors = [entity for entity in _get_visited_entities() if entity is not description]
    includes = [entity for entity in ancestors if isinstance(entity, IncludeLaunchDescription)]
    passed_earlier = context.get_locals_as_dict().get(_PASSED_KEY, set())
    values: dict[str, str] = {}
    passed_names: list[str] = []
    shadowed: set[str] = set()
    for entity in ancestors:
        if isinstance(entity, LaunchDescription):
            shadowed.update(child.name for child in entity.entities if isinstance(child, DeclareLaunchArgument))
            continue
        for name_substitution, value_substitution in entity.launch_arguments:
            name = _evaluate_substitutions(context, name_substitution)
            if entity is ancestors[0]:
                passed_names.append(name)
            if name in names and name in configurations and name not in shadowed and name not in values:
                # A substitution depends on its scope, so it is evaluated again only if an earlier include has
                # overwritten its value.
                is_overwritten = entity is not includes[0] and (name, configurations[name]) in passed_earlier
                values[name] = (
                    _evaluate_substitutions(context, value_substitution) if is_overwritten else configurations[name]
                )

    passed_now = {(name, values[name]) for name in passed_names if name in values}
    context.extend_globals({_PASSED_KEY: passed_earlier | passed_now})
    if "use_sim_time" not in values and ("use_sim_time", configurations.get("use_sim_time")) in passed_earlier:
        get_logger(__name__).warning(
            "An earlier include has overwritten the parent's use_sim_time, if it had one. Pass it to this include too."
        )
    parent_values = {
        name: configurations[name]
        for name in names
        if configurations.get(name)
        and name not in values
        and (name in shadowed or (name, configurations[name]) not in passed_earlier)
    }
    use_sim_time = parent_values.pop("use_sim_time", "")
    if parent_values:
        ignored = ", ".join(f"{name}:={redact_credentials(value)}" for name, value in parent_values.items())
        get_logger(__name__).warning(
            f"Not applied, since the include does not pass them: {ignored}. Pass each one, empty to keep the default."
        )

    # `ros2 launch` wraps the file that it is given in a description with one include.
    is_top_level = len(ancestors) == 2 and includes == ancestors[:1] and ancestors[1].entities == includes
    nonempty_values = {name: value for name, value in values.items() if value}
    return ScopedArguments(
        nonempty_values, passed_names, not is_top_level, _get_parent_scope(configurations, use_sim_time)
    )


def _get_parent_scope(configurations: Mapping[str, Any], use_sim_time: str) -> ParentScope:
    """Read what launch_ros stores for `PushRosNamespace`, `SetParameter` and `SetParametersFromFile`."""
    # The first key is Foxy's.
    entries = [*configurations.get("ros_params", {}).items(), *configurations.get("global_params", [])]
    sections: Sections = {}
    for entry in entries:
        entry_sections = {"/**": {entry[0]: entry[1]}} if isinstance(entry, tuple) else read_sections(Path(entry))
        for pattern, parameters in entry_sections.items():
            sections.setdefault(pattern, {}).update(parameters)
    return ParentScope(configurations.get("ros_namespace") or "", sections, use_sim_time)


def _get_visited_entities() -> list[Any]:
    """Return the descriptions and includes that enclose the caller, innermost first.

    launch has no API for this, but every distribution visits entities with one recursive function.
    """
    entities = []
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == _VISITOR_NAME:
            entities.append(frame.f_locals["entity"])
        frame = frame.f_back
    if not entities:
        raise RuntimeError(f"This version of launch does not visit entities with {_VISITOR_NAME}.")
    return [entity for entity in entities if isinstance(entity, (LaunchDescription, IncludeLaunchDescription))]


def _evaluate_substitutions(context: Any, substitutions: Any) -> str:
    return perform_substitutions(context, normalize_to_list_of_substitutions(substitutions))
