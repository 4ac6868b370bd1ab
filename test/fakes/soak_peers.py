"""The camera and the slow subscriber of the soak test.

Usage: soak_peers.py NAMESPACE (camera TRANSPORT RELIABILITY FIRST_INDEX | slow_subscriber)
"""

import itertools
import sys
import time
from pathlib import Path

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray

sys.path.insert(0, str(Path(__file__).parents[1]))
from edgeyolo_ros.nodes.common.image_subscriber import RELIABILITY_POLICIES
from fixtures.soak_frames import SoakFrame

# The pipeline holds three frames, so some frames are dropped.
MAX_FRAMES_IN_FLIGHT = 3


def run_camera(node, transport, reliability, first_index):
    """Publish frames as fast as the detector responds, and publish their stamps on /clock as a simulator does."""
    qos = QoSProfile(depth=5, reliability=RELIABILITY_POLICIES[reliability])
    if transport == "raw":
        image_publisher = node.create_publisher(Image, "image", qos)
    else:
        image_publisher = node.create_publisher(CompressedImage, "image/compressed", qos)
    clock_publisher = node.create_publisher(Clock, "/clock", qos_profile_sensor_data)
    last_result_index = 0

    def on_detections(result):
        nonlocal last_result_index
        last_result_index = int(result.header.frame_id)

    node.create_subscription(Detection2DArray, "detections", on_detections, 1)
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    for index in itertools.count(int(first_index)):
        message = SoakFrame.from_index(index, transport).to_message(transport)
        if index - last_result_index > MAX_FRAMES_IN_FLIGHT:
            executor.spin_once(timeout_sec=0.03)
        clock_publisher.publish(Clock(clock=message.header.stamp))
        image_publisher.publish(message)


def run_slow_subscriber(node):
    def on_message(_):
        print("received", flush=True)
        time.sleep(0.5)

    for message_type, suffix in [(Detection2DArray, ""), (Image, "/image"), (CompressedImage, "/image/compressed")]:
        node.create_subscription(message_type, f"detections{suffix}", on_message, 2, raw=True)
    rclpy.spin(node)


if __name__ == "__main__":
    namespace, role, *arguments = sys.argv[1:]
    rclpy.init(args=[])
    run_peer = {"camera": run_camera, "slow_subscriber": run_slow_subscriber}[role]
    run_peer(rclpy.create_node(role, namespace=namespace), *arguments)
