"""Decode the depth images of compressed_depth_image_transport, in PNG or RVL."""

from __future__ import annotations

import re
import struct
from typing import Any

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.encodings import ImageLayout, decode_depth
from edgeyolo_core.imaging.image_header import check_image_size, create_corrupt_image_error, read_image_header

_NAME = "The compressedDepth image"
# Older versions omit the codec, which is then PNG.
_FORMAT = re.compile(r"(16UC1|mono16|32FC1); compressedDepth(?: (png|rvl))?\s*")
# An unused enum, and the terms A and B of depth = A / (value - B), which apply only to 32FC1.
_QUANTIZATION_HEADER = struct.Struct("<4xff")
_RVL_HEADER = struct.Struct("<II")
# A pixel count of up to 2**30 takes 10 nibbles of 3 bits.
_MAX_RVL_CODE_NIBBLES = 10
_MAX_RVL_BYTES_PER_PIXEL = 4


def decode_depth_message(message: Any) -> tuple[np.ndarray, float]:
    """Return the depth values of an Image or CompressedImage, with shape (height, width), and their unit in meters.

    Raises:
        BadFrame: `message` is not a depth image, is corrupt, or exceeds the size limits.
    """
    if not hasattr(message, "format"):
        return decode_depth(message.data, ImageLayout.from_message(message))
    match = _FORMAT.fullmatch(message.format)
    if not match:
        raise BadFrame(
            f"The depth image has the format {message.format!r}, but must be 16UC1 or 32FC1 in compressedDepth png or "
            "rvl. Check the topic name."
        )
    encoding, codec = match.groups()
    payload = memoryview(message.data)[_QUANTIZATION_HEADER.size :]
    values = _decode_rvl(payload) if codec == "rvl" else _decode_png(payload)
    if encoding != "32FC1":
        height, width = values.shape
        return decode_depth(values, ImageLayout(encoding, width, height, 2 * width))
    scale, offset = _QUANTIZATION_HEADER.unpack_from(message.data)
    with np.errstate(all="ignore"):
        depth_m = np.float32(scale) / (values.astype(np.float32) - np.float32(offset))
    depth_m[values == 0] = np.nan
    return depth_m, 1.0


def _decode_png(payload: memoryview) -> np.ndarray:
    read_image_header(payload, _NAME)
    try:
        values = cv2.imdecode(np.frombuffer(payload, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        values = None
    if values is None or values.dtype != np.uint16 or values.ndim != 2:
        raise create_corrupt_image_error(_NAME)
    return values


def _decode_rvl(payload: memoryview) -> np.ndarray:
    """Decode runs of a zero count, a nonzero count, and that many zigzag-coded differences between nonzero pixels."""
    if len(payload) < _RVL_HEADER.size + 4:
        raise create_corrupt_image_error(_NAME)
    width, height = _RVL_HEADER.unpack_from(payload)
    check_image_size(width, height, _NAME)
    pixel_count = width * height
    codes = _unpack_rvl_codes(payload[_RVL_HEADER.size :][: _MAX_RVL_BYTES_PER_PIXEL * (pixel_count + 1)])
    # Indexing a memoryview is several times faster than indexing an array.
    code_view = codes.data
    run_indices = []
    index, remaining_count = 0, pixel_count
    while remaining_count > 0 and index + 1 < len(codes):
        run_indices.append(index)
        nonzero_count = code_view[index + 1]
        remaining_count -= code_view[index] + nonzero_count
        index += nonzero_count + 2
    if remaining_count or index > len(codes):
        raise create_corrupt_image_error(_NAME)
    count_indices = (np.array(run_indices)[:, None] + (0, 1)).ravel()
    zigzag = np.delete(codes[:index], count_indices)
    is_nonzero = np.repeat(np.tile((False, True), len(run_indices)), codes[count_indices])
    values = np.zeros(pixel_count, np.uint16)
    values[is_nonzero] = np.cumsum(((zigzag >> 1) ^ -(zigzag & 1)).astype(np.uint16), dtype=np.uint16)
    return values.reshape(height, width)


def _unpack_rvl_codes(payload: memoryview) -> np.ndarray:
    """Return the variable-length integers in `payload`. Each nibble has a continuation bit and 3 bits of the value."""
    octets = np.frombuffer(payload, "<u4", len(payload) // 4).byteswap().view(np.uint8)
    # The padding ends every search for the start of a code.
    nibbles = np.zeros(2 + 2 * len(octets), np.uint8)
    nibbles[2::2], nibbles[3::2] = octets >> 4, octets & 15
    continues, digits = nibbles >> 3, nibbles & 7
    end_indices = np.flatnonzero(nibbles[2:] < 8)
    # The last nibble is the most significant. Most codes have one or two, which are combined for all nibbles at once.
    pairs = digits[2:] + continues[1:-1] * (7 * digits[2:] + digits[1:-1])
    codes = pairs.take(end_indices).astype(np.int32)
    longer = np.flatnonzero((continues[:-2] & continues[1:-1]).view(bool).take(end_indices))
    nibble_indices = end_indices[longer]
    for _ in range(_MAX_RVL_CODE_NIBBLES - 2):
        codes[longer] = codes[longer] << 3 | digits[nibble_indices]
        has_more = continues[nibble_indices - 1].view(bool)
        longer, nibble_indices = longer[has_more], nibble_indices[has_more] - 1
    return codes
