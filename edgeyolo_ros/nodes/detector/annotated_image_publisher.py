"""Selects the frames for one camera's annotated image topics."""

from __future__ import annotations

import time
from dataclasses import dataclass

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from edgeyolo_core.common.settings import MAX_INPUT_SIDE, Settings, define_setting, require_integer, require_number
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.structures.detections import Detections
from edgeyolo_ros.nodes.common.rate_limiter import RateLimiter
from edgeyolo_ros.nodes.detector.annotator_client import AnnotationRequest, AnnotatorClient
from edgeyolo_ros.nodes.detector.throttled_topic import ThrottledTopic


@dataclass(frozen=True)
class JpegSettings(Settings):
    """Parameters of the compressed annotated image topic."""

    jpeg_rate_hz: float = define_setting(2.0, require_number(0.001, 1000), "Maximum rate of the annotated JPEG images.")
    jpeg_long_side: int = define_setting(
        640,
        require_integer(32, MAX_INPUT_SIDE),
        "Maximum long side of the annotated JPEG images in pixels; larger frames are downscaled.",
    )
    jpeg_quality: int = define_setting(60, require_integer(1, 100), "Quality of the annotated JPEG images.")


class AnnotatedImagePublisher:
    """Has `annotator` publish full-size images on `topic`, and downscaled JPEG images on `topic`/compressed.

    An image is drawn only for a topic that has a subscriber.
    """

    def __init__(self, node: Node, topic: str, annotator: AnnotatorClient) -> None:
        self._annotator = annotator
        self._raw_topic = ThrottledTopic(node, Image, topic)
        # image_transport expects the compressed topic below the remapped name of the raw one.
        self._jpeg_topic = ThrottledTopic(node, CompressedImage, f"{self._raw_topic.name}/compressed")
        annotator.topics += [self._raw_topic, self._jpeg_topic]
        self._jpeg_settings = JpegSettings()
        self._jpeg_rate_limiter = RateLimiter(self._jpeg_settings.jpeg_rate_hz)

    def describe_throttling(self) -> str:
        """Return why a topic is throttled and how to avoid it, or "" if neither topic is."""
        if self._raw_topic.is_throttled():
            return self._raw_topic.describe_throttling(f"subscribe to {self._jpeg_topic.name}")
        if self._jpeg_topic.is_throttled():
            return self._jpeg_topic.describe_throttling("lower jpeg_rate_hz")
        return ""

    def apply_settings(self, jpeg_settings: JpegSettings) -> None:
        """Use `jpeg_settings` for the following frames."""
        self._jpeg_settings = jpeg_settings
        self._jpeg_rate_limiter.set_rate(jpeg_settings.jpeg_rate_hz)

    def submit_frame(self, image: LazyImage, detections: Detections, header: Header) -> None:
        """Queue `image` with its `detections` and `header` for annotation, without blocking.

        It replaces a frame that is still queued.
        """
        if self._raw_topic.should_publish():
            request = AnnotationRequest(self._raw_topic, header, image, detections, max(image.size_wh))
            self._annotator.submit_request(request)
        if self._jpeg_topic.should_publish() and self._jpeg_rate_limiter.try_acquire(time.monotonic()):
            settings = self._jpeg_settings
            request = AnnotationRequest(
                self._jpeg_topic, header, image, detections, settings.jpeg_long_side, settings.jpeg_quality
            )
            self._annotator.submit_request(request)
