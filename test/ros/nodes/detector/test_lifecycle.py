import re
import shutil
import signal

import onnx
import pytest

pytest.importorskip("rclpy")
pytest.importorskip("rclpy.lifecycle")

from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import GetParameters, SetParametersAtomically
from rclpy.parameter import Parameter

from edgeyolo_core.export.convert import convert_model
from fixtures.nvidia import create_fake_tensorrt_options
from fixtures.ros import WARN_LEVEL, create_frame, publish_until, unpack_detection
from fixtures.spot_model import write_spot_yolox
from fixtures.waiting import wait_until

# As (allocation count, current context count). An engine has two device buffers, and a pinned input and output buffer
# for each of four slots.
IDLE_ENGINE_USAGE = (10, 0)
NO_GPU_USAGE = (0, 0)


@pytest.fixture(scope="module")
def french_model(tmp_path_factory):
    """The spot model with French class names."""
    directory = tmp_path_factory.mktemp("french")
    model_path = directory / "french.onnx"
    convert_model(write_spot_yolox(directory / "source.onnx"), model_path, "yolox", ("bleu", "vert", "rouge"))
    return model_path


def request_transition(harness, transition_name):
    """Return whether the transition succeeded, and the resulting lifecycle state."""
    transition = Transition(id=getattr(Transition, f"TRANSITION_{transition_name.upper()}"))
    succeeded = harness.call_service(ChangeState, "detector/change_state", transition=transition).success
    return succeeded, harness.call_service(GetState, "detector/get_state").current_state.label


def detect_class_name(harness, camera, sec):
    def has_result():
        return any(result.header.stamp.sec == sec for result in harness.results)

    harness.results.clear()
    publish_until(has_result, camera, create_frame(sec), period_s=0.1)
    return unpack_detection(harness.results[-1].detections[0]).class_name


def get_parameter(harness, name):
    (value,) = harness.call_service(GetParameters, "detector/get_parameters", names=[name]).values
    return value.string_value or value.string_array_value


def set_parameters_atomically(harness, **values):
    parameters = [Parameter(name, value=value).to_parameter_msg() for name, value in values.items()]
    response = harness.call_service(
        SetParametersAtomically, "detector/set_parameters_atomically", parameters=parameters
    )
    return response.result


def query_gpu_usage(process):
    """Return the fake GPU's allocation count and current context count."""
    offset = len(process.read_output())
    process.send_signal(signal.SIGUSR1)
    match = wait_until(lambda: re.search(r"GPU usage: (\d+) (\d+)\n", process.read_output()[offset:]))
    return tuple(map(int, match.groups()))


def test_detector_autostarts_and_frees_engine_on_cleanup_and_shutdown(harness, tmp_path):
    process = harness.start_detector(instrumented=True, **create_fake_tensorrt_options(tmp_path))
    camera = harness.create_publisher()
    assert detect_class_name(harness, camera, 1) == "red"
    assert request_transition(harness, "configure") == (False, "active")

    assert request_transition(harness, "deactivate") == (True, "inactive")
    wait_until(lambda: not camera.get_subscription_count())
    assert query_gpu_usage(process) == IDLE_ENGINE_USAGE
    assert request_transition(harness, "cleanup") == (True, "unconfigured")
    assert query_gpu_usage(process) == NO_GPU_USAGE
    assert harness.wait_for_status(state="unconfigured")["level"] == WARN_LEVEL

    assert request_transition(harness, "configure") == (True, "inactive")
    assert request_transition(harness, "activate") == (True, "active")
    assert detect_class_name(harness, camera, 2) == "red"
    assert request_transition(harness, "active_shutdown") == (True, "finalized")
    assert query_gpu_usage(process) == NO_GPU_USAGE


def test_lifecycle_manager_can_retry_configure_with_another_model(harness, spot_model):
    process = harness.start_detector(autostart="false", model="missing.onnx")
    camera = harness.create_publisher()
    assert request_transition(harness, "configure") == (False, "unconfigured")
    assert "'missing.onnx' is neither a file" in process.read_output()
    assert harness.set_parameter("model", str(spot_model)).successful
    assert request_transition(harness, "configure") == (True, "inactive")
    assert not camera.get_subscription_count()
    assert request_transition(harness, "activate") == (True, "active")
    assert detect_class_name(harness, camera, 1) == "red"


def test_model_change_accepts_valid_file_and_rejects_corrupt_one_on_foxy(harness, spot_model, french_model, tmp_path):
    harness.start_detector(instrumented=True, env={"FAKE_FOXY": "1"}, track="true")
    camera = harness.create_publisher()
    assert detect_class_name(harness, camera, 1) == "red"
    assert f"{harness.namespace}/detector/get_state" not in dict(harness.node.get_service_names_and_types())
    assert "neither a file nor a known name" in harness.set_parameter("model", "missing.onnx").reason

    model_path = tmp_path / "other.onnx"
    model_path.write_bytes(french_model.read_bytes()[:500])
    assert harness.set_parameter("model", str(model_path)).successful
    assert "is truncated" in harness.wait_for_status(state="model refused")["advice"]
    assert get_parameter(harness, "model") == str(spot_model)
    assert detect_class_name(harness, camera, 2) == "red"

    # The second iteration replaces the file, and sets the parameter to its current value.
    for sec, (source_path, class_name) in enumerate([(french_model, "rouge"), (spot_model, "red")], 3):
        shutil.copy(source_path, model_path)
        assert harness.set_parameter("model", str(model_path)).successful
        wait_until(lambda class_name=class_name: class_name in get_parameter(harness, "class_names"))
        assert detect_class_name(harness, camera, sec) == class_name
        assert harness.results[-1].detections[0].id == str(sec - 1)
    assert harness.wait_for_status(state="ok")["model"] == str(model_path)
    assert "read-only" in harness.set_parameter("class_names", ["a"]).reason


def test_atomic_model_and_classes_change_is_validated_before_first_frame(harness, spot_model, french_model, tmp_path):
    invalid_model = onnx.load(french_model)
    next(node for node in invalid_model.graph.node if node.op_type == "Sigmoid").op_type = "Mish"
    onnx.save(invalid_model, tmp_path / "invalid.onnx")
    process = harness.start_detector(classes="[red]", class_thresholds="[red=0.5]", score_threshold=1, track="true")
    french_settings = {"classes": ["rouge"], "class_thresholds": ["rouge=0.6"]}

    assert set_parameters_atomically(harness, model=str(tmp_path / "invalid.onnx"), **french_settings).successful
    wait_until(lambda: "ONNX Runtime cannot load" in process.read_output())
    assert get_parameter(harness, "model") == str(spot_model)
    assert get_parameter(harness, "classes") == ["red"]
    assert get_parameter(harness, "class_thresholds") == ["red=0.5"]

    assert set_parameters_atomically(harness, model=str(french_model), **french_settings).successful
    wait_until(lambda: "The model is now" in process.read_output())
    assert detect_class_name(harness, harness.create_publisher(), 1) == "rouge"


def test_current_model_keeps_running_during_engine_build_of_next_model(harness, french_model, tmp_path):
    def count_builds():
        return len((tmp_path / "builds").read_text().splitlines())

    process = harness.start_detector(instrumented=True, **create_fake_tensorrt_options(tmp_path, FAKE_BUILD_S="2"))
    camera = harness.create_publisher()
    assert detect_class_name(harness, camera, 1) == "red"
    assert harness.set_parameter("model", str(french_model)).successful
    wait_until(lambda: count_builds() == 2)
    assert detect_class_name(harness, camera, 2) == "red"
    wait_until(lambda: "The model is now" in process.read_output())
    assert detect_class_name(harness, camera, 3) == "rouge"
    assert count_builds() == 2
    assert query_gpu_usage(process) == IDLE_ENGINE_USAGE
