"""The launch files included from a parent launch file, with the parameters read back from the running nodes."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from ament_index_python.packages import get_package_share_directory
from rcl_interfaces.srv import GetParameters

from fixtures.ros2_cli import TIMEOUT_S

pytestmark = pytest.mark.launch

PYTHON_PARENT = """
from launch import LaunchDescription
from launch.actions import *
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import PushRosNamespace, SetParameter

def include(name, **arguments):
    source = PythonLaunchDescriptionSource(f"LAUNCH_DIRECTORY/{name}.launch.py")
    return IncludeLaunchDescription(source, launch_arguments=arguments.items())

def generate_launch_description():
    return LaunchDescription([ACTIONS])
"""
XML_PARENT = """<launch>
  <arg name="use_sim_time" default="true"/>
  <arg name="mode" default="simulation"/>
  <include file="LAUNCH_DIRECTORY/rgbd.launch.py">
    <arg name="classes" value="[person]"/>
    <arg name="wait_s" value="2"/>
  </include>
</launch>
"""
YAML_PARENT = """launch:
- arg: {name: use_sim_time, default: "true"}
- arg: {name: mode, default: simulation}
- include:
    file: LAUNCH_DIRECTORY/rgbd.launch.py
    arg:
    - {name: classes, value: "[person]"}
    - {name: wait_s, value: "2"}
"""
_VALUE_FIELDS = {1: "bool_value", 2: "integer_value", 3: "double_value", 4: "string_value", 9: "string_array_value"}


def start_parent(ros2, file_name, text, *arguments):
    Path(file_name).write_text(
        text.replace("LAUNCH_DIRECTORY", f"{get_package_share_directory('edgeyolo_ros')}/launch")
    )
    return ros2.start_command("launch", Path(file_name).resolve(), *arguments)


def start_python_parent(ros2, actions, *arguments):
    return start_parent(ros2, "parent.launch.py", PYTHON_PARENT.replace("ACTIONS", actions), *arguments)


def wait_until(predicate, launch_process):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := predicate()):
        assert time.monotonic() < deadline
        assert launch_process.process.poll() is None
        time.sleep(0.1)
    return result


def assert_parameters(ros2, launch_process, node_name, **expected):
    client = ros2.node.create_client(GetParameters, f"{node_name}/get_parameters")
    executor = ros2.node.executor

    def request_values():
        if not client.service_is_ready():
            return None
        future = client.call_async(GetParameters.Request(names=list(expected)))
        executor.spin_until_future_complete(future, timeout_sec=2)
        return future.result()

    values = wait_until(request_values, launch_process).values
    assert dict(zip(expected, (getattr(value, _VALUE_FIELDS[value.type]) for value in values))) == expected


def wait_for_process_ids(launch_process, name, count=1):
    def find_ids():
        return re.findall(rf"\[{name}-\d+\]: process started with pid \[(\d+)\]", launch_process.read_output())

    wait_until(lambda: len(find_ids()) >= count, launch_process)
    return [int(process_id) for process_id in find_ids()]


def test_command_line_arguments_reach_their_nodes(ros2):
    Path("p.yaml").write_text("/detector: {ros__parameters: {model: starter, max_rate_hz: 15}}")
    arguments = (
        "params_file:=p.yaml",
        "max_rate_hz:=7.5",
        "ground_z_m:=-12.0",
        "use_sim_time:=true",
        "world_frame:=007",
    )
    launch_process = ros2.start_command(
        "launch", "edgeyolo_ros", "drone.launch.py", "pose:=pose", "pitch_deg:=45", *arguments
    )
    assert_parameters(ros2, launch_process, "/detector", max_rate_hz=7.5, fallback_tile=640, use_sim_time=True)
    expected = {"ground_z_m": -12.0, "use_sim_time": True, "world_frame": "007", "mount_pitch_deg": 45.0}
    assert_parameters(ros2, launch_process, "/locator", **expected)


def test_second_include_inherits_nothing_from_the_first(ros2):
    actions = """
        include("detector", namespace="a", model="absent.onnx", autostart="false", track="true",
                score_threshold="0.6", use_sim_time="true", threads="2"),
        OpaqueFunction(function=lambda context: [include("detector")]),
        DeclareLaunchArgument("tile", default_value="parent-default"),
        LogInfo(msg=["tile is ", LaunchConfiguration("tile")]),
    """
    launch_process = start_python_parent(ros2, actions, "threads:=1")
    expected = {"model": "absent.onnx", "track": True, "score_threshold": 0.6, "use_sim_time": True, "threads": 2}
    assert_parameters(ros2, launch_process, "/a/detector", **expected)
    expected = {"model": "starter", "track": False, "score_threshold": 0.25, "use_sim_time": False, "threads": 1}
    assert_parameters(ros2, launch_process, "/detector", **expected)
    assert "tile is parent-default" in launch_process.read_output()
    assert "Not applied" not in launch_process.read_output()
    assert "Pass it to this include too" in launch_process.read_output()


def test_outer_include_arguments_are_evaluated_in_their_own_scope(ros2):
    Path("p.yaml").write_text("/**: {ros__parameters: {nms_iou: 0.7}}")
    launch_file = f"{get_package_share_directory('edgeyolo_ros')}/launch/detector.launch.py"
    Path("middle.launch.xml").write_text(f'<launch><include file="{launch_file}"/></launch>')
    text = """<launch>
      <arg name="namespace" default="robot"/>
      <include file="$(dirname)/middle.launch.xml">
        <arg name="namespace" value="$(var namespace)/front"/>
        <arg name="params_file" value="PARAMS_FILE"/>
      </include>
    </launch>""".replace("PARAMS_FILE", str(Path("p.yaml").resolve()))
    assert_parameters(ros2, start_parent(ros2, "top.launch.xml", text), "/robot/front/detector", nms_iou=0.7)


def test_include_inherits_ros_scope_but_not_arguments_of_parent(ros2):
    actions = """
        *[DeclareLaunchArgument(name, default_value="own") for name in ("model", "mode", "namespace", "threads")],
        GroupAction([
            PushRosNamespace("fleet"),
            SetParameter(name="use_sim_time", value=True),
            SetParameter(name="max_skew_s", value=0.5),
            include("rgbd", nms_iou=LaunchConfiguration("overlap")),
        ]),
    """
    launch_process = start_python_parent(ros2, actions, "model:=robot.urdf", "overlap:=0.7")
    assert_parameters(
        ros2, launch_process, "/fleet/detector", model="starter", threads=0, nms_iou=0.7, use_sim_time=True
    )
    assert_parameters(ros2, launch_process, "/fleet/locator", mode="depth", max_skew_s=0.5, use_sim_time=True)
    assert re.search("WARNING.*Not applied.*model:=robot.urdf", launch_process.read_output())


@pytest.mark.parametrize(
    ("file_name", "text"), [("a.launch.xml", XML_PARENT), ("a.launch.yaml", YAML_PARENT)], ids=["xml", "yaml"]
)
def test_frontend_parent_passes_arguments(ros2, file_name, text):
    launch_process = start_parent(ros2, file_name, text)
    assert_parameters(ros2, launch_process, "/detector", classes=["person"], track=True, use_sim_time=True)
    assert_parameters(ros2, launch_process, "/locator", mode="depth", wait_s=2.0, use_sim_time=True)


def test_failure_stops_its_include_but_not_the_parent(ros2):
    launch_process = start_python_parent(
        ros2, 'include("rgbd", namespace="a", model="absent.onnx"), include("detector")'
    )
    wait_until(
        lambda: re.search(r"\[locator-2\]: process has (finished|died)", launch_process.read_output()), launch_process
    )
    assert_parameters(ros2, launch_process, "/detector", model="starter")
    assert launch_process.send_sigint() == 1


def test_required_include_shuts_down_the_parent(ros2):
    actions = 'include("detector", namespace="a", model="absent.onnx", required="true"), include("detector")'
    assert start_python_parent(ros2, actions).wait() == 1


def test_invalid_include_stops_the_processes_of_the_parent(ros2):
    launch_process = start_python_parent(
        ros2, 'ExecuteProcess(cmd=["sleep", "600"]), include("detector", tracks="true")'
    )
    assert launch_process.wait() == 1
    assert "no argument 'tracks'" in launch_process.read_output()
    with pytest.raises(ProcessLookupError):
        os.killpg(launch_process.process.pid, 0)


def test_respawn_restarts_node_with_its_parameters(ros2):
    launch_process = ros2.start_command("launch", "edgeyolo_ros", "detector.launch.py", "respawn:=true", "nms_iou:=0.7")
    os.kill(wait_for_process_ids(launch_process, "detector")[0], signal.SIGKILL)
    wait_for_process_ids(launch_process, "detector", count=2)
    assert_parameters(ros2, launch_process, "/detector", nms_iou=0.7)
    assert launch_process.send_sigint() == 0


def test_rviz_gets_use_sim_time_layout_and_fixed_frame(ros2, tmp_path, monkeypatch):
    marker = tmp_path / "share/ament_index/resource_index/packages/rviz2"
    executable = tmp_path / "lib/rviz2/rviz2"
    for path in (marker, executable):
        path.parent.mkdir(parents=True)
        path.touch(mode=0o755)
    # A fake RViz that prints its layout's path, its fixed frame and its last argument, the parameter file.
    executable.write_text('#!/bin/bash\nls "$2" && echo "$3 $4" && cat "${@: -1}"\n')
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path), prepend=os.pathsep)
    launch_process = ros2.start_command(
        "launch", "edgeyolo_ros", "rgbd.launch.py", "rviz:=true", "use_sim_time:=true", "fixed_frame:=zed_camera_link"
    )
    wait_until(lambda: "[rviz2-3]: process has finished cleanly" in launch_process.read_output(), launch_process)
    assert re.search(r"(?s)config/rgbd\.rviz.*-f zed_camera_link.*use_sim_time: true", launch_process.read_output())
    assert_parameters(ros2, launch_process, "/detector", use_sim_time=True)


def test_show_args_lists_parameters_with_effective_defaults(ros2):
    output = ros2.run_command("launch", "edgeyolo_ros", "drone.launch.py", "--show-args")
    assert re.search(r"'fallback_tile':\s+\[detector\] .+\s+\(default: '640'\)", output)
    assert re.search(r"'use_sim_time':\s+\[detector, locator\]", output)
