"""Deserialize the messages that are read from ROS 1 and ROS 2 bags."""

from __future__ import annotations

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore

_COMPRESSED_VIDEO_FIELDS = "timestamp; string frame_id; uint8[] data; string format"
# rosbags compiles a definition to Python, so those stored in a bag are not used.
_ROS1_VIDEO_DEFINITIONS = {
    "FFMPEGPacket": (
        "std_msgs/Header header; uint8[] data; int32 img_width; int32 img_height; string encoding; uint64 pts; "
        "uint8 flags"
    ),
    "CompressedVideo": f"time {_COMPRESSED_VIDEO_FIELDS}",
}
_ROS2_VIDEO_DEFINITIONS = {
    "FFMPEGPacket": (
        "std_msgs/Header header; int32 width; int32 height; string encoding; uint64 pts; uint8 flags; "
        "bool is_bigendian; uint8[] data"
    ),
    "CompressedVideo": f"builtin_interfaces/Time {_COMPRESSED_VIDEO_FIELDS}",
}
_VIDEO_PACKAGE = "video_msgs/msg"


def deserialize_message(content: bytes, message_type: str, is_ros1: bool) -> Any:
    """Return the message of `message_type` in `content`, with the field names of ROS 2.

    Raises:
        ValueError: `content` is corrupt.
    """
    type_name = message_type.rpartition("/")[2]
    if type_name in _ROS2_VIDEO_DEFINITIONS:
        message_type = f"{_VIDEO_PACKAGE}/{type_name}"
    try:
        if not is_ros1:
            # The types have the same layout in every distribution, except that Range gained a last field in Iron.
            store = Stores.ROS2_IRON if type_name == "Range" and _has_range_variance(content) else Stores.ROS2_HUMBLE
            return _load_typestore(store).deserialize_cdr(content, message_type)
        message = _load_typestore(Stores.ROS1_NOETIC).deserialize_ros1(content, message_type)
    except Exception as error:  # The generated deserializer raises arbitrary exceptions on corrupt data.
        raise ValueError(f"The {message_type} is corrupt.") from error
    if type_name == "CameraInfo":
        return SimpleNamespace(**{name.lower(): value for name, value in vars(message).items()})
    return message


@lru_cache(maxsize=None)
def _load_typestore(store: Stores) -> Any:
    typestore = get_typestore(store)
    for name, fields in (_ROS1_VIDEO_DEFINITIONS if store == Stores.ROS1_NOETIC else _ROS2_VIDEO_DEFINITIONS).items():
        typestore.register(get_types_from_msg(fields.replace("; ", "\n"), f"{_VIDEO_PACKAGE}/{name}"))
    return typestore


def _has_range_variance(content: bytes) -> bool:
    """Return whether the serialized Range `content` has five floats after `radiation_type`, instead of four."""
    frame_id_length = int.from_bytes(content[12:16], "little" if content[1:2] == b"\1" else "big")
    return len(content) >= 16 + (frame_id_length + 4) // 4 * 4 + 5 * 4
