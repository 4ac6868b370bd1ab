"""Prints one JSON line per Detection2DArray and diagnostic status, for a test in another network namespace.

With --annotated-images it also subscribes to the annotated image topic, as RViz does.
"""

import json
import sys

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray


def print_record(**fields):
    print(json.dumps(fields), flush=True)


def on_diagnostics(message):
    for status in message.status:
        values = {pair.key: pair.value for pair in status.values}
        print_record(state=status.message, camera_count=node.count_publishers("/image"), **values)


def on_detections(message):
    print_record(detection_count=len(message.detections))


rclpy.init()
node = rclpy.create_node("result_subscriber")
node.create_subscription(DiagnosticArray, "/diagnostics", on_diagnostics, 10)
node.create_subscription(Detection2DArray, "detections", on_detections, 10)
if "--annotated-images" in sys.argv:
    node.create_subscription(Image, "detections/image", lambda _: print_record(is_annotated_image=True), 1)
rclpy.spin(node)
