"""Direct CDR serialization of vision_msgs' detection arrays, which is much faster than building the message objects."""

from __future__ import annotations

import struct
from typing import NamedTuple, Sequence

import numpy as np

from edgeyolo_core.ros_messages.cdr import LITTLE_ENDIAN_CDR, pad_to_4_bytes, serialize_header, serialize_string
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.detections_3d import Detections3D

# A PoseWithCovariance with zero position, identity orientation and zero covariance.
IDENTITY_POSE = struct.pack("<43d", *[0] * 6, 1, *[0] * 36)
_SCORE_POSE_AND_BOX_2D = struct.Struct(f"<d{len(IDENTITY_POSE)}s2d8x2d")
# The same pose, with the variances of x and y.
_CARRIED_POSE = struct.Struct("<48xdd48xd224x")
# The score; the pose's position, orientation w and position covariance; the box's position, orientation z, w and size.
_SCORE_POSE_AND_BOX_3D = struct.Struct("<d3d24xd3d24x3d24x3d168x3d16x2d3d")
_EMPTY_HEADER = serialize_header((0, 0), "")
# Foxy's source_img: height, width, encoding and is_bigendian, then step and the length of data.
_EMPTY_IMAGE = pad_to_4_bytes(_EMPTY_HEADER + bytes(8) + serialize_string("") + b"\0") + bytes(8)
# Foxy's source_cloud: height, width, the length of fields, is_bigendian, two steps, the length of data and is_dense.
_EMPTY_POINT_CLOUD = _EMPTY_HEADER + struct.pack("<III?3xIII?", *[0] * 8)


class DetectionLabel(NamedTuple):
    """The class name, confidence score and track ID of a detection. `track_id` is empty without tracking."""

    class_name: str
    score: float
    track_id: str


def serialize_detections(detections: Detections, stamp: tuple[int, int], frame_id: str, is_foxy: bool) -> bytes:
    """Return `detections` as a serialized Detection2DArray.

    Args:
        detections: One frame's detections. Any `flow_variance` becomes the x and y variance of each hypothesis's pose.
        stamp: The seconds and nanoseconds of every header.
        frame_id: The frame of every header.
        is_foxy: Use Foxy's layout. Galactic's and Humble's differ only in field names, which CDR does not encode.
    """
    pack = _SCORE_POSE_AND_BOX_2D.pack
    poses = [IDENTITY_POSE] * len(detections)
    if detections.flow_variance is not None:
        poses = [_CARRIED_POSE.pack(1, variance, variance) for variance in detections.flow_variance.tolist()]
    rows = [
        (name, pack(score, pose, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top), track_id)
        for ((left, top, right, bottom), name, score, track_id), pose in zip(detections.iter_rows(), poses)
    ]
    return _serialize_array(rows, serialize_header(stamp, frame_id), _EMPTY_IMAGE if is_foxy else b"")


def serialize_detections_3d(
    labels: Sequence[DetectionLabel], detections: Detections3D, stamp: tuple[int, int], frame_id: str, is_foxy: bool
) -> bytes:
    """Return the `detections` that have a position as a serialized Detection3DArray.

    `labels` has one entry per detection. `stamp`, `frame_id` and `is_foxy` are those of `serialize_detections`.
    """
    half_yaws = detections.yaw[:, None] / 2
    pose_values = [detections.position, np.ones_like(half_yaws), detections.covariance.reshape(-1, 9)]
    values = np.hstack([*pose_values, detections.center, np.sin(half_yaws), np.cos(half_yaws), detections.size])
    rows = [
        (label.class_name, _SCORE_POSE_AND_BOX_3D.pack(label.score, *row), label.track_id)
        for label, row, has_position in zip(labels, values.tolist(), detections.has_position.tolist())
        if has_position
    ]
    return _serialize_array(rows, serialize_header(stamp, frame_id), _EMPTY_POINT_CLOUD if is_foxy else b"")


def _serialize_array(rows: Sequence[tuple[str, bytes, str]], header: bytes, foxy_source: bytes) -> bytes:
    """Return the array of `rows`: each has a class name, the serialized score, pose and box, and a track ID.

    `foxy_source` is the field that follows the box in Foxy's layout, or empty for a later layout.
    """
    body = bytearray(header + struct.pack("<I", len(rows)))
    # The bytes from the end of the previous detection to the score, by class name and offset modulo 8.
    prefixes: dict[tuple[str, int], bytes] = {}
    for name, numbers, track_id in rows:
        key = name, len(body) % 8
        if key not in prefixes:
            prefix = bytes(-len(body) % 4) + header + struct.pack("<I", 1) + serialize_string(name)
            prefixes[key] = prefix + bytes(-(len(body) + len(prefix)) % 8)
        body += prefixes[key]
        body += numbers
        if foxy_source:
            # is_tracking.
            body += pad_to_4_bytes(foxy_source + (b"\1" if track_id else b"\0"))
        body += serialize_string(track_id)
    return LITTLE_ENDIAN_CDR + body
