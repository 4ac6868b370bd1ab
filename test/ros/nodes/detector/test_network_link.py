"""Nodes on two simulated hosts with default DDS discovery, over a link that fails or has low bandwidth."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import cv2
import pytest

pytest.importorskip("rclpy")

from edgeyolo_ros.nodes.common.dds_profile import PROFILE_VARIABLES
from fixtures.network_namespaces import NetworkNamespace
from fixtures.paths import FAKES_DIRECTORY
from fixtures.spot_model import RED, create_spot_image
from fixtures.waiting import wait_until

# These are removed from the environment. The namespaces have no route to the outside, so DDS may use multicast.
LOOPBACK_VARIABLES = (*PROFILE_VARIABLES, "ROS_AUTOMATIC_DISCOVERY_RANGE", "ROS_LOCALHOST_ONLY")


class HostProcesses:
    """Starts Python processes on simulated hosts, and registers their termination with `cleanup`."""

    def __init__(self, directory, model, cleanup):
        self._directory = directory
        self._model = model
        self._cleanup = cleanup

    def start_nodes(
        self, camera_host, detector_host, size_wh, reliability="reliable", spots=((40, 22, RED),), **camera_environment
    ):
        image_path = self._directory / "spot.png"
        cv2.imwrite(str(image_path), create_spot_image(size_wh, spots, cell_size=size_wh[0] // 80))
        camera_arguments = ["--ros-args", "-p", f"source:={image_path}", "-p", f"reliability:={reliability}"]
        self._start_python(
            camera_host, "camera", "-m", "edgeyolo_ros", "camera", *camera_arguments, **camera_environment
        )
        parameters = ["-p", f"model:={self._model}", "-p", "backend:=onnxruntime", "-p", "threads:=1"]
        self._start_python(detector_host, "detector", "-m", "edgeyolo_ros", "detector", "--ros-args", *parameters)

    def start_subscriber(self, host, log_name, *options):
        """Start fakes/result_subscriber.py, and return the path of its JSON log."""
        return self._start_python(host, log_name, FAKES_DIRECTORY / "result_subscriber.py", *options)

    def _start_python(self, host, log_name, *arguments, **extra_environment):
        environment = {name: value for name, value in os.environ.items() if name not in LOOPBACK_VARIABLES}
        log_path = self._directory / log_name
        command = [*host.command_prefix, sys.executable, *map(str, arguments)]
        with open(log_path, "w") as log_file:
            process = subprocess.Popen(command, stdout=log_file, env={**environment, **extra_environment})
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return log_path


@pytest.fixture
def hosts():
    with NetworkNamespace() as robot, NetworkNamespace(peer=robot) as remote_host:
        robot.connect_to(remote_host)
        yield robot, remote_host


@pytest.fixture
def processes(tmp_path, spot_model):
    with ExitStack() as cleanup:
        yield HostProcesses(tmp_path, spot_model, cleanup)


def read_records(log_path):
    complete_lines = log_path.read_text().split("\n")[:-1]
    return [json.loads(line) for line in complete_lines]


def wait_for_matching_record(log_path, predicate):
    """Return the next record in the subscriber's log that satisfies `predicate`."""
    start_index = len(read_records(log_path))
    return wait_until(lambda: list(filter(predicate, read_records(log_path)[start_index:])), 90)[0]


def wait_for_record(log_path, **expected):
    return wait_for_matching_record(log_path, lambda record: expected.items() <= record.items())


def count_records(log_path, key):
    return sum(key in record for record in read_records(log_path))


def wait_for_more_results(log_path, result_count, timeout_s):
    initial_count = count_records(log_path, "detection_count")
    wait_until(lambda: count_records(log_path, "detection_count") > initial_count + result_count, timeout_s)


def test_detector_reports_link_outage_and_recovers(hosts, processes):
    robot, camera_host = hosts
    processes.start_nodes(camera_host, robot, (320, 184))
    local_log = processes.start_subscriber(robot, "local")
    remote_log = processes.start_subscriber(camera_host, "remote")
    wait_for_record(remote_log, detection_count=1)
    initial_outage_count = int(wait_for_record(local_log, state="ok", reliability="reliable")["outages"])

    camera_host.run_ip_command("link set eth0 down")
    assert "Check the camera and the network link" in wait_for_record(local_log, state="stale input")["advice"]
    camera_host.run_ip_command("link set eth0 up")
    wait_for_record(remote_log, detection_count=1)
    status = wait_for_record(remote_log, state="ok", outages=str(initial_outage_count + 1))
    assert status["last_outage"].endswith("the publisher stayed.")

    # This outage lasts until the DDS lease of the camera expires, which takes 20 s.
    camera_host.run_ip_command("link set eth0 down")
    assert "/image has lost its publisher" in wait_for_record(local_log, state="no publisher")["advice"]
    camera_host.run_ip_command("link set eth0 up")
    wait_for_record(remote_log, detection_count=1)
    status = wait_for_record(remote_log, state="ok", outages=str(initial_outage_count + 2), reliability="reliable")
    assert status["last_outage"].endswith("the publisher disappeared.")
    outage_duration_s = int(status["last_outage"].split()[3])
    assert outage_duration_s > 10


def test_slow_image_subscriber_is_throttled_and_does_not_block_detections(hosts, processes):
    robot, remote_host = hosts
    robot.limit_bandwidth("8mbit")
    processes.start_nodes(robot, robot, (640, 360))
    local_log = processes.start_subscriber(robot, "local")
    remote_log = processes.start_subscriber(remote_host, "remote", "--annotated-images")
    wait_for_record(remote_log, is_annotated_image=True)
    assert "subscribe to /detections/image/compressed" in wait_for_record(local_log, state="slow watcher")["advice"]
    wait_for_more_results(local_log, 30, timeout_s=90)
    # Without throttling, there would be one image per result.
    assert count_records(remote_log, "is_annotated_image") <= 5


def test_slow_detections_subscriber_does_not_block_local_subscriber(hosts, processes):
    robot, remote_host = hosts
    # 100 detections are 40 kB, so six results fill the socket's send buffer.
    spots = [(4 + 7 * column, 2 + 4 * row, RED) for column in range(10) for row in range(10)]
    processes.start_nodes(robot, robot, (640, 360), spots=spots)
    local_log = processes.start_subscriber(robot, "local")
    remote_log = processes.start_subscriber(remote_host, "remote")
    wait_for_record(remote_log, detection_count=100)
    # At this rate, a blocking send would take minutes.
    robot.limit_bandwidth("8kbit")
    wait_for_more_results(local_log, 30, timeout_s=15)


@pytest.mark.parametrize(
    ("camera_environment", "expected_remote_camera_count"),
    [({}, 1), ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}, 0)],
    ids=["subnet", "localhost"],
)
def test_camera_node_delivers_best_effort_1080p_without_profile(
    hosts, processes, camera_environment, expected_remote_camera_count
):
    robot, remote_host = hosts
    processes.start_nodes(robot, robot, (1920, 1080), "best_effort", **camera_environment)
    local_log = processes.start_subscriber(robot, "local")
    remote_log = processes.start_subscriber(remote_host, "remote")
    status = wait_for_matching_record(local_log, lambda record: int(record.get("received", 0)) >= 20)
    # With Fast DDS's default segment size, the majority of frames would be lost.
    assert int(status["lost"]) <= 5
    wait_for_record(remote_log, camera_count=expected_remote_camera_count)


def test_detector_reports_frames_lost_by_publisher_with_default_segment_size(hosts, processes):
    robot, _ = hosts
    # This variable makes the camera node keep Fast DDS's defaults, as a third-party driver does.
    processes.start_nodes(robot, robot, (800, 600), "best_effort", FASTDDS_BUILTIN_TRANSPORTS="DEFAULT")
    status = wait_for_record(processes.start_subscriber(robot, "local"), state="frames lost")
    assert int(status["lost"]) >= 5
    assert Path(re.search(r"_PROFILES_FILE=(\S+xml)", status["advice"])[1]).name == "fastdds_large_images.xml"
