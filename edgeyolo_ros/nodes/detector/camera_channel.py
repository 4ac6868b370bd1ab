"""The detector node's per-camera state: topics and diagnostics."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Callable

from rclpy.node import Node
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.common.settings import Settings, define_setting, require_number
from edgeyolo_core.imaging.bit_depth import BitDepthConverter
from edgeyolo_core.imaging.lazy_decoding import create_lazy_image
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.ros_messages.fields import get_stamp_ns
from edgeyolo_core.structures.detections import Detections
from edgeyolo_ros.nodes.common.detection_messages import serialize_detection_array
from edgeyolo_ros.nodes.common.diagnostics_publisher import LOG_THROTTLE_PERIOD_S
from edgeyolo_ros.nodes.common.image_subscriber import ImageInputSettings, parse_levels
from edgeyolo_ros.nodes.common.rate_limiter import RateLimiter
from edgeyolo_ros.nodes.detector.annotated_image_publisher import AnnotatedImagePublisher, JpegSettings
from edgeyolo_ros.nodes.detector.annotator_client import AnnotatorClient
from edgeyolo_ros.nodes.detector.diagnostics import CameraDiagnostics
from edgeyolo_ros.nodes.detector.image_size_publisher import ImageSizePublisher
from edgeyolo_ros.nodes.detector.source_input import SourceInput
from edgeyolo_ros.nodes.detector.topic_input import TopicInput

_MIN_QUEUE_DEPTH = 10


@dataclass(frozen=True)
class RateLimitSettings(Settings):
    """The parameter that limits the input rate."""

    max_rate_hz: float = define_setting(
        0.0, require_number(0, 10_000), "Maximum frames per second to process for each camera; 0 is unlimited."
    )


class CameraChannel:
    """Receives the frames of one camera, and publishes their detections and annotated images.

    Args:
        node: The node that owns the topics.
        create_input: Returns the camera's input, given the prefix of its topics and the callback for its frames.
        annotator: Draws and publishes the annotated images.
        namespace: The camera's entry in the `cameras` parameter, or "" for a single camera.
        input_settings: The settings of the image subscription.
        detect_interval: The number of frames from one run of the network to the next.
        submit_frame: Called with each image message that is within `max_rate_hz`.

    Attributes:
        input: The subscription or source that delivers the frames.
        frame_wh: The size of the last processed frame, or None before the first.
    """

    def __init__(
        self,
        node: Node,
        create_input: Callable[[str, Callable[[Any], None]], TopicInput | SourceInput],
        annotator: AnnotatorClient,
        namespace: str,
        input_settings: ImageInputSettings,
        detect_interval: int,
        submit_frame: Callable[[Any], None],
    ) -> None:
        self._node = node
        self._submit_frame = submit_frame
        self.namespace = namespace
        topic_prefix = f"{namespace}/" if namespace else ""
        # The carried frames that have waited for a keyframe are published in a burst of up to two intervals.
        queue_depth = max(_MIN_QUEUE_DEPTH, 2 * detect_interval + 1)
        self._detections_publisher = node.create_publisher(Detection2DArray, f"{topic_prefix}detections", queue_depth)
        self._keyframe_publisher = node.create_publisher(
            Detection2DArray, f"{self._detections_publisher.topic_name}/keyframes", _MIN_QUEUE_DEPTH
        )
        self._annotated_image_publisher = AnnotatedImagePublisher(node, f"{topic_prefix}detections/image", annotator)
        self._frame_rate_limiter = RateLimiter(0)
        self._bit_depth_converter = BitDepthConverter(parse_levels(input_settings.image_levels))
        self._log_rate_limiter = RateLimiter(1 / LOG_THROTTLE_PERIOD_S)
        self.input = create_input(topic_prefix, self._on_image)
        self._image_size_publisher = ImageSizePublisher(node, self._detections_publisher.topic_name, self.input.topic)
        self.diagnostics = CameraDiagnostics(node, self.input, self._annotated_image_publisher)
        self.frame_wh: tuple[int, int] | None = None

    def apply_settings(self, rate_limit_settings: RateLimitSettings, jpeg_settings: JpegSettings) -> None:
        """Apply the dynamic parameters in `rate_limit_settings` and `jpeg_settings` to the following frames."""
        self._frame_rate_limiter.set_rate(rate_limit_settings.max_rate_hz)
        self._annotated_image_publisher.apply_settings(jpeg_settings)

    def decode_image(self, message: Any) -> LazyImage:
        """Wrap an Image or CompressedImage `message` for lazy decoding. Raise BadFrame if it is malformed."""
        return create_lazy_image(message, self._bit_depth_converter)

    def report_bad_frame(self, error: BadFrame) -> None:
        """Record `error` for the diagnostics, and log it at most once per `LOG_THROTTLE_PERIOD_S`."""
        self.diagnostics.last_frame_error = str(error)
        # The logger's own throttle is per call site, so one camera's errors would suppress another's.
        if self._log_rate_limiter.try_acquire(time.monotonic()):
            self._node.get_logger().error(f"Bad frame on {self.input.name}: {error}")

    def publish_detections(self, header: Header, image: LazyImage, detections: Detections) -> None:
        """Publish the image size, the detections and the annotated image of one frame.

        Args:
            header: The header of the image message, which every output copies.
            image: The frame.
            detections: The detections in the frame's pixel coordinates.
        """
        stamp_ns = get_stamp_ns(header)
        self._image_size_publisher.publish(image.size_wh, header)
        message = serialize_detection_array(detections, header)
        self._detections_publisher.publish(message)
        if not detections.carried and self._keyframe_publisher.get_subscription_count():
            self._keyframe_publisher.publish(message)
        now_ns = self._node.get_clock().now().nanoseconds
        self.diagnostics.frame_age_s = (now_ns - stamp_ns) / 1e9 if stamp_ns else None
        self.frame_wh = image.size_wh
        self._annotated_image_publisher.submit_frame(image, detections, header)

    def _on_image(self, message: Any) -> None:
        if self._frame_rate_limiter.try_acquire(time.monotonic()):
            self._submit_frame(message)
        else:
            self.diagnostics.skipped_count += 1
