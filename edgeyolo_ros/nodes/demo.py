"""The ROS side of `edgeyolo demo`: starts the camera and detector nodes, and subscribes to the detector's output."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from typing import Any, Callable, Generator, Iterator, NamedTuple

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.imaging.encodings import decode_image_message
from edgeyolo_core.ros_messages.fields import get_stamp_ns
from edgeyolo_ros.common.package_share import find_share_file
from edgeyolo_ros.nodes.common.dds_profile import PROFILE_VARIABLES
from edgeyolo_ros.nodes.common.detection_messages import get_detection_label
from edgeyolo_ros.nodes.common.runner import create_node

_SPIN_TIMEOUT_S = 0.05
_DISCOVERY_TIMEOUT_S = 60.0
# Time after the camera node exits for the frames that are still in the detector's pipeline.
_DRAIN_TIME_S = 1.0
_QUEUE_DEPTH = 30


class FrameResult(NamedTuple):
    """The detector's output for one frame, as a subscriber receives it.

    Attributes:
        detections: The class name and confidence score of each detection.
        annotated_image: The BGR frame with the bounding boxes drawn on it.
        arrival_time_s: The monotonic time at which the detections arrived.
        age_s: The latency from the frame's stamp to the arrival of the detections.
    """

    detections: list[tuple[str, float]]
    annotated_image: np.ndarray
    arrival_time_s: float
    age_s: float


def stream_demo_results(
    detector_parameters: dict[str, Any], camera_parameters: dict[str, Any], stop: threading.Event
) -> Generator[FrameResult, None, None]:
    """Run a camera node and a detector node on the loopback interface, and yield the result for each frame.

    Args:
        detector_parameters: The detector node's parameters by name.
        camera_parameters: The camera node's parameters by name.
        stop: Ends the generator when set. It also ends when the camera node exits.

    Raises:
        UserError: A node has failed, or DDS has not discovered the detector in time.
    """
    _restrict_dds_to_loopback()
    namespace_arguments = ["-r", f"__ns:=/edgeyolo_demo_{uuid.uuid4().hex[:6]}"]
    with ExitStack() as cleanup:
        detector_parameters = {**detector_parameters, "stale_after_s": 3600}
        detector_process = _start_node_process("detector", namespace_arguments, detector_parameters, cleanup)
        node = create_node(rclpy, "demo", ["--ros-args", *namespace_arguments], cleanup)
        executor = SingleThreadedExecutor()
        cleanup.callback(executor.shutdown)
        executor.add_node(node)
        synchronizer = _ResultSynchronizer(node)
        # This idle publisher prevents the detector's "no publisher" warning before and after the camera node runs.
        node.create_publisher(Image, "image", 1)

        def spin_while(condition: Callable[[], bool]) -> Iterator[FrameResult]:
            while condition() and not stop.is_set():
                executor.spin_once(timeout_sec=_SPIN_TIMEOUT_S)
                if detector_process.poll() is not None and not stop.is_set():
                    raise UserError("The detector node has exited. See its error message above.")
                yield from synchronizer.pop_results()

        def is_annotator_ready() -> bool:
            # The detector advertises the topic first, and its annotator process second.
            return node.count_publishers(synchronizer.image_topic) > 1

        # The camera node starts last, so that no frame of a video is published before the detector is ready.
        discovery_deadline_s = time.monotonic() + _DISCOVERY_TIMEOUT_S
        yield from spin_while(lambda: not is_annotator_ready() and time.monotonic() < discovery_deadline_s)
        if not (stop.is_set() or is_annotator_ready()):
            raise UserError(
                f"DDS did not discover the detector within {_DISCOVERY_TIMEOUT_S:g} s. Check that the loopback "
                "interface is up."
            )
        camera_process = _start_node_process("camera", namespace_arguments, camera_parameters, cleanup)
        yield from spin_while(lambda: camera_process.poll() is None)
        if camera_process.returncode and not stop.is_set():
            raise UserError("The camera node has exited. See its error message above.")
        drain_deadline_s = time.monotonic() + _DRAIN_TIME_S
        yield from spin_while(lambda: time.monotonic() < drain_deadline_s)


def _restrict_dds_to_loopback() -> None:
    """Set the environment as scripts/run does, so that webcam images are not published to the network."""
    for name in ("ROS_LOCALHOST_ONLY", "ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER"):
        os.environ.pop(name, None)
    if rclpy.get_rmw_implementation_identifier().startswith("rmw_fastrtps"):
        profile_path = str(find_share_file("config/fastdds_loopback.xml"))
        os.environ.update(dict.fromkeys(PROFILE_VARIABLES, profile_path))
        # With any other range, the RMW adds multicast to the profile.
        os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "SYSTEM_DEFAULT"
    else:
        os.environ.update(ROS_LOCALHOST_ONLY="1", ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST")


class _ResultSynchronizer:
    """Pairs each Detection2DArray with the annotated image that has the same stamp."""

    def __init__(self, node: Any) -> None:
        self._clock = node.get_clock()
        self._detections_by_stamp: dict[int, tuple[Detection2DArray, float, float]] = {}
        self._images_by_stamp: dict[int, Image] = {}
        node.create_subscription(Detection2DArray, "detections", self._on_detections, _QUEUE_DEPTH)
        self.image_topic = node.create_subscription(Image, "detections/image", self._on_image, _QUEUE_DEPTH).topic_name

    def pop_results(self) -> Iterator[FrameResult]:
        """Yield the complete pairs in stamp order, and discard older unpaired messages."""
        for stamp_ns in sorted(self._detections_by_stamp.keys() & self._images_by_stamp.keys()):
            message, arrival_time_s, age_s = self._detections_by_stamp[stamp_ns]
            image = self._images_by_stamp[stamp_ns]
            for messages_by_stamp in (self._detections_by_stamp, self._images_by_stamp):
                for expired_stamp_ns in [key for key in messages_by_stamp if key <= stamp_ns]:
                    del messages_by_stamp[expired_stamp_ns]
            detections = [(label.class_name, label.score) for label in map(get_detection_label, message.detections)]
            yield FrameResult(detections, decode_image_message(image), arrival_time_s, age_s)

    def _on_detections(self, message: Detection2DArray) -> None:
        stamp_ns = get_stamp_ns(message.header)
        age_s = (self._clock.now().nanoseconds - stamp_ns) / 1e9
        self._detections_by_stamp[stamp_ns] = (message, time.monotonic(), age_s)

    def _on_image(self, image: Image) -> None:
        self._images_by_stamp[get_stamp_ns(image.header)] = image


def _start_node_process(
    node_name: str, ros_arguments: list[str], parameters: dict[str, Any], cleanup: ExitStack
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "edgeyolo_ros", node_name, "--ros-args", *ros_arguments]
    for name, value in parameters.items():
        # JSON is valid YAML, and its quotes make ROS parse a file name such as "10" or "a: b" as a string.
        command += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
    process = subprocess.Popen(command)
    cleanup.callback(process.wait)
    cleanup.callback(process.terminate)
    return process
