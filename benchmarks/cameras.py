"""The result rate of each camera, before and after one of four stops: cameras.py MODEL [--rate 30] [--seconds 10].

It uses a real node over DDS, so run it with scripts/run. The cameras are 640x480, with evenly offset phases.
"""

import argparse
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack

import cv2
import rclpy
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_ros.nodes.common.image_messages import to_image_message

CAMERA_NAMES = ("front", "left", "right", "rear")


def compare_result_rates(model, rate_hz, duration_s):
    """Return the result rates in Hz with all cameras publishing, and after the last one has stopped."""
    namespace = f"/bench_{uuid.uuid4().hex[:6]}"
    result_counts = dict.fromkeys(CAMERA_NAMES, 0)
    message = to_image_message(cv2.resize(cv2.imread(str(SAMPLE_IMAGE_PATH)), (640, 480)), Header())
    parameters = ["-p", f"model:={model}", "-p", f"cameras:=[{', '.join(CAMERA_NAMES)}]"]
    command = [sys.executable, "-m", "edgeyolo_ros", "detector", "--ros-args", "-r", f"__ns:={namespace}", *parameters]
    with ExitStack() as cleanup:
        detector = cleanup.enter_context(subprocess.Popen(command))
        cleanup.callback(detector.terminate)
        rclpy.init()
        cleanup.callback(rclpy.try_shutdown)
        node = rclpy.create_node("cameras", namespace=namespace)
        executor = rclpy.executors.SingleThreadedExecutor()
        executor.add_node(node)

        def start_camera(name):
            def count_result(_):
                result_counts[name] += 1

            def publish_frame():
                message.header.stamp = node.get_clock().now().to_msg()
                publisher.publish(message)

            publisher = node.create_publisher(Image, f"{name}/image", 5)
            node.create_subscription(Detection2DArray, f"{name}/detections", count_result, 100, raw=True)
            time.sleep(1 / rate_hz / len(CAMERA_NAMES))
            return node.create_timer(1 / rate_hz, publish_frame)

        def measure_rates_hz(window_s):
            initial_counts = dict(result_counts)
            end_time = time.monotonic() + window_s
            while time.monotonic() < end_time:
                executor.spin_once(timeout_sec=0.05)
            if detector.poll() is not None:
                sys.exit(f"The detector exited with status {detector.returncode}.")
            return [(result_counts[name] - initial_counts[name]) / window_s for name in CAMERA_NAMES]

        timers = [start_camera(name) for name in CAMERA_NAMES]
        # Wait until every camera gets results, then warm up.
        while not all(measure_rates_hz(1)):
            pass
        measure_rates_hz(2)
        initial_rates_hz = measure_rates_hz(duration_s)
        timers[-1].cancel()
        return initial_rates_hz, measure_rates_hz(duration_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rate", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    rates_hz = compare_result_rates(arguments.model, arguments.rate, arguments.seconds)
    for name, before_hz, after_hz in zip(CAMERA_NAMES, *rates_hz):
        print(f"{name:6} {before_hz:5.1f} Hz, then {after_hz:5.1f} Hz: {after_hz / before_hz:.0%}")
