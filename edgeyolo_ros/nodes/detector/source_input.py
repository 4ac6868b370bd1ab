"""A camera that the detector captures in its own process."""

from __future__ import annotations

import time
from typing import Callable

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image

from edgeyolo_core.imaging.lazy_decoding import DecodedMessage
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.ros_messages.fields import strip_transport_suffix
from edgeyolo_ros.nodes.common.diagnostics_publisher import WARN
from edgeyolo_ros.nodes.common.frame_capture import FrameCapture
from edgeyolo_ros.nodes.common.image_messages import CAMERA_JPEG_QUALITY
from edgeyolo_ros.nodes.common.image_subscriber import ImageInputSettings
from edgeyolo_ros.nodes.common.rclpy_compatibility import resolve_topic_name
from edgeyolo_ros.nodes.common.source_settings import CameraSource
from edgeyolo_ros.nodes.detector.annotator_client import AnnotationRequest, AnnotatorClient
from edgeyolo_ros.nodes.detector.throttled_topic import ThrottledTopic


class SourceInput:
    """Captures `source` while `enabled`, and publishes the camera node's topics at `settings.image_topic`.

    `annotator` converts and publishes the images, and only for a topic that has a subscriber, so that no subscriber
    delays `on_frame`, which the capture thread calls with each frame.

    Attributes:
        topic: The resolved image topic, under `topic_prefix`.
        name: The source, without credentials.
        capture: The capture, whose thread the caller starts and stops.

    Raises:
        UserError: The source or the calibration file cannot be opened.
    """

    def __init__(
        self,
        node: Node,
        settings: ImageInputSettings,
        source: CameraSource,
        annotator: AnnotatorClient,
        topic_prefix: str,
        on_frame: Callable[[DecodedMessage], None],
    ) -> None:
        self._stale_after_s = settings.stale_after_s
        self._annotator = annotator
        self._on_frame = on_frame
        self.topic = strip_transport_suffix(resolve_topic_name(node, topic_prefix + settings.image_topic, Image))
        self.capture = FrameCapture(node, source, self.topic, self._deliver_frame)
        self.name = self.capture.name
        self._raw_topic = ThrottledTopic(node, Image, self.topic, source.reliability)
        self._jpeg_topic = ThrottledTopic(node, CompressedImage, f"{self.topic}/compressed", source.reliability)
        annotator.topics += [self._raw_topic, self._jpeg_topic]
        node.get_logger().info(f"Capturing {self.name}; subscribe to {self.topic} for its frames.")

    @property
    def enabled(self) -> bool:
        """Whether the source is captured. It is false initially."""
        return self.capture.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self.capture.enabled = enabled

    def describe_connection(self) -> str:
        """Return the log message for the end of a problem."""
        return f"Capturing {self.name}."

    def get_diagnostic_values(self) -> dict[str, object]:
        """Return the source's entries for /diagnostics."""
        return self.capture.get_diagnostic_values()

    def find_problem(self, has_recent_frames: bool) -> tuple[bytes, str, str] | None:
        """Return the diagnostic level, state and advice of the first problem that the source has, if any."""
        if problem := self.capture.find_problem():
            return problem
        gap_s = time.monotonic() - self.capture.last_frame_time_s
        if self.capture.is_live and not has_recent_frames and gap_s > self._stale_after_s:
            return WARN, "stale input", f"{self.name} has sent no frame for {gap_s:.0f} s. Check the link to it."
        for topic in (self._raw_topic, self._jpeg_topic):
            if topic.is_throttled():
                return WARN, "slow watcher", topic.describe_throttling("subscribe to detections/image/compressed")
        return None

    def _deliver_frame(self, frame: DecodedMessage) -> None:
        self._on_frame(frame)
        for topic, jpeg_quality in ((self._raw_topic, None), (self._jpeg_topic, CAMERA_JPEG_QUALITY)):
            if isinstance(frame.image, LazyImage) and topic.should_publish():
                max_side = max(frame.image.size_wh)
                self._annotator.submit_request(
                    AnnotationRequest(topic, frame.header, frame.image, None, max_side, jpeg_quality)
                )
