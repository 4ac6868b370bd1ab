"""The code common to the echo node and the conventional node: one subscription, one publisher and `rclpy.spin`."""

from __future__ import annotations

import argparse
import signal
from contextlib import ExitStack, suppress
from typing import Any, Callable

import rclpy
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray

from edgeyolo_ros.nodes.common.runner import create_node


def parse_arguments(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, list[str]]:
    """Add `--jpeg` to `parser`, and return the parsed arguments and the remaining ROS arguments."""
    parser.allow_abbrev = False
    parser.add_argument("--jpeg", action="store_true")
    return parser.parse_known_args()


def run_node(detect: Callable[[Any], Detection2DArray], is_jpeg: bool, ros_arguments: list[str]) -> None:
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        node = create_node(rclpy, "bench_baseline", ros_arguments, cleanup)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        publisher = node.create_publisher(Detection2DArray, "detections", 10)
        message_type, topic = (CompressedImage, "image/compressed") if is_jpeg else (Image, "image")
        node.create_subscription(message_type, topic, lambda message: publisher.publish(detect(message)), 1)
        rclpy.spin(node)
