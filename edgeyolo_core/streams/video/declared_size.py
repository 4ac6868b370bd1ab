"""Read the file size that a video container declares, to detect truncation.

Neither PyAV nor OpenCV reports it, and frame counts and durations cannot replace it: an edit list makes an intact
file shorter than they indicate, and a file that lost its last B-frames still reaches its duration.
"""

from __future__ import annotations

import struct
from typing import Iterator

from edgeyolo_core.imaging.image_header import ByteBuffer

_MP4_FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"wide", b"free")
_MP4_MEDIA_BOXES = (b"moov", b"moof", b"mdat")
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_RIFF_HEADER_BYTES = 8


def read_declared_size(content: ByteBuffer) -> int:
    """Return the minimum size in bytes of the complete file, from the top-level lengths in `content`, or 0."""
    if content[4:8] in _MP4_FIRST_BOXES:
        boxes = iterate_mp4_boxes(content, 0, len(content))
        # Some cameras append data that is not a box.
        return max((end for box_type, _, end in boxes if box_type in _MP4_MEDIA_BOXES), default=0)
    if content[:4] == b"RIFF":
        return _read_riff_size(content)
    if content[:4] == b"\x1a\x45\xdf\xa3":
        return _read_matroska_size(content)
    # MPEG-TS has packets of one size. M2TS puts a timestamp before the sync byte of each.
    for packet_bytes, sync_offset in ((188, 0), (192, 4)):
        if content[sync_offset : 5 * packet_bytes : packet_bytes] == b"\x47" * 5:
            return len(content) + -len(content) % packet_bytes
    return 0


def iterate_mp4_boxes(content: ByteBuffer, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, payload offset and declared end of each box in `content` from `start` to `end`."""
    while start + 8 <= min(end, len(content)):
        size, box_type = struct.unpack_from(">I4s", content, start)
        header_bytes = 16 if size == 1 else 8
        if size == 1:
            size = int.from_bytes(content[start + 8 : start + 16], "big")
        elif size == 0:
            size = end - start
        if size < header_bytes:
            return
        yield box_type, start + header_bytes, start + size
        start += size


def _read_riff_size(content: ByteBuffer) -> int:
    offset = 0
    while content[offset : offset + 4] == b"RIFF":
        size = int.from_bytes(content[offset + 4 : offset + 8], "little")
        if size == 0xFFFFFFFF:
            return 0
        offset += _RIFF_HEADER_BYTES + size + size % 2
    # Some writers include the header in the size.
    return offset - _RIFF_HEADER_BYTES - 1


def _read_matroska_size(content: ByteBuffer) -> int:
    offset = 0
    while offset < len(content):
        # The position of the first set bit gives the length of an ID or a size.
        size_offset = offset + 9 - content[offset].bit_length()
        if size_offset > offset + 4:
            return 0
        length = 9 - content[size_offset].bit_length() if size_offset < len(content) else 1
        element_id = content[offset:size_offset]
        offset = size_offset + length
        unknown_size = (1 << 7 * length) - 1
        size = int.from_bytes(content[size_offset:offset], "big") & unknown_size
        # A live recording leaves the sizes of its segment and clusters unknown, so their children are read instead.
        if size != unknown_size:
            offset += size
            if element_id == _MATROSKA_SEGMENT and size:
                break
    return offset
