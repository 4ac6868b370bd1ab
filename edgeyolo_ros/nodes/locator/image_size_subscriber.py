"""Subscribes to the size of the image that the detector's bounding boxes refer to."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from rclpy.node import Node
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Header

from edgeyolo_core.localization.time_synchronization import MessagePending, StampIndex, create_missing_input_error
from edgeyolo_core.ros_messages.fields import get_image_size_topic

# How much later than a detector's `detections` publisher its `image_size` publisher may be discovered.
_DISCOVERY_TIMEOUT_S = 1.0
_QUEUE_DEPTH = 100


class ImageGeometry(NamedTuple):
    """The size and rectification of the detector's image. `size_wh` is None if the detector does not publish it."""

    size_wh: tuple[int, int] | None = None
    is_rectified: bool = False


class ImageSizeSubscriber:
    """Subscribes to `image_size` below the resolved `detections_topic`. A bag or another detector may lack it."""

    def __init__(self, node: Node, detections_topic: str) -> None:
        self._node = node
        self._detections_topic = detections_topic
        self._topic = get_image_size_topic(detections_topic)
        self._geometries: StampIndex[ImageGeometry] = StampIndex()
        self._has_logged_missing_publisher = False
        self._detector_count = 0
        self._discovery_deadline_s = -math.inf
        node.create_subscription(CameraInfo, self._topic, self._on_image_size, _QUEUE_DEPTH)

    def poll_detectors(self) -> None:
        """Start the discovery timeout if a new detector has appeared.

        Call this periodically, so that the timeout usually expires before the first detections arrive.
        """
        detector_count = self._node.count_publishers(self._detections_topic)
        now_s = time.monotonic()
        if detector_count > self._detector_count and now_s >= self._discovery_deadline_s:
            self._discovery_deadline_s = now_s + _DISCOVERY_TIMEOUT_S
        self._detector_count = detector_count

    def get_geometry(self, image_header: Header, may_wait: bool) -> ImageGeometry:
        """Return the geometry with the stamp of `image_header`, or the default one if the topic has no publisher.

        Raises:
            MessagePending: The message may still arrive, since DDS can deliver it after the detections.
            BadFrame: The topic has a publisher but no message with this stamp, and `may_wait` is false.
        """
        if (geometry := self._geometries.get(image_header)) is not None:
            return geometry
        if self._node.count_publishers(self._topic):
            raise create_missing_input_error(
                f"{self._topic} has a publisher, but no message with the stamp of these detections, so their image "
                f"size is unknown. If this persists, check that one detector publishes {self._detections_topic}.",
                may_wait,
            )
        self.poll_detectors()
        if time.monotonic() < self._discovery_deadline_s:
            raise MessagePending
        # The logger's once=True would inspect the call stack for every frame.
        if not self._has_logged_missing_publisher:
            self._has_logged_missing_publisher = True
            self._node.get_logger().warning(
                f"{self._topic} has no publisher, so the image is assumed to have CameraInfo's size."
            )
        return ImageGeometry()

    def _on_image_size(self, message: CameraInfo) -> None:
        self._geometries.add(message.header, ImageGeometry((message.width, message.height), message.roi.do_rectify))
