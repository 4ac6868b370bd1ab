"""From launch arguments to the parameters that rclpy reads. test/launch covers what needs the launch package."""

import subprocess
import sys
from dataclasses import fields
from importlib import import_module

import pytest

from edgeyolo_core import UserError
from edgeyolo_ros.launch_support.arguments import DETECTOR, DRONE, RGBD, describe_arguments, validate_argument_names
from edgeyolo_ros.launch_support.plan import ParentScope, plan_nodes
from fixtures.rcl_parameters import open_rclpy_reader

NO_PARENT = ParentScope()


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="p.yaml"):
        (tmp_path / name).write_text(text.replace("RP", "ros__parameters"), encoding="utf-8")
        return name

    return write_file


@pytest.fixture(scope="module")
def read_with_rclpy():
    with open_rclpy_reader("detector", "/") as read_parameters:
        yield read_parameters


@pytest.mark.parametrize("launch_file", [DETECTOR, RGBD, DRONE], ids=lambda launch_file: launch_file.name)
def test_every_setting_is_an_argument_routed_to_its_node(launch_file, write_file):
    defaults = {name: default for name, (default, _) in describe_arguments(launch_file).items()}
    for node in launch_file.nodes:
        required = {"model": "starter"}
        if node == "camera":
            required = {"params_file": write_file("camera: {RP: {source: b, use_sim_time: false}}")}
        for item in (
            item for group in import_module(f"edgeyolo_ros.nodes.{node}.node").SETTINGS for item in fields(group)
        ):
            plans = plan_nodes(launch_file, {**required, item.name: defaults[item.name] or "a"}, NO_PARENT)
            assert item.metadata["rule"].accepts(plans[node].overrides[item.name]), item.name


def test_drone_arguments_reach_only_their_nodes():
    arguments = {"model": "starter", "ground_z_m": "-12", "use_sim_time": "True", "tile": "320"}
    detector, locator = (plan.overrides for plan in plan_nodes(DRONE, arguments, NO_PARENT).values())
    assert (detector["tile"], detector["track"], detector["use_sim_time"]) == (320, True, True)
    assert (locator["ground_z_m"], locator["mode"], locator["use_sim_time"]) == (-12.0, "ground", True)
    assert ("ground_z_m" in detector, "tile" in locator) == (False, False)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("classes", "[1]", ["1"]),
        ("classes", "[no, 007, traffic light]", ["no", "007", "traffic light"]),
        ("classes", "person,car", ["person", "car"]),
        ("classes", "[]", [""]),
        ("input_size", "0x64", "0x64"),
        ("model", "1e3", "1e3"),
        ("model", "007", "007"),
        ("model", 'modèles/a: "b" #1\\.onnx', 'modèles/a: "b" #1\\.onnx'),
        ("max_rate_hz", "15", 15.0),
        ("score_threshold", "1e-5", 0.00001),
        ("tile", "0320", 320),
        ("track", "1", True),
    ],
)
def test_argument_reaches_rclpy_with_the_parameter_type(write_file, read_with_rclpy, name, text, expected):
    plan = plan_nodes(DETECTOR, {name: text}, NO_PARENT)["detector"]
    assert repr(read_with_rclpy(write_file(plan.format_overrides()))) == repr({name: expected})


@pytest.mark.parametrize(
    "text",
    [
        "/**: {RP: {max_rate_hz: 15}}",
        "/detector: {RP: {max_rate_hz: 15}}",
        "/detector: {RP: {tile: 0}}\ndetector: {RP: {tile: 0}}\n/**: {RP: {max_rate_hz: 15.0}}",
    ],
)
def test_argument_overrides_any_section_of_params_file(write_file, read_with_rclpy, text):
    plan = plan_nodes(DETECTOR, {"params_file": write_file(text), "max_rate_hz": "7.5"}, NO_PARENT)["detector"]
    assert read_with_rclpy(plan.params_file, write_file(plan.format_overrides(), "q.yaml"))["max_rate_hz"] == 7.5


def test_plan_nodes_applies_precedence_of_preset_parent_and_files(write_file):
    parent = ParentScope("/fleet", {"/**": {"jpeg_rate_hz": 5.0, "tile": 480, "wait_s": 1.0}})
    arguments = {
        "namespace": "uav",
        "params_file": write_file("/**: {RP: {model: a.onnx, tile: 320, ground_z_m: -3.0, wait_s: 2.0}}"),
        "locator_params_file": write_file("/fleet/uav/locator: {RP: {ground_z_m: -4}}", "q.yaml"),
    }
    detector, locator = (plan.parameters for plan in plan_nodes(DRONE, arguments, parent).values())
    assert [detector[name] for name in ("track", "jpeg_rate_hz", "tile")] == [True, 5.0, 320]
    assert [locator[name] for name in ("mode", "wait_s", "ground_z_m")] == ["ground", 2.0, -4]


def test_plan_nodes_prefers_set_parameter_to_parent_use_sim_time():
    parent = ParentScope(sections={"/locator": {"use_sim_time": False}}, use_sim_time="true")
    assert [plan.parameters["use_sim_time"] for plan in plan_nodes(RGBD, {}, parent).values()] == [True, False]


def test_model_from_parent_scope_satisfies_drone():
    plans = plan_nodes(DRONE, {}, ParentScope(sections={"/**": {"model": "a.onnx"}}))
    assert "model" not in plans["detector"].overrides


@pytest.mark.parametrize(
    ("launch_file", "arguments", "message"),
    [
        (DRONE, {}, "model:=edgeyolo-tiny-visdrone"),
        (DRONE, {"params_file": "/**: {RP: {tile: 0}}\nother: {RP: {model: a.onnx}}"}, "needs a model"),
        (DRONE, {"pose": "a"}, "pitch_deg:=90"),
        (DRONE, {"pose_source": "fixed"}, "pitch_deg:=90"),
        (DRONE, {"pose": "a", "locator_params_file": "/**: {RP: {ground_z_m: 1.0}}"}, "pitch_deg:=90"),
        (DRONE, {"gimbal": "a"}, "gimbal has no effect"),
        (DRONE, {"pose": "a", "odometry": "b"}, "pose or odometry, not both"),
        (DRONE, {"pose": "a", "pose_source": "tf"}, "pose_source:=tf contradicts"),
        (DRONE, {"pitch_deg": "90", "mount_pitch_deg": "0"}, "pitch_deg or mount_pitch_deg, not both"),
        (DETECTOR, {"track": "ture"}, "track:=ture must be true or false"),
        (DETECTOR, {"score_threshold": "0,5"}, "score_threshold:=0,5 must be a number from 0 to 1"),
        (DETECTOR, {"classes": "[person,"}, "is not a list of strings"),
        (DETECTOR, {"cameras": "[a, b]", "image": "c"}, "image has no effect with cameras"),
        (DETECTOR, {"params_file": "detector: {RP: {tile: 0}}", "namespace": "a"}, "no section for /a/detector"),
    ],
)
def test_plan_nodes_rejects_invalid_arguments(write_file, launch_file, arguments, message):
    arguments = {name: write_file(text) if name.endswith("_file") else text for name, text in arguments.items()}
    with pytest.raises(UserError, match=message):
        plan_nodes(launch_file, arguments, NO_PARENT)


def test_drone_sensor_arguments_are_remapped_and_gimbal_replaces_pitch():
    topics = {name: f"/drone/{name}" for name in ("pose", "fix", "gimbal", "range")}
    locator = plan_nodes(DRONE, {**topics, "model": "m.onnx", "size_priors": "[a b=1x2x3]"}, NO_PARENT)["locator"]
    assert locator.remappings == {**topics, "camera_info": "camera_info"}
    assert locator.parameters["size_priors"] == ["a b=1x2x3"]


def test_plan_nodes_rejects_missing_params_file():
    with pytest.raises(UserError, match=r"params_file:=absent\.yaml is not a file"):
        plan_nodes(DETECTOR, {"params_file": "absent.yaml"}, NO_PARENT)


def test_validate_argument_names_rejects_unknown_argument():
    with pytest.raises(UserError, match=r"no argument 'score_treshold'\. Did you mean 'score_threshold'"):
        validate_argument_names(DETECTOR, ["launch-prefix", "track", "score_treshold"])


@pytest.mark.parametrize(("name", "expected"), [("conf", "score_threshold"), ("imgsz", "input_size")])
def test_unknown_argument_error_suggests_parameter_for_synonym(name, expected):
    with pytest.raises(UserError, match=rf"no argument '{name}'\. Did you mean '{expected}'"):
        validate_argument_names(DETECTOR, [name])


def test_plan_nodes_logs_values_without_effect(write_file, caplog):
    params_file = write_file("/**: {RP: {tile: 0}}\ndetector: {RP: {track: true}}")
    plans = plan_nodes(DETECTOR, {"params_file": params_file, "namespace": "a", "rate_hz": "5"}, NO_PARENT)
    assert list(plans) == ["detector"]
    assert "the section detector does not apply to /a/detector" in caplog.text
    assert "no effect: rate_hz" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "camera_info"),
    [
        ({}, "camera_info"),
        ({"image": "/left/image_raw/compressed"}, "/left/camera_info"),
        ({"image_topic": "left/image_rect_color"}, "left/camera_info"),
        ({"image": "image_rect", "camera_info": "info"}, "info"),
    ],
)
def test_locator_calibration_follows_image_topic(arguments, camera_info):
    locator = plan_nodes(RGBD, arguments, NO_PARENT)["locator"]
    assert locator.remappings["camera_info"] == camera_info


@pytest.mark.parametrize("launch_file", [DETECTOR, RGBD])
def test_detector_captures_source_argument_itself(launch_file):
    plans = plan_nodes(launch_file, {"source": "0", "frame_id": "007", "image": "/left/raw"}, NO_PARENT)
    assert "camera" not in plans
    assert plans["detector"].overrides.items() >= {"source": "0", "frame_id": "007"}.items()
    assert plans["detector"].remappings == {"image": "/left/raw"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[0, 'rtsp://camera.local/a?b=1,2']", ["0", "rtsp://camera.local/a?b=1,2"]),
        ("videotestsrc ! video/x-raw, width=64 ! appsink", "videotestsrc ! video/x-raw, width=64 ! appsink"),
        ("[old] clip.mp4", "[old] clip.mp4"),
    ],
)
def test_source_argument_is_a_list_only_in_brackets(text, expected):
    assert plan_nodes(DETECTOR, {"source": text}, NO_PARENT)["detector"].overrides == {"source": expected}


def test_camera_node_starts_for_its_own_section_and_publishes_on_the_detector_input(write_file):
    params_file = write_file("camera: {RP: {frame_id: front}}")
    plans = plan_nodes(DETECTOR, {"source": "0", "params_file": params_file, "image_topic": "left/raw"}, NO_PARENT)
    assert plans["camera"].overrides == {"source": "0", "frame_id": "front"}
    assert plans["camera"].remappings == {"image": "left/raw"}
    assert plans["detector"].parameters["source"] == ""


def test_planning_imports_neither_onnx_nor_opencv():
    """`ros2 launch` runs on the system's interpreter, outside the virtual environment."""
    code = "import sys, edgeyolo_ros.launch_support.plan; print(sorted({'onnx', 'cv2'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("text", ["cone=0.4, traffic light=0.6", '["cone=0.4", "traffic light=0.6"]'])
def test_class_thresholds_argument_becomes_list_of_strings(text):
    parameters = plan_nodes(DETECTOR, {"class_thresholds": text}, NO_PARENT)["detector"].parameters
    assert parameters["class_thresholds"] == ["cone=0.4", "traffic light=0.6"]
