"""Publishes the size of the image that the detections refer to."""

from __future__ import annotations

from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, RegionOfInterest
from std_msgs.msg import Header

from edgeyolo_core.ros_messages.fields import get_image_size_topic, is_rectified_topic

_QUEUE_DEPTH = 100


class ImageSizePublisher:
    """Publishes `image_size` below `detections_topic`, since a Detection2DArray has no field for the size.

    `roi.do_rectify` is set if the resolved `image_topic` is that of a rectified image.
    """

    def __init__(self, node: Node, detections_topic: str, image_topic: str) -> None:
        self._publisher = node.create_publisher(CameraInfo, get_image_size_topic(detections_topic), _QUEUE_DEPTH)
        self._roi = RegionOfInterest(do_rectify=is_rectified_topic(image_topic))

    def publish(self, size_wh: tuple[int, int], header: Header) -> None:
        """Publish `size_wh` with `header` if the topic has a subscriber. Call this before publishing the detections."""
        if self._publisher.get_subscription_count():
            self._publisher.publish(CameraInfo(header=header, width=size_wh[0], height=size_wh[1], roi=self._roi))
