import time
from contextlib import contextmanager
from dataclasses import fields

import pytest

pytest.importorskip("rclpy")

import rclpy
from rcl_interfaces.srv import DescribeParameters, GetParameters
from rclpy.parameter import Parameter
from std_srvs.srv import SetBool

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_ros.nodes.common.parameters import add_settings_callback, declare_settings, warn_about_unknown_parameters
from edgeyolo_ros.nodes.registry import import_node_module
from fixtures.paths import ROOT
from fixtures.ros import create_frame, unpack_detection
from fixtures.spot_model import BLUE, RED, create_spot_image
from fixtures.waiting import wait_until


@contextmanager
def create_node_with_params_file(directory, parameter_lines):
    """Yield a node whose parameter file has a BOM and CRLF line endings, as Notepad saves it."""
    params_path = directory / "mes réglages.YAML"
    params_path.write_bytes(f"\ufeff/**:\r\n  ros__parameters:\r\n{parameter_lines}".encode())
    context = rclpy.Context()
    context.init(args=["--ros-args", "--params-file", str(params_path)])
    node = rclpy.create_node("parameters", context=context)
    try:
        yield node
    finally:
        node.destroy_node()
        context.try_shutdown()


def test_dynamic_parameters_apply_valid_values_and_reject_invalid_ones(harness):
    harness.start_detector(nms_iou=1)
    camera = harness.connect_camera()
    image = create_spot_image(spots=[(10, 10, RED), (60, 30, BLUE)])
    # The parameter, its new value, the expected rejection reason, and the class names detected afterwards.
    steps = [
        ("classes", ["blue"], "", ["blue"]),
        ("classes", ["bleu"], "Did you mean 'blue'", ["blue"]),
        ("score_threshold", 1, "", []),
        ("score_threshold", 50.0, "must be a number from 0 to 1", []),
        ("score_threshold", 0.5, "", ["blue"]),
        ("classes", None, "must be a list of class names", ["blue"]),
        ("classes", [""], "", ["blue", "red"]),
        ("class_thresholds", ["red=0.99"], "", ["blue"]),
        ("class_thresholds", ["bleu=0.5"], "class_thresholds names 'bleu'", ["blue"]),
        ("class_thresholds", ["red=50"], "a score must be a number from 0 to 1", ["blue"]),
        ("class_thresholds", [""], "", ["blue", "red"]),
        ("backend", "openvino", "read-only", ["blue", "red"]),
    ]
    for sec, (name, value, expected_reason, expected_class_names) in enumerate(steps, 1):
        set_result = harness.set_parameter(name, value)
        assert set_result.successful == (not expected_reason)
        assert expected_reason in set_result.reason
        detections = harness.detect_frame(camera, create_frame(sec, image)).detections
        assert sorted(unpack_detection(detection).class_name for detection in detections) == expected_class_names


def test_detector_loads_example_params_file_and_describes_parameters(harness, yolox_nano):
    process = harness.start_detector(
        "--params-file", str(ROOT / "config/example_params.yaml"), model=yolox_nano, score_treshold=0.1
    )
    assert "Ignoring unknown parameter 'score_treshold'. Did you mean 'score_threshold'" in process.read_output()

    response = harness.call_service(GetParameters, "detector/get_parameters", names=["classes", "class_names"])
    classes, class_names = response.values
    assert classes.string_array_value == ["person"]
    assert len(class_names.string_array_value) == 80

    response = harness.call_service(DescribeParameters, "detector/describe_parameters", names=["nms_iou", "tile"])
    nms_iou, tile = response.descriptors
    assert tile.read_only
    assert not nms_iou.read_only
    assert nms_iou.additional_constraints == "a number from 0 to 1"
    assert "NMS threshold" in nms_iou.description


@pytest.mark.parametrize(
    ("name", "expected_suggestion"), [("conf", "score_threshold"), ("iou", "nms_iou"), ("imgsz", "input_size")]
)
def test_unknown_parameter_warning_suggests_name_for_synonym(tmp_path, monkeypatch, name, expected_suggestion):
    warnings = []
    with create_node_with_params_file(tmp_path, f"    {name}: 1") as node:
        monkeypatch.setattr(node.get_logger(), "warning", warnings.append)
        warn_about_unknown_parameters(node, import_node_module("detector").SETTINGS)
    assert warnings == [f"Ignoring unknown parameter {name!r}. Did you mean {expected_suggestion!r}?"]


def test_declare_settings_accepts_empty_classes_list(tmp_path):
    with create_node_with_params_file(tmp_path, "    classes: []") as node:
        assert declare_settings(node, PostprocessSettings, dynamic=True).classes == ()
        assert node.set_parameters_atomically([Parameter("classes", value=["cone"])]).successful


def test_declare_settings_reads_class_thresholds_list_and_rejects_mapping(tmp_path):
    with create_node_with_params_file(tmp_path, "    class_thresholds: [feu tricolore=0.6, 信号 v1.2=1]") as node:
        class_thresholds = declare_settings(node, PostprocessSettings).class_thresholds
    assert class_thresholds == (("feu tricolore", 0.6), ("信号 v1.2", 1.0))
    expected_error = pytest.raises(UserError, match="class_thresholds is a mapping, but must be a list of NAME=SCORE")
    with create_node_with_params_file(tmp_path, "    class_thresholds: {cone: 0.4}") as node, expected_error:
        declare_settings(node, PostprocessSettings)


@pytest.mark.parametrize("node_name", ["detector", "locator", "camera"])
def test_float_parameters_accept_integers_from_params_file_and_at_runtime(tmp_path, node_name):
    settings_classes = import_node_module(node_name).SETTINGS
    # The valid range of tile_overlap contains no positive integer.
    float_names = {
        field.name
        for settings_class in settings_classes
        for field in fields(settings_class)
        if isinstance(field.default, float) and field.name != "tile_overlap"
    }
    assert float_names
    with create_node_with_params_file(tmp_path, "".join(f"    {name}:\t1\r\n\r\n" for name in float_names)) as node:
        initial_settings = [declare_settings(node, settings_class, dynamic=True) for settings_class in settings_classes]
        updated_settings = []
        add_settings_callback(node, initial_settings, lambda _, *settings: updated_settings.extend(settings))
        assert node.set_parameters_atomically([Parameter(name, value=1) for name in float_names]).successful
    for all_settings in (initial_settings, updated_settings):
        values = [
            getattr(settings, name) for settings in all_settings for name in float_names if hasattr(settings, name)
        ]
        assert list(map(repr, values)) == ["1.0"] * len(float_names)


def test_enable_service_and_max_rate_hz_skip_frames(harness):
    harness.start_detector()
    camera = harness.connect_camera()
    assert harness.call_service(SetBool, "enable", data=False).success
    wait_until(lambda: not camera.get_subscription_count())
    camera.publish(create_frame(1))
    harness.wait_for_status(state="disabled")
    assert harness.call_service(SetBool, "enable", data=True).success
    assert not harness.results

    harness.connect_camera(camera)
    assert harness.set_parameter("max_rate_hz", 0.001).successful
    for sec in (2, 3, 4):
        camera.publish(create_frame(sec))
        time.sleep(0.3)
        # Setting another parameter must not reset the rate limiter.
        assert harness.set_parameter("score_threshold", sec / 10).successful
    harness.wait_for_status(skipped="2")
    assert [result.header.stamp.sec for result in harness.results] == [2]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["-p", "model:=missing.onnx"], "'missing.onnx' is neither a file nor a known name"),
        (["-p", "model:=m", "-p", "score_threshold:=high"], "score_threshold is 'high', but must be a number"),
        (["-p", "model:=m", "-p", "image_levels:=9-3"], "image_levels is '9-3', but must be auto or BLACK-WHITE"),
        (["-p", "cameras:=[/a, b, /a/]"], "cameras contains /a twice"),
        (["--params-file", "missing.yaml"], "ROS cannot start with the arguments"),
    ],
)
def test_detector_exits_without_traceback_on_invalid_argument(harness, arguments, expected_message):
    process = harness.start_node("detector", *arguments)
    assert process.wait(60) == 1
    assert expected_message in process.read_output()
    assert "Traceback" not in process.read_output()


def test_detector_reports_line_of_syntax_error_in_params_file(harness, tmp_path):
    (tmp_path / "p.yaml").write_text("/**:\n\tros__parameters:\n\t\ttrack: true\n")
    process = harness.start_node("detector", "--params-file", tmp_path / "p.yaml")
    assert process.wait(60) == 1
    assert "p.yaml, line 2: it is indented with a tab" in process.read_output()
