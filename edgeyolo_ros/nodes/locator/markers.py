"""Converts 3D detections to RViz markers."""

from __future__ import annotations

import zlib
from functools import lru_cache
from typing import Sequence

import numpy as np
from std_msgs.msg import Header
from visualization_msgs.msg import Marker

from edgeyolo_core.ros_messages.detection_cdr import DetectionLabel
from edgeyolo_core.ros_messages.marker_cdr import MarkerFields, serialize_markers
from edgeyolo_core.structures.detections_3d import Detections3D
from edgeyolo_core.visualization.annotation import get_class_color

_MIN_MARKER_SIZE_M = 0.05
_SHAPE_ALPHA = 0.6
_WHITE = (1, 1, 1, 1)


def serialize_marker_array(
    labels: Sequence[DetectionLabel], detections: Detections3D, header: Header, lifetime_s: float, is_ground_mode: bool
) -> bytes:
    """Return a serialized MarkerArray that replaces all markers with a box and a text for each located detection.

    Args:
        labels: One label per detection.
        detections: The 3D detections. Those without a position get no marker.
        header: The header of every marker.
        lifetime_s: The time after which RViz removes the markers, so that none remain when the detector stops.
        is_ground_mode: Whether the frame has z up. Otherwise it is an optical frame.
    """
    shape_type, text_type, add_action = Marker.CUBE, Marker.TEXT_VIEW_FACING, Marker.ADD
    up_direction = (0, 0, 1) if is_ground_mode else (0, -1, 0)
    text_height_m = 0.6 if is_ground_mode else 0.1
    indices = np.flatnonzero(detections.has_position)
    centers = detections.center[indices]
    sizes = np.maximum(detections.size[indices], _MIN_MARKER_SIZE_M)
    text_positions = centers + (sizes / 2 + text_height_m) * up_direction
    markers = [MarkerFields(action=Marker.DELETEALL)]
    columns = (indices, centers, sizes, detections.yaw[indices], text_positions)
    for index, center, size, yaw, text_position in zip(*map(np.ndarray.tolist, columns)):
        class_name, _, track_id = labels[index]
        text = f"{class_name} #{track_id}" if track_id else class_name
        markers += [
            MarkerFields("objects", index, shape_type, add_action, center, size, _get_shape_color(class_name), yaw=yaw),
            MarkerFields("labels", index, text_type, add_action, text_position, (0, 0, text_height_m), _WHITE, text),
        ]
    stamp = (header.stamp.sec, header.stamp.nanosec)
    return serialize_markers(markers, stamp, header.frame_id, lifetime_s, hasattr(Marker, "texture"))


@lru_cache(maxsize=1024)
def _get_shape_color(class_name: str) -> tuple[float, float, float, float]:
    blue, green, red = get_class_color(zlib.crc32(class_name.encode()))
    return red / 255, green / 255, blue / 255, _SHAPE_ALPHA
