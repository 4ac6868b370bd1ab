"""The client of the annotator, the child process that draws annotations and publishes images.

DDS sends on the caller's thread and blocks while the link is congested. Meanwhile rclpy holds the GIL, and Fast DDS
holds the participant's send lock. So only a separate process prevents a slow subscriber from delaying `detections`.
"""

from __future__ import annotations

import pickle
import socket
import subprocess
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Header

from edgeyolo_core.common.child_process import build_child_command
from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.inference.pipeline.stage_queue import StageQueue
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.visualization.annotation import downscale_frame
from edgeyolo_ros.nodes.common.dds_segments import kill_and_remove_segments
from edgeyolo_ros.nodes.detector import annotator
from edgeyolo_ros.nodes.detector.throttled_topic import ThrottledTopic

_POLL_PERIOD_S = 0.25
_REPLY_TIMEOUT_S = 120.0
_EXIT_TIMEOUT_S = 0.25
_RESTART_DELAY_S = 2.0


class AnnotationRequest(NamedTuple):
    """One frame to annotate and publish on `topic`.

    The image is downscaled to a long side of at most `max_side` pixels. It is published as a JPEG of `jpeg_quality`,
    or uncompressed if that is None. Without `detections`, it is published unchanged.
    """

    topic: ThrottledTopic
    header: Header
    image: LazyImage
    detections: Detections | None
    max_side: int
    jpeg_quality: int | None = None


class AnnotatorClient:
    """Forwards requests to the annotator process from a background thread.

    The process starts when one of `topics` has a subscriber, and is restarted if it exits. Add all topics before
    calling `start`.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self.topics: list[ThrottledTopic] = []
        self._requests: StageQueue[AnnotationRequest] = StageQueue(drop_oldest=True)
        self._socket: socket.socket | None = None
        self._stop = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._supervise_annotator, name="annotate", daemon=True)

    def start(self) -> None:
        """Start the background thread."""
        self._thread.start()

    def submit_request(self, request: AnnotationRequest) -> None:
        """Queue `request` without blocking. It replaces a queued request for the same topic."""
        self._requests.put(id(request.topic), request)

    def raise_if_failed(self) -> None:
        """Re-raise the exception that ended the background thread, if any."""
        if self._error:
            raise self._error

    def request_stop(self) -> None:
        """Discard the queued requests, and signal the thread and the process to exit. Does not block."""
        self._stop.set()
        self._requests.close(discard=True)
        with suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def wait_until_stopped(self) -> bool:
        """Wait for the background thread after `request_stop`, and return whether it exited in time."""
        self._thread.join(_EXIT_TIMEOUT_S + 0.2)
        return not self._thread.is_alive()

    def _supervise_annotator(self) -> None:
        try:
            while not self._stop.is_set():
                has_request = self._requests.wait_for_item(_POLL_PERIOD_S)
                if has_request or any(topic.has_subscribers() for topic in self.topics):
                    self._run_annotator()
                    self._stop.wait(_RESTART_DELAY_S)
        except Exception as error:  # noqa: BLE001 - re-raised by raise_if_failed()
            self._error = error

    def _run_annotator(self) -> None:
        """Start the process, and send it requests until the client is stopped or the process fails."""
        self._socket, child_socket = socket.socketpair()
        self._socket.settimeout(_REPLY_TIMEOUT_S)
        process = None
        try:
            with self._socket as connection, connection.makefile("rwb") as stream:
                with child_socket:
                    command = build_child_command(annotator.serve_requests, child_socket.fileno())
                    # A new session isolates the child from Ctrl-C. It exits when the socket is closed.
                    process = subprocess.Popen(command, pass_fds=[child_socket.fileno()], start_new_session=True)
                _call_annotator(stream, self._describe_node())
                for requests in self._requests:
                    for request in requests:
                        _send_request(stream, request)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            if not self._stop.is_set():
                self._node.get_logger().error(f"Restarting the annotated image process after {error!r}.")
        finally:
            if process:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_TIMEOUT_S)
                kill_and_remove_segments(process)

    def _describe_node(self) -> tuple[str, list[str], list[tuple[str, type, str]]]:
        """Return the annotator's node name, its ROS arguments, and each topic's name, type and reliability."""
        node = self._node
        detector_name = node.get_name()
        detector_namespace = node.get_namespace()
        ros_arguments = ["--ros-args", "-r", f"__ns:={detector_namespace}"]
        for name, namespace, enclave in node.get_node_names_and_namespaces_with_enclaves():
            if (name, namespace) == (detector_name, detector_namespace):
                ros_arguments += ["--enclave", enclave]
        topics = [(topic.name, topic.message_type, topic.reliability) for topic in self.topics]
        # The leading underscore hides the node from `ros2 node list`.
        return f"_{detector_name}_annotator", ros_arguments, topics


def _send_request(stream: Any, request: AnnotationRequest) -> None:
    # The topic may have been throttled, or lost its subscriber, while the request was queued.
    if request.topic.should_publish():
        # A JPEG that decoded at a reduced size can still be corrupt at full size.
        with suppress(BadFrame):
            detections = request.detections
            if detections is None:
                pixels = request.image.decode_full_size()
            else:
                pixels, detections = downscale_frame(request.image, detections, request.max_side)
            arguments = (request.topic.name, request.header, pixels.shape, detections, request.jpeg_quality)
            request.topic.record_blocked_time(_call_annotator(stream, arguments, np.ascontiguousarray(pixels).data))


def _call_annotator(stream: Any, arguments: tuple[Any, ...], pixels: bytes | memoryview = b"") -> Any:
    pickle.dump(arguments, stream)
    stream.write(pixels)
    stream.flush()
    return pickle.load(stream)
