"""Exposes the fields of settings dataclasses as ROS parameters."""

from __future__ import annotations

from dataclasses import Field, fields, replace
from typing import Any, Callable, Sequence, TypeVar

from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.node import Node

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.settings import Settings
from edgeyolo_ros.nodes.common.rclpy_compatibility import enable_dynamic_typing, get_parameter_overrides

SettingsT = TypeVar("SettingsT", bound=Settings)


def declare_settings(node: Node, settings_class: type[SettingsT], dynamic: bool | Sequence[str] = False) -> SettingsT:
    """Declare one parameter of `node` per field of `settings_class`, and return the validated values.

    The parameters are read-only unless `dynamic` is true or lists their names. The parameter `source` is declared
    without its credentials, which only the returned settings have.

    Raises:
        UserError: A value violates the constraint of its field.
    """
    values = {}
    overrides = get_parameter_overrides(node)
    for field in fields(settings_class):
        descriptor = ParameterDescriptor(
            description=field.metadata["description"],
            additional_constraints=field.metadata["rule"].description,
            read_only=not (dynamic if isinstance(dynamic, bool) else field.name in dynamic),
        )
        # The settings class validates types. rclpy would reject 1 for 1.0, with a traceback.
        enable_dynamic_typing(descriptor)
        # ROS flattens the mapping in `class_thresholds: {cone: 0.4}` to the parameter class_thresholds.cone.
        if any(name.startswith(f"{field.name}.") for name in overrides):
            raise UserError(f"{field.name} is a mapping, but must be {field.metadata['rule'].description}.")
        override = overrides.get(field.name)
        if field.name == "source" and override is not None and override.value is not None:
            # Any node can read a parameter, and its declaration is published on /parameter_events.
            node.declare_parameter(field.name, _redact_value(override.value), descriptor, ignore_override=True)
            values[field.name] = override.value
            continue
        # ROS passes the empty list in `classes: []` as a parameter without a value.
        is_empty_list = field.default == () and override is not None and override.value is None
        parameter = node.declare_parameter(
            field.name, _get_parameter_default(field), descriptor, ignore_override=is_empty_list
        )
        values[field.name] = parameter.value
    return settings_class(**values)


def add_settings_callback(node: Node, initial_settings: Sequence[Settings], callback: Callable[..., None]) -> None:
    """Call `callback` whenever a parameter of `node` that belongs to one of `initial_settings` is set.

    `callback` receives the set of those parameters' names, followed by the updated copy of each settings object. If
    validation or `callback` raises UserError, the change is rejected with that message as the reason.
    """
    current_settings = list(initial_settings)
    field_names = {name for settings in initial_settings for name in settings.get_field_names()}

    def on_set_parameters(parameters: list[Any]) -> SetParametersResult:
        values = {parameter.name: parameter.value for parameter in parameters}
        try:
            updated_settings = [_replace_fields(settings, values) for settings in current_settings]
            if assigned_names := field_names.intersection(values):
                callback(assigned_names, *updated_settings)
        except UserError as error:
            return SetParametersResult(successful=False, reason=str(error))
        current_settings[:] = updated_settings
        return SetParametersResult(successful=True)

    node.add_on_set_parameters_callback(on_set_parameters)


def warn_about_unknown_parameters(
    node: Node, settings_classes: Sequence[type[Settings]], output_names: Sequence[str] = ()
) -> None:
    """Warn, with a suggestion, of each startup parameter of `node` that is not in `settings_classes` or `output_names`.

    ROS ignores a misspelled parameter silently. It is not an error here, since one file may configure several nodes.
    """
    known_names = [name for settings_class in settings_classes for name in settings_class.get_field_names()]
    for name in get_parameter_overrides(node):
        if name not in (*known_names, *output_names) and not node.has_parameter(name):
            node.get_logger().warning(f"Ignoring unknown parameter {name!r}.{format_suggestion(name, known_names)}")


def format_parameter_help(settings_classes: Sequence[type[Settings]]) -> str:
    """Return the `--help` listing of each field of `settings_classes`: name, default, constraint and description."""
    return "\n".join(
        f"  {field.name} (default {_get_parameter_default(field)!r}; {field.metadata['rule'].description})\n"
        f"      {field.metadata['description']}"
        for settings_class in settings_classes
        for field in fields(settings_class)
    )


def _redact_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_redact_value(item) for item in value]
    return redact_credentials(value) if isinstance(value, str) else value


def _replace_fields(settings: Settings, values: dict[str, Any]) -> Settings:
    return replace(settings, **{name: values[name] for name in settings.get_field_names() if name in values})


def _get_parameter_default(field: Field[Any]) -> Any:
    # An empty list has no type in ROS, and a parameter dump that contains one cannot be loaded.
    return [""] if field.default == () else field.default
