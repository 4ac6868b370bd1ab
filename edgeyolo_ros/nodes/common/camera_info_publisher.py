"""Publishes the CameraInfo of captured frames."""

from __future__ import annotations

import posixpath

from rclpy.node import Node
from rclpy.qos import QoSProfile
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Header

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.localization.calibration_file import read_calibration_fields


def read_calibration(path_or_url: str) -> CameraInfo:
    """Read a calibration file into a CameraInfo with an empty header. Raise `UserError` if it is invalid."""
    return CameraInfo(**read_calibration_fields(path_or_url))


class CameraInfoPublisher:
    """Publishes `camera_info` beside the resolved `image_topic`, as image_transport does.

    The intrinsics are those of the file `calibration`, or zero if that is empty.

    Raises:
        UserError: The calibration file is invalid.
    """

    def __init__(self, node: Node, image_topic: str, calibration: str, qos: QoSProfile) -> None:
        self._calibration_name = calibration
        self._calibration = read_calibration(calibration) if calibration else None
        topic = posixpath.join(posixpath.dirname(image_topic), "camera_info")
        self._publisher = node.create_publisher(CameraInfo, topic, qos)

    def has_subscribers(self) -> bool:
        """Return whether DDS has matched at least one subscription to the topic."""
        return self._publisher.get_subscription_count() > 0

    def publish(self, size_wh: tuple[int, int], header: Header) -> None:
        """Publish the CameraInfo of a frame with `size_wh` and `header`, if the topic has a subscriber.

        Raises:
            UserError: The calibration is for another size.
        """
        width, height = size_wh
        calibration = self._calibration
        if calibration and (calibration.width, calibration.height) != (width, height):
            raise UserError(
                f"{self._calibration_name} is for {calibration.width}x{calibration.height}, but the frames are "
                f"{width}x{height}. Set `calibration` to a file for this resolution."
            )
        if self.has_subscribers():
            camera_info = calibration or CameraInfo(width=width, height=height)
            camera_info.header = header
            self._publisher.publish(camera_info)
