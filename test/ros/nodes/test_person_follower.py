"""Runs the rclpy consumer of docs/python.md as a process, over DDS."""

import signal
import sys
import time

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import Twist
from std_msgs.msg import Empty, Header
from vision_msgs.msg import Detection2DArray

from edgeyolo_core import Detections
from edgeyolo_ros.nodes.detector.image_size_publisher import ImageSizePublisher
from fixtures.manual import read_python_blocks
from fixtures.reference_messages import create_detection_array
from fixtures.waiting import wait_until

(SOURCE,) = read_python_blocks("python.md", "Following a person")
STOP = (0, 0)
# Rows of class, track ID and box, in a 640x480 image.
FAR_LEFT = ("person", 1, [0, 200, 40, 296])
NEAR_RIGHT = ("person", 2, [300, 0, 468, 480])
FAR_RIGHT = ("person", 4, [500, 200, 550, 330])
# As a camera at head height sees a person at arm's length.
TRUNCATED_LEFT = ("person", 1, [0, 240, 200, 480])
LARGE_DOG = ("dog", 3, [200, 0, 440, 480])
# The speed and turn rate: both limits; and no reversing, with a turn of 1.5 x the offset of 0.2.
TOWARD_FAR_LEFT = (0.4, 0.8)
TOWARD_NEAR_RIGHT = (0, -0.3)
TURN_LEFT = (0, 0.8)


class FollowerClient:
    def __init__(self, harness, script_path):
        self._node = harness.node
        self.commands = harness.collect_messages(Twist, "cmd_vel")
        self._publisher = harness.create_publisher(topic="detections", message_type=Detection2DArray)
        self._size_publisher = ImageSizePublisher(harness.node, "detections", "image")
        self.reset_publisher = harness.create_publisher(topic="person_follower/reset", message_type=Empty)
        script_path.write_text(SOURCE)
        self.process = harness.start_process(
            sys.executable, script_path, "--ros-args", "-r", f"__ns:={harness.namespace}"
        )
        wait_until(lambda: self.commands and self.reset_publisher.get_subscription_count())

    def get_last_command(self):
        return round(self.commands[-1].linear.x, 6), round(self.commands[-1].angular.z, 6)

    def publish_rows(self, *rows, age_s=0):
        header = Header(stamp=self._node.get_clock().now().to_msg())
        header.stamp.sec -= age_s
        names, track_ids, boxes = zip(*rows)
        detections = Detections(np.float32(boxes), np.full(len(rows), 0.9), np.arange(len(rows)), names, track_ids)
        self._size_publisher.publish((640, 480), header)
        self._publisher.publish(create_detection_array(detections, header))
        time.sleep(0.02)

    def assert_steady_command(self, expected, *rows, **options):
        """Publish `rows` until the last four commands, which span 0.15 s, are all `expected`."""
        start_index = len(self.commands)

        def publish_and_check():
            self.publish_rows(*rows, **options)
            commands = self.commands[start_index:][-4:]
            return len(commands) == 4 and commands.count(commands[0]) == 4 and self.get_last_command() == expected

        wait_until(publish_and_check, 10)


@pytest.mark.exclusive
def test_follower_keeps_one_track_within_limits_and_stops_when_unsafe(harness, tmp_path):
    follower = FollowerClient(harness, tmp_path / "follow.py")
    follower.assert_steady_command(STOP, LARGE_DOG)
    follower.assert_steady_command(TOWARD_FAR_LEFT, FAR_LEFT, LARGE_DOG)
    follower.assert_steady_command(TURN_LEFT, NEAR_RIGHT, FAR_LEFT)
    follower.assert_steady_command(TOWARD_FAR_LEFT, FAR_RIGHT, FAR_LEFT)
    follower.assert_steady_command(TURN_LEFT, TRUNCATED_LEFT)
    follower.assert_steady_command(STOP, NEAR_RIGHT)
    follower.assert_steady_command(STOP, FAR_LEFT, age_s=1)
    follower.assert_steady_command(TOWARD_FAR_LEFT, FAR_LEFT)

    # The detector is silent for longer than LOST_TIMEOUT_S, and then reuses the track ID.
    wait_until(lambda: follower.get_last_command() == STOP, 1)
    time.sleep(1.7)
    follower.assert_steady_command(STOP, FAR_LEFT)
    assert "The person is lost" in follower.process.read_output()
    follower.publish_rows(FAR_LEFT, NEAR_RIGHT)
    follower.reset_publisher.publish(Empty())
    follower.assert_steady_command(TOWARD_NEAR_RIGHT, FAR_LEFT, NEAR_RIGHT)

    follower.process.send_signal(signal.SIGINT)
    assert follower.process.wait(10) == 0, follower.process.read_output()
    wait_until(lambda: follower.get_last_command() == STOP, 5)


@pytest.mark.parametrize("layout", ["foxy", "galactic"])
def test_follower_reads_older_message_layouts(harness, tmp_path, layout_environment, layout):
    (tmp_path / "follow.py").write_text(SOURCE)
    program = f"""
import sys, numpy as np, rclpy
sys.path.append({str(tmp_path)!r})
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Header
from vision_msgs.msg import BoundingBox2D, Detection2DArray
from edgeyolo_core import Detections
from edgeyolo_ros.nodes.common.detection_messages import serialize_detection_array
from follow import PersonFollower
assert not hasattr(BoundingBox2D().center, "position")
rclpy.init()
node = PersonFollower()
node.on_image_size(CameraInfo(width=640, height=480))
publisher = node.create_publisher(Detection2DArray, "detections", 1)
person = Detections(np.float32([{FAR_LEFT[2]}]), np.ones(1), np.zeros(1, int), ("person",), np.ones(1, int))
while True:
    publisher.publish(serialize_detection_array(person, Header(stamp=node.get_clock().now().to_msg())))
    rclpy.spin_once(node)
"""
    commands = harness.collect_messages(Twist, "cmd_vel")
    arguments = ("--ros-args", "-r", f"__ns:={harness.namespace}")
    process = harness.start_process(sys.executable, "-c", program, *arguments, env=layout_environment)
    wait_until(lambda: process.poll() is not None or any(command.linear.x for command in commands))
    process.kill()
    assert TOWARD_FAR_LEFT in [(command.linear.x, command.angular.z) for command in commands], process.read_output()
