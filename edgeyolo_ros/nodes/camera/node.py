"""The camera node: publishes the frames of a source, with CameraInfo."""

from __future__ import annotations

import threading
import time

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.imaging.lazy_decoding import DecodedMessage, create_lazy_image
from edgeyolo_ros.nodes.common.diagnostics_publisher import (
    DIAGNOSTICS_PERIOD_S,
    LOG_THROTTLE_PERIOD_S,
    OK,
    DiagnosticsPublisher,
)
from edgeyolo_ros.nodes.common.frame_capture import EXIT_DELAY_S, FrameCapture
from edgeyolo_ros.nodes.common.image_messages import to_image_message, to_jpeg_message
from edgeyolo_ros.nodes.common.parameters import declare_settings, warn_about_unknown_parameters
from edgeyolo_ros.nodes.common.rclpy_compatibility import resolve_topic_name
from edgeyolo_ros.nodes.common.runner import create_steady_timer
from edgeyolo_ros.nodes.common.source_settings import SourceSettings

_SUBSCRIBER_POLL_PERIOD_S = 0.05
_STOP_TIMEOUT_S = 0.8

SETTINGS = (SourceSettings,)
PUBLISHES_IMAGES = True


class CameraNode:
    """Publishes the frames of `source` from a background thread, and sets `stop` at their end.

    Raises:
        UserError: A parameter is invalid, or the source or the calibration file cannot be opened.
    """

    def __init__(self, node: Node, stop: threading.Event) -> None:
        self._node = node
        self._stop = stop
        (source,) = declare_settings(node, SourceSettings).split_by_camera([""])
        warn_about_unknown_parameters(node, SETTINGS)
        if not source:
            raise UserError(
                "The parameter `source` is not set. Set it to an image file, directory, video, bag, URL or GStreamer "
                "pipeline, or to a webcam index such as 0."
            )
        # As in image_transport, the other two topics are derived from the remapped name of `image`.
        image_topic = resolve_topic_name(node, "image", Image)
        self._capture = capture = FrameCapture(node, source, image_topic, self._publish_frame)
        self._image_publisher = node.create_publisher(Image, "image", capture.qos)
        self._jpeg_publisher = node.create_publisher(CompressedImage, f"{image_topic}/compressed", capture.qos)
        self._diagnostics_publisher = DiagnosticsPublisher(node)
        node.get_logger().info(f"Publishing {capture.name} on {image_topic}")
        create_steady_timer(node, DIAGNOSTICS_PERIOD_S, self._publish_diagnostics)
        self._start_timer = create_steady_timer(node, _SUBSCRIBER_POLL_PERIOD_S, self._enable_capture_when_ready)
        capture.start()

    def process_pending_work(self) -> None:
        """Re-raise the exception that ended the capture, if any, and set `stop` at the end of the source."""
        self._capture.raise_if_failed()
        if self._capture.has_ended:
            time.sleep(EXIT_DELAY_S)
            self._stop.set()

    def close(self) -> bool:
        """Stop the capture, and return whether its thread exited in time."""
        self._capture.request_stop()
        return self._capture.wait_until_stopped(_STOP_TIMEOUT_S)

    def _enable_capture_when_ready(self) -> None:
        """Start a live source immediately, and a recording when the first subscriber appears."""
        capture = self._capture
        if capture.is_live or capture.camera_info_publisher.has_subscribers() or self._has_image_subscribers():
            capture.enabled = True
            self._start_timer.cancel()

    def _has_image_subscribers(self) -> bool:
        return any(publisher.get_subscription_count() for publisher in (self._image_publisher, self._jpeg_publisher))

    def _publish_frame(self, frame: DecodedMessage) -> None:
        try:
            image = create_lazy_image(frame)
            if self._image_publisher.get_subscription_count():
                self._image_publisher.publish(to_image_message(image.decode_full_size(), frame.header))
            if self._jpeg_publisher.get_subscription_count():
                self._jpeg_publisher.publish(to_jpeg_message(image.decode_full_size(), frame.header))
        except BadFrame as error:
            self._node.get_logger().error(str(error), throttle_duration_sec=LOG_THROTTLE_PERIOD_S)

    def _publish_diagnostics(self) -> None:
        level, state, advice = self._capture.find_problem() or (OK, "ok", "")
        values = {**self._capture.get_diagnostic_values(), "advice": advice}
        self._diagnostics_publisher.publish([self._diagnostics_publisher.create_status(level, state, values)])


start_node = CameraNode
