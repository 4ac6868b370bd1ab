"""Direct CDR serialization of visualization_msgs/MarkerArray, for markers without points, textures or meshes."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple, Sequence

from edgeyolo_core.ros_messages.cdr import LITTLE_ENDIAN_CDR, pad_to_4_bytes, serialize_header, serialize_string

_ID_TYPE_AND_ACTION = struct.Struct("<3i")
# The position, the orientation's z and w, the scale and the color.
_POSE_SCALE_AND_COLOR = struct.Struct("<3d16x2d3d4f")
_EMPTY_STRING = pad_to_4_bytes(serialize_string(""))
_EMPTY_SEQUENCE = bytes(4)
# texture_resource; the header, format and data of texture; uv_coordinates.
_EMPTY_TEXTURE_FIELDS = _EMPTY_STRING + serialize_header((0, 0), "") + _EMPTY_STRING + 2 * _EMPTY_SEQUENCE


class MarkerFields(NamedTuple):
    """The fields of a Marker. `color` is red, green, blue and alpha, from 0 to 1. `yaw` is in radians about z."""

    ns: str = ""
    id: int = 0
    type: int = 0
    action: int = 0
    position: Sequence[float] = (0, 0, 0)
    scale: Sequence[float] = (0, 0, 0)
    color: Sequence[float] = (0, 0, 0, 0)
    text: str = ""
    yaw: float = 0.0


def serialize_markers(
    markers: Sequence[MarkerFields], stamp: tuple[int, int], frame_id: str, lifetime_s: float, has_textures: bool
) -> bytes:
    """Return `markers` as a serialized MarkerArray.

    Args:
        markers: The markers.
        stamp: The seconds and nanoseconds of every header.
        frame_id: The frame of every header.
        lifetime_s: The lifetime of every marker.
        has_textures: Whether Marker has the texture fields and `mesh_file`, as it does from Humble on.
    """
    header = serialize_header(stamp, frame_id)
    # lifetime, frame_locked, points and colors.
    before_text = struct.pack("<iI?3x", *divmod(int(lifetime_s * 1e9), 10**9), False) + 2 * _EMPTY_SEQUENCE
    # mesh_resource, any mesh_file, and mesh_use_embedded_materials.
    after_text = serialize_string("") + b"\0"
    if has_textures:
        before_text += _EMPTY_TEXTURE_FIELDS
        after_text = 2 * _EMPTY_STRING + _EMPTY_SEQUENCE + b"\0"
    body = bytearray(struct.pack("<I", len(markers)))
    for namespace, marker_id, marker_type, action, position, scale, color, text, yaw in markers:
        body += bytes(-len(body) % 4) + header + pad_to_4_bytes(serialize_string(namespace))
        body += _ID_TYPE_AND_ACTION.pack(marker_id, marker_type, action)
        body += bytes(-len(body) % 8)
        body += _POSE_SCALE_AND_COLOR.pack(*position, math.sin(yaw / 2), math.cos(yaw / 2), *scale, *color)
        body += before_text + pad_to_4_bytes(serialize_string(text)) + after_text
    return LITTLE_ENDIAN_CDR + body
