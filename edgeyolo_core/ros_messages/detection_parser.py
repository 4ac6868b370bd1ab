"""Direct parsing of a serialized vision_msgs/Detection2DArray. rclpy builds 15 Python objects for each detection."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.ros_messages.detection_cdr import DetectionLabel

_BYTE_ORDERS = {b"\0\0": ">", b"\0\1": "<"}
_ENCAPSULATION_BYTES = 4
_STAMP_BYTES = 8


class ParsedDetections(NamedTuple):
    """The fields of a Detection2DArray: its header, and one entry of each list per detection.

    `flow_variances` is in square pixels, and 0 unless optical flow carried the box.
    """

    stamp: tuple[int, int]
    frame_id: str
    labels: list[DetectionLabel]
    xyxy: list[tuple[float, float, float, float]]
    flow_variances: list[float]


def parse_detections(content: bytes, is_foxy: bool) -> ParsedDetections:
    """Parse the serialized Detection2DArray `content`, which has Foxy's layout if `is_foxy`.

    Each label is the detection's highest-scoring hypothesis. Without one, the name is empty and the score is 0.

    Raises:
        BadFrame: `content` is truncated, or is not plain CDR.
    """
    try:
        return _DetectionParser(content[_ENCAPSULATION_BYTES:], _BYTE_ORDERS[content[:2]], is_foxy).parse_array()
    except (KeyError, struct.error) as error:
        raise BadFrame(
            f"A Detection2DArray of {len(content)} bytes cannot be parsed. Its publisher must use the same version of "
            "vision_msgs as this node."
        ) from error


class _DetectionParser:
    """Reads the fields of `body` sequentially. `byte_order` is "<" or ">"."""

    def __init__(self, body: bytes, byte_order: str, is_foxy: bool) -> None:
        self._body = body
        self._is_foxy = is_foxy
        self._offset = 0
        self._stamp = struct.Struct(f"{byte_order}iI")
        self._unpack_length = struct.Struct(f"{byte_order}I").unpack_from
        # The score, and the pose's variances of x and z.
        self._score_and_pose = struct.Struct(f"{byte_order}d56xd104xd168x")
        self._box = struct.Struct(f"{byte_order}2d8x2d")

    def parse_array(self) -> ParsedDetections:
        """Parse the whole message. Raise `struct.error` if it is truncated."""
        stamp = self._stamp.unpack_from(self._body)
        frame_id = self._read_string(_STAMP_BYTES)
        labels = []
        xyxy = []
        flow_variances = []
        for _ in range(self._read_length()):
            self._skip_bytes_field(_STAMP_BYTES)
            hypotheses = [self._read_hypothesis() for _ in range(self._read_length())]
            score, class_name, flow_variance = max(hypotheses, default=(0.0, "", 0.0))
            flow_variances.append(flow_variance)
            x, y, width, height = self._read_doubles(self._box)
            if self._is_foxy:
                self._skip_foxy_fields()
            labels.append(DetectionLabel(class_name, score, self._read_string()))
            xyxy.append((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        return ParsedDetections((stamp[0], stamp[1]), frame_id, labels, xyxy, flow_variances)

    def _read_hypothesis(self) -> tuple[float, str, float]:
        class_name = self._read_string()
        score, x_variance, z_variance = self._read_doubles(self._score_and_pose)
        # A variance of z belongs to another detector's 3D pose.
        return score, class_name, x_variance if 0 < x_variance < math.inf and not z_variance else 0.0

    def _skip_foxy_fields(self) -> None:
        # source_img: its header; its height, width and encoding; is_bigendian; its step and data.
        self._skip_bytes_field(_STAMP_BYTES)
        self._skip_bytes_field(8)
        self._offset += 1
        self._skip_bytes_field(4)
        # is_tracking.
        self._offset += 1

    def _read_length(self, skipped_bytes: int = 0) -> int:
        """Return the uint32 that follows `skipped_bytes` of other 32-bit fields."""
        self._offset += -self._offset % 4 + skipped_bytes + 4
        return self._unpack_length(self._body, self._offset - 4)[0]

    def _skip_bytes_field(self, skipped_bytes: int) -> None:
        length = self._read_length(skipped_bytes)
        self._offset += length

    def _read_string(self, skipped_bytes: int = 0) -> str:
        length = self._read_length(skipped_bytes)
        start = self._offset
        self._offset += length
        if self._offset > len(self._body):
            raise struct.error("the string ends after the message")
        # The length includes the terminating null.
        return self._body[start : self._offset - 1].decode(errors="replace")

    def _read_doubles(self, fields: struct.Struct) -> tuple[float, ...]:
        start = self._offset + -self._offset % 8
        self._offset = start + fields.size
        return fields.unpack_from(self._body, start)
