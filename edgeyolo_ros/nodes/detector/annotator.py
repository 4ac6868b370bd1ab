"""The annotator: the detector's child process that draws annotations, and publishes all of its images."""

from __future__ import annotations

import pickle
import socket
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import cv2
import numpy as np
import rclpy

from edgeyolo_core.visualization.annotation import draw_detections
from edgeyolo_ros.nodes.common.allocator import configure_allocator
from edgeyolo_ros.nodes.common.image_messages import to_image_message, to_jpeg_message
from edgeyolo_ros.nodes.common.runner import DISCOVERY_TIMEOUT_S, create_node
from edgeyolo_ros.nodes.detector.throttled_topic import create_image_publisher


def serve_requests(descriptor: int) -> None:
    """Serve `AnnotatorClient` on the socket with the file descriptor `descriptor` until the client closes it.

    Messages are pickled tuples. The first describes the node to create. Each later one is a frame to annotate and
    publish. Its raw pixels follow it, and its reply is the time in seconds for which the publish call blocked.
    """
    configure_allocator()
    cv2.setNumThreads(1)
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError), ExitStack() as cleanup:
        connection = cleanup.enter_context(socket.socket(fileno=descriptor))
        stream = cleanup.enter_context(connection.makefile("rb"))
        node_name, ros_arguments, topics = pickle.load(stream)
        node_class = partial(rclpy.create_node, start_parameter_services=False)
        node = create_node(rclpy, node_name, ros_arguments, cleanup, node_class, publishes_images=True)
        publishers = {
            topic: create_image_publisher(node, message_type, topic, reliability)
            for topic, message_type, reliability in topics
        }
        discovery_deadline_s = time.monotonic() + DISCOVERY_TIMEOUT_S
        connection.sendall(pickle.dumps(None))
        # Pixels are received and annotated in the data of a reused message, which saves three copies of each frame.
        raw_messages: dict[str, Any] = {}
        while True:
            topic, header, shape, detections, jpeg_quality = pickle.load(stream)
            message = raw_messages.get(topic)
            if message is None or (message.height, message.width) != shape[:2]:
                message = raw_messages[topic] = to_image_message(np.zeros(shape, np.uint8), header)
            if stream.readinto(message.data) < len(message.data):
                return
            message.header = header
            image = np.frombuffer(message.data, np.uint8).reshape(shape)
            if detections is not None:
                draw_detections(image, detections)
            if jpeg_quality:
                message = to_jpeg_message(image, header, jpeg_quality)
            # The detector has matched a subscriber, which this new process may not have discovered yet.
            while not publishers[topic].get_subscription_count() and time.monotonic() < discovery_deadline_s:
                time.sleep(0.01)
            connection.sendall(pickle.dumps(_publish_message(publishers[topic], message)))


def _publish_message(publisher: Any, message: Any) -> float:
    """Publish `message`, and return the seconds for which the call blocked: wall time minus CPU time."""
    start_s = time.monotonic()
    start_cpu_s = time.thread_time()
    publisher.publish(message)
    return time.monotonic() - start_s - (time.thread_time() - start_cpu_s)
