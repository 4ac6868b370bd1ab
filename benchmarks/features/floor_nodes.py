"""Bare rclpy nodes as floors: floor_nodes.py NAME PICKLE_FILE --ros-args ...

`locator` receives the locator's inputs and publishes fixed outputs, all as serialized bytes. `annotator` draws fixed
boxes and labels into each image, and publishes it.
"""

import pickle
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import rclpy
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image

from edgeyolo_ros.nodes.common.allocator import configure_allocator
from node_round_trip import read_stamp, replace_stamp


def create_locator(node, input_types, outputs):
    publishers = [(node.create_publisher(message_type, topic, 1), content) for topic, message_type, content in outputs]
    stamps = dict.fromkeys(input_types)

    def on_message(topic, content):
        stamps[topic] = stamp = read_stamp(content, input_types[topic])
        if set(stamps.values()) == {stamp}:
            for publisher, output in publishers:
                publisher.publish(replace_stamp(output, publisher.msg_type, stamp))

    for topic, message_type in input_types.items():
        node.create_subscription(message_type, topic, partial(on_message, topic), 1, raw=True)


def create_annotator(node, boxes, scale):
    publisher = node.create_publisher(Image, "detections/image", 1)

    def on_image(message):
        image = np.frombuffer(message.data, np.uint8).reshape(message.height, message.width, 3)
        for left, top, right, bottom in boxes:
            cv2.rectangle(image, (left, top), (right, bottom), (0, 255, 0), round(2 * scale))
            cv2.putText(image, "person", (left, top), 0, 0.27 * scale, (0, 0, 0), 1, cv2.LINE_AA)
        publisher.publish(message)

    node.create_subscription(Image, "image", on_image, 1)


if __name__ == "__main__":
    configure_allocator()
    # Without rclpy's handlers, a signal ends the process at once instead of invalidating the context during `spin`.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    floor_node = rclpy.create_node("floor")
    create_endpoints = {"locator": create_locator, "annotator": create_annotator}[sys.argv[1]]
    create_endpoints(floor_node, *pickle.loads(Path(sys.argv[2]).read_bytes()))
    with suppress(KeyboardInterrupt):
        rclpy.spin(floor_node)
