"""Resolution of launch arguments to the nodes to start, with their parameters and remappings."""

from __future__ import annotations

import json
import logging
import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.params_format import PARAMETERS_KEY
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.ros_messages.fields import strip_transport_suffix
from edgeyolo_ros.common.params_file import get_ros_distro
from edgeyolo_ros.common.rcl_yaml import Sections, matches_node, read_sections, select_parameters
from edgeyolo_ros.launch_support.arguments import DETECTOR, DRONE, RGBD, LaunchFile, parse_flag, parse_parameter
from edgeyolo_ros.launch_support.parameter_schema import load_schema

# launch's log formatter prints a record's message without its % arguments.
log = logging.getLogger(__name__)

_FILE_ARGUMENTS = {"detector": "params_file", "locator": "locator_params_file"}


@dataclass(frozen=True)
class ParentScope:
    """What an including launch file sets for all nodes: `PushRosNamespace`, and `SetParameter` as sections."""

    namespace: str = ""
    sections: Sections = field(default_factory=dict)
    # Its own launch argument of this name, if the include does not pass one. Anything explicit overrides it.
    use_sim_time: str = ""


@dataclass
class NodePlan:
    """The name, namespace, parameters and topic remappings of one node to start."""

    name: str
    namespace: str
    # The user's file, which the node reads itself.
    params_file: Path | None = None
    # The values that the node gets from that file and from the parent scope.
    inherited: dict[str, Any] = field(default_factory=dict)
    # The values that take precedence over `inherited`.
    overrides: dict[str, Any] = field(default_factory=dict)
    remappings: dict[str, str] = field(default_factory=dict)

    @property
    def full_name(self) -> str:
        """The fully qualified node name."""
        return posixpath.join(self.namespace, self.name)

    @property
    def parameters(self) -> dict[str, Any]:
        """The effective values of the parameters that are set."""
        return {**self.inherited, **self.overrides}

    @property
    def has_source(self) -> bool:
        """Whether the node captures a source."""
        return self.parameters.get("source", "") not in ("", [], [""])

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Set each parameter in `defaults` that has no value yet."""
        self.overrides.update({name: value for name, value in defaults.items() if name not in self.parameters})

    def format_overrides(self) -> str:
        """Return a parameter file that sets `overrides`, if the node reads it last.

        rcl merges a section into an earlier one of the same spelling, where it loses to any later section and to a
        value of another type. So the values are repeated under three spellings, of which the user's file lacks one.
        JSON is YAML with every string quoted.
        """
        patterns = (self.full_name, self.full_name[1:], f"/**{self.full_name}")
        return json.dumps({pattern: {PARAMETERS_KEY: self.overrides} for pattern in patterns}, ensure_ascii=False)


def plan_nodes(launch_file: LaunchFile, arguments: Mapping[str, str], parent: ParentScope) -> dict[str, NodePlan]:
    """Return the nodes that `launch_file` starts, by name.

    `arguments` holds only the arguments that were given and are not empty. In rising precedence, a parameter comes from
    the launch file's preset, `parent`, `params_file`, `locator_params_file` and `arguments`.

    Raises:
        UserError: An argument or a parameter file is invalid, arguments conflict, or a required one is missing.
    """
    arguments = dict(arguments)
    if "pitch_deg" in arguments:
        if "mount_pitch_deg" in arguments:
            raise UserError("Set pitch_deg or mount_pitch_deg, not both.")
        arguments["mount_pitch_deg"] = arguments["pitch_deg"]
    namespace = posixpath.join("/", parent.namespace, arguments.get("namespace", "")).rstrip("/") or "/"
    plans = {node: NodePlan(node, namespace) for node in launch_file.nodes}
    files = {
        name: _read_params_file(name, arguments[name], plans) for name in _FILE_ARGUMENTS.values() if name in arguments
    }
    for plan in plans.values():
        _assign_parameters(plan, arguments, files, parent)

    image = _connect_image(plans["detector"], arguments)
    if launch_file is DETECTOR:
        _connect_camera(plans, image)
    else:
        plans["locator"].remappings["camera_info"] = arguments.get("camera_info", _get_info_topic(image))
    if launch_file is RGBD:
        depth = arguments.get("depth", "depth")
        plans["locator"].remappings.update(depth=depth, depth_info=arguments.get("depth_info", _get_info_topic(depth)))
    if launch_file is DRONE:
        _connect_pose(plans["locator"], arguments)
        _require_model(plans["detector"])
    _warn_about_unused_source_arguments(plans, arguments)
    for plan in plans.values():
        plan.set_defaults(launch_file.read_preset(plan.name))
        if parent.use_sim_time:
            plan.set_defaults({"use_sim_time": parse_flag("use_sim_time", parent.use_sim_time)})
    return plans


def _read_params_file(argument: str, file_name: str, plans: Mapping[str, NodePlan]) -> tuple[Path, Sections]:
    path = expand_user_path(file_name).resolve()
    # launch_ros would only warn, and start the node without it.
    if not path.is_file():
        raise UserError(f"{argument}:={file_name} is not a file.")
    sections = read_sections(path)
    node_names = [plan.full_name for plan in plans.values() if argument == "params_file" or plan.name == "locator"]
    matched = {name: [key for key in sections if matches_node(key, name, get_ros_distro())] for name in node_names}
    hint = "Use /** or the node's fully qualified name."
    if not any(matched.values()):
        present = ", ".join(sections) or "none"
        raise UserError(f"{path} has no section for {' or '.join(node_names)}; its sections: {present}. {hint}")
    for name, patterns in matched.items():
        same_name_sections = [key for key in sections if posixpath.basename(key) == posixpath.basename(name)]
        if same_name_sections and set(same_name_sections).isdisjoint(patterns):
            log.warning(f"{path}: the section {same_name_sections[0]} does not apply to {name}. {hint}")
    return path, sections


def _assign_parameters(
    plan: NodePlan, arguments: Mapping[str, str], files: Mapping[str, tuple[Path, Sections]], parent: ParentScope
) -> None:
    specs = load_schema()[plan.name]

    def select_node_parameters(sections: Sections) -> dict[str, Any]:
        values = select_parameters(sections, plan.full_name, get_ros_distro())
        return {name: value for name, value in values.items() if name in specs}

    plan.inherited = select_node_parameters(parent.sections)
    # The other nodes do not read params_file themselves, or they would warn of each detector parameter under /**.
    if "params_file" in files and plan.name != "detector":
        plan.overrides = select_node_parameters(files["params_file"][1])
    if own_file := files.get(_FILE_ARGUMENTS.get(plan.name, "")):
        plan.params_file, sections = own_file
        values = select_node_parameters(sections)
        # Where the parent sets the same name, rcl's merge would not always prefer the file.
        shadowing = {name: value for name, value in values.items() if name in plan.parameters and value != []}
        plan.overrides.update(shadowing)
        plan.inherited.update(values)
    plan.overrides.update(
        {name: parse_parameter(name, text, specs[name]) for name, text in arguments.items() if name in specs}
    )


def _connect_image(detector: NodePlan, arguments: Mapping[str, str]) -> str:
    """Remap the detector's input to the `image` argument, and return the topic that it subscribes to."""
    image_topic = str(detector.parameters.get("image_topic", "image"))
    if "image" not in arguments:
        return image_topic
    if detector.parameters.get("cameras", "") not in ("", [], [""]):
        raise UserError("image has no effect with cameras. Set image_topic, the topic within each camera's namespace.")
    detector.remappings[image_topic] = arguments["image"]
    return arguments["image"]


def _connect_camera(plans: dict[str, NodePlan], image: str) -> None:
    """Keep the camera node only if a section for that node configures it. Otherwise the detector captures `source`."""
    camera = plans["camera"].parameters
    detector = plans["detector"]
    has_own_section = any(value != detector.parameters.get(name) for name, value in camera.items())
    if plans["camera"].has_source and has_own_section:
        plans["camera"].remappings["image"] = strip_transport_suffix(image)
        detector.overrides["source"] = ""
    else:
        del plans["camera"]


def _warn_about_unused_source_arguments(plans: Mapping[str, NodePlan], arguments: Mapping[str, str]) -> None:
    unused_names = [name for name in arguments if name in load_schema()["camera"] and name != "use_sim_time"]
    if unused_names and not any(plan.has_source for plan in plans.values()):
        log.warning(f"Without source, these have no effect: {', '.join(unused_names)}.")


def _connect_pose(locator: NodePlan, arguments: Mapping[str, str]) -> None:
    sources = [name for name in ("pose", "odometry") if name in arguments]
    if len(sources) > 1:
        raise UserError("Set pose or odometry, not both.")
    for source in sources:
        if arguments.get("pose_source", source) != source:
            raise UserError(f"pose_source:={arguments['pose_source']} contradicts the argument {source}. Remove one.")
        locator.overrides["pose_source"] = source
        locator.remappings[source] = arguments[source]
    locator.remappings.update({name: arguments[name] for name in ("fix", "gimbal", "range") if name in arguments})
    uses_tf = locator.parameters.get("pose_source", "tf") == "tf"
    if uses_tf and "gimbal" in arguments:
        raise UserError("gimbal has no effect if the pose comes from TF. Set pose or odometry too.")
    # With a guessed pitch, positions would be plausible but wrong.
    if not (uses_tf or "gimbal" in arguments or "mount_pitch_deg" in locator.parameters):
        raise UserError("Set the camera's pitch too: pitch_deg:=90 looks straight down, and 0 forward.")


def _require_model(detector: NodePlan) -> None:
    if "model" not in detector.parameters:
        raise UserError(
            "drone.launch.py needs a model, since the starter detects nothing in aerial images. Pass "
            "model:=edgeyolo-tiny-visdrone or the larger model:=edgeyolo-s-visdrone, which are downloaded on first "
            "use, or your own model:=FILE.onnx, or set model in params_file. model:=starter runs the starter anyway."
        )


def _get_info_topic(image_topic: str) -> str:
    return posixpath.join(posixpath.dirname(strip_transport_suffix(image_topic)), "camera_info")
