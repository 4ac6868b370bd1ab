"""The primitives of CDR, the wire format of ROS messages.

CDR aligns each number to its own size, relative to the end of the 4-byte encapsulation header.
"""

from __future__ import annotations

import struct
from functools import lru_cache

LITTLE_ENDIAN_CDR = b"\0\1\0\0"


@lru_cache(maxsize=4096)
def serialize_string(text: str) -> bytes:
    """Return the length and the null-terminated UTF-8 of `text`, without padding."""
    encoded = text.encode()
    return struct.pack("<I", len(encoded) + 1) + encoded + b"\0"


def serialize_header(stamp: tuple[int, int], frame_id: str) -> bytes:
    """Return the std_msgs/Header of `stamp` (seconds and nanoseconds) and `frame_id`, padded to 4 bytes."""
    return pad_to_4_bytes(struct.pack("<iI", *stamp) + serialize_string(frame_id))


def pad_to_4_bytes(content: bytes) -> bytes:
    """Return `content` with the zeros that align a 32-bit field after it."""
    return content + bytes(-len(content) % 4)
