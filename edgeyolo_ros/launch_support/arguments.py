"""The arguments of each launch file, and their conversion from text to parameter values."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Iterable, Mapping

from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.yaml_io import parse_yaml
from edgeyolo_ros.common.package_share import find_share_file
from edgeyolo_ros.common.rcl_yaml import BOOLEANS, read_sections
from edgeyolo_ros.launch_support.parameter_schema import ParameterSpec, load_schema

# launch reads these launch configurations itself.
_LAUNCH_OPTIONS = ("launch-prefix", "launch-prefix-filter", "emulate_tty", "sigterm_timeout", "sigkill_timeout")
_COMMON_ARGUMENTS = {
    "image": "The image topic, which the detector publishes if source is set; by default, image.",
    "namespace": "The namespace of all nodes.",
    "params_file": "A ROS parameter file. Launch arguments override it.",
    "rviz": "true also starts RViz.",
    "respawn": "true restarts a node that exits.",
    "required": "true shuts down the launch when a node exits. That is the default unless this file is included.",
}
_LOCATOR_ARGUMENTS = {
    "camera_info": "The image's CameraInfo topic; by default, camera_info in the image topic's namespace.",
    "fixed_frame": "RViz's fixed frame; by default, world_frame if set, and else camera_link (rgbd) or map (drone).",
    "locator_params_file": "A ROS parameter file for the locator only. It overrides params_file.",
}


@dataclass(frozen=True)
class LaunchFile:
    """One of the files in launch/. `own_arguments` describes its arguments that are not node parameters."""

    name: str
    nodes: tuple[str, ...]
    own_arguments: Mapping[str, str]
    # From node name to the file in config/ that replaces some of its defaults.
    preset_files: Mapping[str, str] = field(default_factory=dict)

    def read_preset(self, node: str) -> dict[str, Any]:
        """Return the parameter values that this launch file presets for `node`."""
        if node not in self.preset_files:
            return {}
        return read_sections(find_share_file(f"config/{self.preset_files[node]}"))["/**"]


DETECTOR = LaunchFile("detector", ("detector", "camera"), _COMMON_ARGUMENTS)
RGBD = LaunchFile(
    "rgbd",
    ("detector", "locator"),
    {
        **_COMMON_ARGUMENTS,
        **_LOCATOR_ARGUMENTS,
        "depth": "The topic of the depth image, registered to the color image; by default, depth.",
        "depth_info": "The depth image's CameraInfo topic; by default, camera_info in the depth topic's namespace.",
    },
    {"detector": "rgbd_detector.yaml", "locator": "rgbd_locator.yaml"},
)
DRONE = LaunchFile(
    "drone",
    ("detector", "locator"),
    {
        **_COMMON_ARGUMENTS,
        **_LOCATOR_ARGUMENTS,
        "pose": "The drone's PoseStamped topic. With neither this nor odometry, the camera's pose comes from TF.",
        "odometry": "The drone's Odometry topic.",
        "fix": "The drone's NavSatFix topic, for geographic positions.",
        "gimbal": "The gimbal's QuaternionStamped topic, which replaces the mount angles. It needs pose or odometry.",
        "range": "The downward rangefinder's Range topic, which replaces ground_z_m.",
        "pitch_deg": "Short for mount_pitch_deg: 0 is forward, 90 straight down. Required without TF or gimbal.",
    },
    {"detector": "drone_detector.yaml", "locator": "drone_locator.yaml"},
)


def describe_arguments(launch_file: LaunchFile) -> dict[str, tuple[str, str]]:
    """Return the default, as text, and the description of every argument of `launch_file`, for `--show-args`."""
    arguments = {name: ("", description) for name, description in launch_file.own_arguments.items()}
    schema = load_schema()
    for node in launch_file.nodes:
        preset = launch_file.read_preset(node)
        for name, spec in schema[node].items():
            owners = ", ".join(owner for owner in launch_file.nodes if name in schema[owner])
            default = _format_value(preset.get(name, spec.default))
            arguments.setdefault(name, (default, f"[{owners}] {spec.description} Accepts {spec.constraint}."))
    if launch_file is DRONE:
        arguments["model"] = ("", "[detector] A model file or a known name. Required, here or in params_file.")
    return arguments


def validate_argument_names(launch_file: LaunchFile, names: Iterable[str]) -> None:
    """Raise `UserError` for any of `names` that `launch_file` does not declare, which ROS would ignore."""
    declared = describe_arguments(launch_file)
    for name in names:
        if name not in declared and name not in _LAUNCH_OPTIONS:
            hint = format_suggestion(name, declared)
            raise UserError(f"{launch_file.name}.launch.py has no argument {name!r}.{hint} --show-args lists them all.")


def parse_flag(name: str, text: str) -> bool:
    """Parse `text`, the value of the argument `name`, as a boolean. Raise `UserError` if it is not one."""
    value = {**BOOLEANS, "1": True, "0": False}.get(text)
    if value is None:
        raise UserError(f"{name}:={text} must be true or false.")
    return value


def parse_parameter(name: str, text: str, spec: ParameterSpec) -> Any:
    """Convert `text` to the type that `spec` declares, not to the type that YAML would infer.

    Raise `UserError`, naming the parameter `name`, if `text` is not of that type. The node checks the range.
    """
    if isinstance(spec.default, bool):
        return parse_flag(name, text)
    if isinstance(spec.default, list):
        return _parse_list(name, text)
    if spec.accepts_list and text.startswith("["):
        with suppress(UserError):
            return _parse_list(name, text)
    if spec.is_text:
        return text
    with suppress(ValueError):
        number = float(text)
        if math.isfinite(number):
            return int(number) if number.is_integer() and not isinstance(spec.default, float) else number
    if not isinstance(spec.default, str):
        raise UserError(f"{name}:={text} must be {spec.constraint}.")
    return text


def _parse_list(name: str, text: str) -> list[str]:
    items = None
    with suppress(UserError):
        items = parse_yaml(text if text.lstrip().startswith("[") else f"[{text}]", name)
    if items is None or not all(isinstance(item, str) for item in items):
        raise UserError(f"{name}:={text} is not a list of strings. Write one as {name}:='[first, second]'.")
    # An empty list has no type in ROS.
    return items or [""]


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(str, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
