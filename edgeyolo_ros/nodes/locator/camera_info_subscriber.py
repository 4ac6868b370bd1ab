"""Subscribes to CameraInfo, and provides the camera model for an image."""

from __future__ import annotations

from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Header

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.localization.camera_model import CameraModel, is_in_own_frame
from edgeyolo_core.localization.time_synchronization import StampIndex, create_missing_input_error


def are_different_frames(first: Header, second: Header) -> bool:
    """Return whether the headers `first` and `second` differ in `frame_id`, ignoring a leading slash.

    An empty one matches any frame.
    """
    return len({header.frame_id.lstrip("/") for header in (first, second)} - {""}) > 1


class CameraInfoSubscriber:
    """Buffers the CameraInfo messages on `topic`.

    With `in_camera_frame`, the stereo offsets Tx and Ty are always ignored: see `CameraModel.from_camera_info`.

    Attributes:
        topic: The absolute topic name after remapping.
    """

    def __init__(self, node: Node, topic: str, in_camera_frame: bool = False) -> None:
        self._node = node
        self._unresolved_topic = topic
        self._in_camera_frame = in_camera_frame
        self._has_logged_offset = False
        self._latest_message: CameraInfo | None = None
        self._messages_by_stamp: StampIndex[CameraInfo] = StampIndex()
        self.topic = node.create_subscription(CameraInfo, topic, self._on_message, qos_profile_sensor_data).topic_name

    @property
    def has_message(self) -> bool:
        """Whether any CameraInfo has been received."""
        return self._latest_message is not None

    def get_camera_model(
        self, image_header: Header, rectified: bool, may_wait: bool, error_prefix: str = ""
    ) -> CameraModel:
        """Return the camera model of the CameraInfo with the image's stamp, or else of the latest CameraInfo.

        The stamp is preferred because the zoom or the ROI may have changed since the image was captured.

        Args:
            image_header: The header of the image.
            rectified: Whether the image is rectified, which selects P instead of K and D.
            may_wait: Whether the caller can retry later.
            error_prefix: Prepended to the error message if no CameraInfo has been received.

        Raises:
            MessagePending: No CameraInfo has been received, and `may_wait` is true.
            BadFrame: No CameraInfo has been received and `may_wait` is false, or its intrinsics are invalid.
        """
        camera_info = self._messages_by_stamp.get(image_header) or self._latest_message
        if camera_info is None:
            raise create_missing_input_error(
                f"{error_prefix}No CameraInfo has been received on {self.topic}. Remap `{self._unresolved_topic}`.",
                may_wait,
            )
        # P projects from CameraInfo's frame. An image with another frame_id is in its own camera's frame.
        in_camera_frame = (
            self._in_camera_frame
            or are_different_frames(image_header, camera_info.header)
            or is_in_own_frame(camera_info, self.topic)
        )
        try:
            camera_model = CameraModel.from_camera_info(camera_info, rectified, in_camera_frame)
        except BadFrame as error:
            raise BadFrame(f"{self.topic}: {error}") from error
        # Even with once=True, the logger inspects the call stack on every call.
        if not self._has_logged_offset and camera_model.pose.position.any():
            self._has_logged_offset = True
            self._node.get_logger().warning(
                f"P on {self.topic} puts the camera at {camera_model.pose.position.round(3).tolist()} m in the frame "
                f"{camera_info.header.frame_id}. If that is this camera's own frame, set own_optical_frame to true.",
                once=True,
            )
        return camera_model

    def _on_message(self, camera_info: CameraInfo) -> None:
        if self._latest_message is None:
            self._node.get_logger().info(
                f"The calibration on {self.topic} is for {camera_info.width}x{camera_info.height}."
            )
        self._latest_message = camera_info
        self._messages_by_stamp.add(camera_info.header, camera_info)
