"""The launch description of each launch file: its declared arguments, and the actions that run its nodes."""

from __future__ import annotations

import atexit
import os
from tempfile import TemporaryFile
from typing import Any

from ament_index_python.packages import get_packages_with_prefixes
from launch import LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    EmitEvent,
    OpaqueFunction,
    PopLaunchConfigurations,
    PushLaunchConfigurations,
    Shutdown,
)
from launch.events import Shutdown as ShutdownEvent
from launch.events.process import ShutdownProcess
from launch.logging import get_logger
from launch_ros.actions import Node

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import UserError
from edgeyolo_ros.common.package_share import find_share_file
from edgeyolo_ros.launch_support.arguments import LaunchFile, describe_arguments, parse_flag, validate_argument_names
from edgeyolo_ros.launch_support.plan import NodePlan, plan_nodes
from edgeyolo_ros.launch_support.scope import ScopedArguments, resolve_arguments

_PACKAGE = "edgeyolo_ros"
_RESPAWN_DELAY_S = 2.0


def create_description(launch_file: LaunchFile) -> LaunchDescription:
    """Return the description that declares the arguments of `launch_file` and starts its nodes."""
    # Attaches launch's screen and file handlers to the logger of a module that cannot import launch.
    get_logger(plan_nodes.__module__)
    arguments = describe_arguments(launch_file)

    def start_nodes(context: Any) -> list[Any]:
        try:
            scoped_arguments = resolve_arguments(context, description, arguments)
            validate_argument_names(launch_file, scoped_arguments.passed_names)
            return _create_actions(launch_file, scoped_arguments)
        except UserError as error:
            # After an exception, launch would exit and orphan the processes that an including file has started.
            message = redact_credentials(str(error))
            _report_failure(context, message)
            return [EmitEvent(event=ShutdownEvent(reason=message))]

    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=text)
        for name, (default, text) in arguments.items()
    ]
    # The declarations are for --show-args. Their defaults must neither override a parameter file nor reach the parent.
    description = LaunchDescription(
        [PushLaunchConfigurations(), *declarations, PopLaunchConfigurations(), OpaqueFunction(function=start_nodes)]
    )
    return description


def _create_actions(launch_file: LaunchFile, arguments: ScopedArguments) -> list[Node]:
    defaults = {"rviz": "false", "respawn": "false", "required": "false" if arguments.is_included else "true"}
    flags = {name: parse_flag(name, arguments.values.get(name, default)) for name, default in defaults.items()}
    plans = plan_nodes(launch_file, arguments.values, arguments.parent)
    actions: list[Node] = []

    def handle_exit(event: Any, context: Any) -> list[Any]:
        if context.is_shutdown:
            return []
        if event.returncode:
            _report_failure(context, f"{event.process_name} failed with exit status {event.returncode}.")
        if flags["required"]:
            return [Shutdown(reason=f"{event.process_name} exited")]
        return [EmitEvent(event=ShutdownProcess(process_matcher=lambda action: action in actions))]

    for plan in plans.values():
        # A node with loop=false exits normally at the end of its source.
        respawn = flags["respawn"] and (plan.parameters.get("loop", True) or not plan.has_source)
        on_exit = {"respawn": True, "respawn_delay": _RESPAWN_DELAY_S} if respawn else {"on_exit": handle_exit}
        actions.append(_create_node(plan, **on_exit))
    if flags["rviz"]:
        world_frame = plans["locator"].parameters.get("world_frame", "") if "locator" in plans else ""
        fixed_frame = arguments.values.get("fixed_frame", str(world_frame))
        actions.append(_create_rviz_node(launch_file, plans["detector"], fixed_frame))
    return actions


def _report_failure(context: Any, message: str) -> None:
    """Print `message`, and make the launch's eventual exit status 1. Only its event loop's exception handler can."""
    context.asyncio_loop.call_exception_handler({"message": f"[ERROR] [{_PACKAGE}]: {message}"})


def _create_node(plan: NodePlan, **options: Any) -> Node:
    files = [str(plan.params_file)] if plan.params_file else []
    if plan.overrides:
        # launch_ros would infer the types of a dictionary's strings again.
        # The file has no name, so a password in it is not left on disk even if launch is killed.
        file = TemporaryFile("w", encoding="utf-8")  # noqa: SIM115
        atexit.register(file.close)
        print(plan.format_overrides(), file=file, flush=True)
        files.append(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    return Node(
        package=_PACKAGE,
        executable=plan.name,
        name=plan.name,
        namespace=plan.namespace,
        parameters=files,
        remappings=list(plan.remappings.items()),
        output="screen",
        **options,
    )


def _create_rviz_node(launch_file: LaunchFile, detector: NodePlan, fixed_frame: str) -> Node:
    # launch would find out only after it had started the other nodes, and then leave them running.
    if "rviz2" not in get_packages_with_prefixes():
        raise UserError("RViz is not installed. Run `sudo apt install ros-$ROS_DISTRO-rviz2`, or omit rviz:=true.")
    return Node(
        package="rviz2",
        executable="rviz2",
        arguments=[
            "-d",
            str(find_share_file(f"config/{launch_file.name}.rviz")),
            *(["-f", fixed_frame] if fixed_frame else []),
        ],
        namespace=detector.namespace,
        parameters=[{"use_sim_time": detector.parameters.get("use_sim_time", False)}],
        output="screen",
    )
