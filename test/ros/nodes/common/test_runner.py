"""Startup, failure and shutdown of a node's process."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

pytest.importorskip("rclpy")

from rclpy.qos import qos_profile_sensor_data
from rosgraph_msgs.msg import Clock
from vision_msgs.msg import Detection2DArray

from fixtures.nvidia import create_fake_tensorrt_options
from fixtures.ros import ERROR_LEVEL, WARN_LEVEL, create_frame, publish_until, unpack_detection
from fixtures.waiting import wait_until

SHUTDOWN_SIGNALS = [signal.SIGINT, signal.SIGTERM]


def assert_clean_exit(process, signal_number):
    process.send_signal(signal_number)
    assert process.wait(2) == 0
    assert not any(marker in process.read_output() for marker in ("Traceback", "Exception", "ERROR", "FATAL"))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("signal_number", SHUTDOWN_SIGNALS)
@pytest.mark.exclusive
def test_node_exits_cleanly_on_signal_while_idle(harness, signal_number):
    assert_clean_exit(harness.start_detector(), signal_number)


@pytest.mark.parametrize("signal_number", SHUTDOWN_SIGNALS)
@pytest.mark.exclusive
def test_node_exits_cleanly_on_signal_during_long_inference(harness, signal_number):
    process = harness.start_detector(instrumented=True, env={"FAKE_DELAY_S": "60"})
    publish_until(lambda: "inferring" in process.read_output(), harness.create_publisher(), period_s=0.1)
    assert_clean_exit(process, signal_number)


@pytest.mark.exclusive
def test_node_exits_cleanly_on_signal_during_startup(harness, spot_model):
    process = harness.start_node("detector", model=spot_model)
    wait_until(lambda: any("rclpy" in region.path for region in psutil.Process(process.pid).memory_maps()))
    assert_clean_exit(process, signal.SIGTERM)


def test_node_exits_with_status_1_on_backend_error(harness):
    process = harness.start_detector(instrumented=True, env={"FAKE_FAILS_ON": "3"})
    publish_until(lambda: process.poll() is not None, harness.create_publisher())
    assert process.returncode == 1
    assert "injected accelerator failure" in process.read_output()


def test_watchdog_dumps_stacks_and_exits_when_gil_is_held(harness):
    process = harness.start_detector(instrumented=True, env={"FAKE_DELAY_S": "200", "FAKE_FREEZES": "5"})
    # A responsive node must outlive the watchdog timeout of 5 s.
    for _ in range(6):
        harness.wait_for_status()
    publish_until(lambda: process.poll() is not None, harness.create_publisher())
    assert process.returncode == 1
    assert "in infer" in process.read_output()


def test_detector_reports_stalled_when_inference_hangs(harness):
    harness.start_detector(instrumented=True, env={"FAKE_DELAY_S": "90"})
    camera = harness.create_publisher()
    publish_until(lambda: harness.get_statuses()[-1]["state"] == "stalled", camera, timeout_s=60)
    assert harness.get_statuses()[-1]["level"] == ERROR_LEVEL


@pytest.mark.exclusive
def test_detector_runs_tensorrt_and_releases_cuda_context_on_exit(harness, tmp_path):
    process = harness.start_detector(**create_fake_tensorrt_options(tmp_path))
    (detection,) = harness.detect_frame(harness.connect_camera(), create_frame(1)).detections
    assert unpack_detection(detection).xyxy == pytest.approx([270, 155, 370, 205], abs=0.1)
    assert "on TensorRT 8.5.2.2, Xavier (sm_72), fp16" in process.read_output()
    assert_clean_exit(process, signal.SIGINT)


def test_detector_reuses_engines_that_build_verb_made_from_same_params_file(harness, tmp_path, spot_model):
    params_path = tmp_path / "params.yaml"
    params_path.write_text(
        f"/**:\n  ros__parameters:\n    model: {spot_model}\n    dla_core: 1\n    precision: fp32\n"
        "    cameras: [front, rear]\n"
        f"{harness.namespace}:\n  detector:\n    ros__parameters:\n      precision: fp16\n      score_threshold: 0.5\n"
    )
    environment = create_fake_tensorrt_options(tmp_path)["env"]
    command = [sys.executable, "-m", "edgeyolo_ros", "build", "--params", params_path, "--camera", "1280x720"]
    subprocess.run(command, env={**os.environ, **environment}, check=True)
    process = harness.start_node("detector", "--params-file", params_path, env=environment)
    results = harness.collect_messages(Detection2DArray, "rear/detections")
    publish_until(lambda: results, harness.create_publisher(topic="rear/image"))
    assert len(results[0].detections) == 1
    assert "DLA core 1, fp16" in process.read_output()
    built_precisions = (tmp_path / "builds").read_text().split()[::2]
    assert built_precisions == ["fp16"] * 2


@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.exclusive
def test_engine_build_is_reported_and_its_process_exits_with_node(harness, tmp_path, signal_number, expected_status):
    process = harness.start_detector(input_size="640x384", **create_fake_tensorrt_options(tmp_path, FAKE_BUILD_S="200"))
    assert harness.wait_for_status(state="building engine")["level"] == WARN_LEVEL
    build_log = tmp_path / "builds"
    builder_pid = int(wait_until(lambda: build_log.exists() and build_log.read_text()).split()[1])
    builder = psutil.Process(builder_pid)
    process.send_signal(signal_number)
    assert process.wait(2) == expected_status
    wait_until(lambda: has_exited(builder))


@pytest.mark.exclusive
def test_detector_keeps_up_with_fast_sim_clock_and_idles_when_it_stops(harness):
    process = harness.start_detector(use_sim_time="true")
    camera = harness.connect_camera()
    clock_publisher = harness.node.create_publisher(Clock, "/clock", qos_profile_sensor_data)
    wait_until(clock_publisher.get_subscription_count)
    initial_status_count = len(harness.get_statuses())
    tick = Clock()
    frame = create_frame(0)
    # /clock at 500 Hz, and 118 frames at about 30 Hz.
    for index in range(2000):
        tick.clock.sec, tick.clock.nanosec = 1 + index // 500, index % 500 * 2_000_000
        clock_publisher.publish(tick)
        if index % 17 == 0:
            frame.header.stamp = tick.clock
            camera.publish(frame)
        time.sleep(0.002)
    new_statuses = harness.get_statuses()[initial_status_count:]
    assert len(new_statuses) >= 3
    assert len(harness.results) > 118 / 2
    frame_ages_ms = [float(status["frame_age_ms"]) for status in new_statuses[1:] if status["frame_age_ms"]]
    # On the wall clock, the ages would be decades.
    assert 0 <= max(frame_ages_ms) < 5000

    harness.wait_for_status(state="stale input")
    # A busy loop would use 100%.
    assert psutil.Process(process.pid).cpu_percent(interval=2) < 10
