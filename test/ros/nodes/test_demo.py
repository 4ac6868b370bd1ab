import os
import subprocess
import sys

import cv2
import numpy as np
import psutil
import pytest

pytest.importorskip("rclpy")

from edgeyolo_core.streams.sinks import write_image
from edgeyolo_core.visualization.annotation import get_class_color
from edgeyolo_ros.nodes.common.dds_profile import PROFILE_VARIABLES
from fixtures.loopback import LOOPBACK_PROFILE
from fixtures.spot_model import BLUE, RED, create_spot_image
from fixtures.waiting import wait_until

DEMO_COMMAND = [sys.executable, "-m", "edgeyolo_ros", "demo"]


def run_demo(working_directory, *options):
    return subprocess.run([*DEMO_COMMAND, *map(str, options)], cwd=working_directory, capture_output=True, text=True)


def test_demo_annotates_person_in_sample_image(tmp_path):
    result = run_demo(tmp_path)
    assert result.returncode == 0, result.stderr
    assert " person (best score" in result.stdout
    assert "frames received over DDS" in result.stdout
    image = cv2.imread(str(tmp_path / "edgeyolo_demo.jpg")).astype(int)
    has_box_color = np.abs(image - get_class_color(0)).max(2) < 40
    assert has_box_color.sum() > 500


@pytest.mark.exclusive
def test_demo_writes_video_from_image_directory(tmp_path, spot_model):
    for index in range(20):
        write_image(tmp_path / f"a: b/{index}.png", create_spot_image(spots=[(10, 10, BLUE), (30 + index, 30, RED)]))
    result = run_demo(tmp_path, "--source", "a: b", "--model", spot_model, "--out", "annotated.avi")
    assert "1 blue (best score 0.98), 1 red" in result.stdout or "1 red (best score 0.98), 1 blue" in result.stdout
    frame_count = int(cv2.VideoCapture(str(tmp_path / "annotated.avi")).get(cv2.CAP_PROP_FRAME_COUNT))
    assert f"\n{frame_count} frames received" in result.stdout
    assert frame_count >= 10
    assert "no publisher" not in result.stderr


def test_demo_binds_only_to_loopback_without_profile_in_environment(tmp_path, spot_model):
    environment = {key: value for key, value in os.environ.items() if key not in PROFILE_VARIABLES}
    # Unless the demo overrides this value, its nodes cannot discover each other.
    environment["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "OFF"
    command = [*DEMO_COMMAND, "--model", spot_model, "--seconds", "200", "--out", "annotated"]
    with psutil.Popen(command, cwd=tmp_path, env=environment) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("annotated/*")), 50)
            nodes = [process, *process.children()]
            addresses = [{connection.laddr.ip for connection in node.net_connections("udp")} for node in nodes]
            profiles = {node.environ().get(name) for node in nodes[1:] for name in PROFILE_VARIABLES}
        finally:
            process.terminate()
    assert addresses == [{"127.0.0.1"}] * 3
    assert profiles == {str(LOOPBACK_PROFILE)}


@pytest.mark.parametrize(("option", "node_name"), [("--model", "detector"), ("--source", "camera")])
def test_demo_exits_with_error_when_node_fails(tmp_path, option, node_name):
    (tmp_path / "bad.png").write_text("not an image")
    result = run_demo(tmp_path, option, "bad.png")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert f"The {node_name} node has exited" in result.stderr
