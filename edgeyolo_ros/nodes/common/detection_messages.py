"""Converts detections to and from vision_msgs, in the message layout of the installed version."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple, Sequence

import numpy as np
from rclpy.serialization import deserialize_message
from std_msgs.msg import Header

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.ros_messages.detection_cdr import DetectionLabel, serialize_detections, serialize_detections_3d
from edgeyolo_core.ros_messages.detection_parser import parse_detections
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.detections_3d import Detections3D
from vision_msgs import msg as vision

# Galactic moved the class, score and track ID fields. Humble moved the box center, and vision_msgs 4.1 added LabelInfo.
_HAS_HYPOTHESIS = hasattr(vision.ObjectHypothesisWithPose, "hypothesis")
_HAS_CENTER_POSITION = hasattr(vision.BoundingBox2D().center, "position")
LabelInfo = getattr(vision, "LabelInfo", None)

if _HAS_CENTER_POSITION:
    VISION_MSGS_LAYOUT = "Humble"
elif _HAS_HYPOTHESIS:
    VISION_MSGS_LAYOUT = "Galactic"
else:
    VISION_MSGS_LAYOUT = "Foxy"


class ReceivedDetections(NamedTuple):
    """A Detection2DArray: its header, and one entry of each list per detection, as in `ParsedDetections`."""

    header: Header
    labels: list[DetectionLabel]
    xyxy: list[tuple[float, float, float, float]]
    flow_variances: list[float]


def serialize_detection_array(detections: Detections, header: Header) -> bytes:
    """Return `detections` as a CDR-serialized Detection2DArray with `header`, ready for `Publisher.publish`."""
    stamp = (header.stamp.sec, header.stamp.nanosec)
    return serialize_detections(detections, stamp, header.frame_id, VISION_MSGS_LAYOUT == "Foxy")


def serialize_detection_3d_array(labels: Sequence[DetectionLabel], detections: Detections3D, header: Header) -> bytes:
    """Return a CDR-serialized Detection3DArray with `header`, of the `detections` that have a position.

    `labels` has one entry per detection.
    """
    stamp = (header.stamp.sec, header.stamp.nanosec)
    return serialize_detections_3d(labels, detections, stamp, header.frame_id, VISION_MSGS_LAYOUT == "Foxy")


def parse_detection_array(content: bytes) -> ReceivedDetections:
    """Parse the `content` of a raw Detection2DArray subscription. Raise `BadFrame` if it is malformed."""
    stamp, frame_id, labels, xyxy, flow_variances = parse_detections(content, VISION_MSGS_LAYOUT == "Foxy")
    header = Header(frame_id=frame_id)
    header.stamp.sec, header.stamp.nanosec = stamp
    return ReceivedDetections(header, labels, xyxy, flow_variances)


def check_message_layout() -> None:
    """Verify that the output of `serialize_detection_array` deserializes correctly with the installed vision_msgs.

    Raises:
        UserError: The installed layout is unsupported, so subscribers would receive corrupt messages.
    """
    xyxy = (1.0, 2.0, 5.0, 10.0)
    label = DetectionLabel("name", 0.5, "7")
    detections = Detections(np.array([xyxy] * 2), np.full(2, label.score), np.zeros(2, int), ("name",), np.full(2, 7))
    with suppress(RuntimeError, MemoryError):
        message = deserialize_message(serialize_detection_array(detections, Header()), vision.Detection2DArray)
        actual = [(get_box_xyxy(detection), get_detection_label(detection)) for detection in message.detections]
        if actual == [(xyxy, label)] * 2:
            return
    raise UserError(
        f"The vision_msgs at {vision.__file__} has an unsupported message layout; versions 2.0 to 4.x are supported. "
        "Install the version of your ROS distro."
    )


def create_label_info(class_names: tuple[str, ...], score_threshold: float, header: Header) -> Any:
    """Build a LabelInfo that maps each index of `class_names` to its name. Requires vision_msgs 4.1.

    `score_threshold` and `header` are copied into the message.
    """
    class_map = [vision.VisionClass(class_id=index, class_name=name) for index, name in enumerate(class_names)]
    return vision.LabelInfo(header=header, class_map=class_map, threshold=score_threshold)


def get_detection_label(detection: Any) -> DetectionLabel:
    """Return the highest-scoring hypothesis and the track ID of `detection`, a Detection2D or Detection3D.

    A third-party detector may publish several hypotheses or none. With none, the name is empty and the score is 0.
    """
    if _HAS_HYPOTHESIS:
        hypotheses = [(result.hypothesis.score, result.hypothesis.class_id) for result in detection.results]
        track_id = detection.id
    else:
        hypotheses = [(result.score, result.id) for result in detection.results]
        track_id = detection.tracking_id
    score, class_name = max(hypotheses, default=(0.0, ""))
    return DetectionLabel(class_name, score, track_id)


def get_box_xyxy(detection: vision.Detection2D) -> tuple[float, float, float, float]:
    """Return the bounding box of `detection` as left, top, right and bottom in pixels."""
    box = detection.bbox
    center = box.center.position if _HAS_CENTER_POSITION else box.center
    return center.x - box.size_x / 2, center.y - box.size_y / 2, center.x + box.size_x / 2, center.y + box.size_y / 2
