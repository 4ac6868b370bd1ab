import os
import re

import pytest

pytest.importorskip("rclpy")

from edgeyolo_ros.cli import main
from fixtures.doctor import parse_doctor_report


def test_doctor_passes_on_cpu_host_with_ros(capsys):
    assert main(["doctor"]) == 0
    report = parse_doctor_report(capsys)
    assert report["ROS 2"] == ("ok", f"{os.environ['ROS_DISTRO']}, with the RMW rmw_fastrtps_cpp")
    assert report["Messages"] == ("ok", "vision_msgs in the Humble layout")
    assert report["TensorRT"][1].startswith("not installed, so models run on the CPU")
    assert re.match(r"a person, with score 0\.[5-9]\d, in \d+ ms on .*CPU", report["Detection"][1])
