"""Read an image's size and EXIF orientation from its header, so that the size limits apply before decoding.

OpenCV reports neither without decoding, and its versions differ on EXIF. Pillow is not a substitute, especially in
JetPack's versions 7 and 9. It allocates a WebP's canvas on open, takes the last of duplicate TIFF size tags where
libtiff takes the first, and rejects files that OpenCV decodes: BigTIFF, ASCII or 16-bit PPM, some BMP bit fields, and
a PNG with over 1 MB of metadata.
"""

from __future__ import annotations

import mmap
import re
import struct
from contextlib import suppress
from typing import Callable, NamedTuple, Union

from edgeyolo_core.common.errors import BadFrame

# The largest phone and aerial camera sensors have 200 million pixels.
MAX_PIXELS = 250_000_000
# The maximum width or height that OpenCV can encode as JPEG.
MAX_SIDE = 65_500

ByteBuffer = Union[bytes, memoryview, mmap.mmap]

_PARSE_ERRORS = (struct.error, KeyError, OverflowError)
_SIGNATURE_BYTES = 12

_WIDTH_TAG = 256
_HEIGHT_TAG = 257
_ORIENTATION_TAG = 274
_DNG_VERSION_TAG = 50706
_BIGTIFF_VERSION = 43
# The `struct` format of each unsigned integer field type.
_TIFF_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I"}
_BIGTIFF_INTEGER_FORMATS = {**_TIFF_INTEGER_FORMATS, 16: "Q"}
_EXIF_PREFIX = b"Exif\0\0"

# Like libjpeg, this skips padding and the markers that have no length field.
_JPEG_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_JPEG_END_OF_IMAGE = re.compile(rb"\xff\xd9")
_JPEG_START_OF_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_PROGRESSIVE_MARKER = 0xC2
_JPEG_START_OF_SCAN_MARKER = 0xDA
_JPEG_APP1_MARKER = 0xE1

_PNM_SIZE = re.compile(rb"P." + rb"\s(?:\s|#[^\r\n]*[\r\n]){0,999}(\d{1,10})" * 2 + rb"\s")
_UNSUPPORTED_SIGNATURES = {
    "HEIC": re.compile(rb"....ftyp(hei[cxms]|mif1)", re.DOTALL),
    "AVIF": re.compile(rb"....ftypavi[fs]", re.DOTALL),
    "GIF": re.compile(rb"GIF8"),
}


class ImageHeader(NamedTuple):
    """The properties of an encoded image that are known without decoding it."""

    stored_wh: tuple[int, int]
    """The size in pixels, before the orientation is applied."""
    orientation: int = 1
    """The EXIF orientation, from 1 to 8."""
    is_oriented_by_opencv: bool = False
    """True for TIFF, whose orientation OpenCV applies regardless of the decoding flags."""
    is_ordinary_jpeg: bool = False
    """True for an 8-bit baseline or progressive JPEG."""

    @property
    def oriented_wh(self) -> tuple[int, int]:
        """The size in pixels, after the orientation is applied."""
        width, height = self.stored_wh
        return (height, width) if self.orientation in (5, 6, 7, 8) else (width, height)


def check_image_size(width: int, height: int, name: str) -> None:
    """Raise `BadFrame` if `width` x `height` pixels is empty or exceeds `MAX_PIXELS` or `MAX_SIDE`.

    `name` is the subject of the error message.
    """
    if width <= 0 or height <= 0:
        raise BadFrame(f"{name} is empty: {width}x{height}.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadFrame(
            f"{name} is {width}x{height}, but the maximum is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} per side. "
            "Downscale or crop it."
        )


def read_image_header(content: ByteBuffer, name: str) -> ImageHeader:
    """Parse the header of the encoded image in `content`. `name` identifies the image in error messages.

    Raises:
        BadFrame: The image exceeds the size limits, has an unsupported format or a corrupt header, or is a truncated
            JPEG or PNG.
    """
    prefix = bytes(content[:_SIGNATURE_BYTES])
    for signature, parse_header in _HEADER_PARSERS:
        if signature.match(prefix):
            try:
                return parse_header(content, name)
            except _PARSE_ERRORS:
                raise create_corrupt_image_error(name) from None
    for format_name, signature in _UNSUPPORTED_SIGNATURES.items():
        if signature.match(prefix):
            raise _create_unsupported_format_error(name, format_name)
    raise create_corrupt_image_error(name)


def has_image_signature(content: ByteBuffer) -> bool:
    """Return whether `content` starts with the magic bytes of a supported image format."""
    return any(signature.match(content[:_SIGNATURE_BYTES]) for signature, _ in _HEADER_PARSERS)


def create_corrupt_image_error(name: str) -> BadFrame:
    """Return the error for the undecodable image `name`, which lists the supported formats."""
    return BadFrame(f"{name} is truncated, corrupt, or not JPEG, PNG, BMP, TIFF, WebP, PPM or PGM. Replace it.")


def _create_unsupported_format_error(name: str, format_name: str) -> BadFrame:
    return BadFrame(f"{name} is {format_name}, which is not supported. Convert it to JPEG.")


def _create_header(width: int, height: int, name: str) -> ImageHeader:
    check_image_size(width, height, name)
    return ImageHeader((width, height))


def _parse_jpeg_header(content: ByteBuffer, name: str) -> ImageHeader:
    offset = 2
    header = None
    orientation = 0
    while segment := _JPEG_SEGMENT.search(content, offset):
        marker, length = struct.unpack_from(">xBH", content, segment.start())
        payload_offset = segment.end() + 2
        offset = segment.end() + length
        if marker in _JPEG_START_OF_FRAME_MARKERS and header is None:
            bit_depth, height, width = struct.unpack_from(">BHH", content, payload_offset)
            is_ordinary = bit_depth == 8 and marker <= _JPEG_PROGRESSIVE_MARKER
            header = _create_header(width, height, name)._replace(is_ordinary_jpeg=is_ordinary)
        elif marker == _JPEG_APP1_MARKER and _has_exif_prefix(content, payload_offset):
            orientation = orientation or _parse_exif_orientation(content[payload_offset:offset])
        elif marker == _JPEG_START_OF_SCAN_MARKER:
            # OpenCV 4.2 fills in the missing rows of a truncated JPEG, so the end marker is required.
            # In a motion photo, a video follows that marker.
            if header and (content[-2:] == b"\xff\xd9" or _JPEG_END_OF_IMAGE.search(content, offset)):
                return header._replace(orientation=orientation or 1)
            break
    raise create_corrupt_image_error(name)


def _parse_png_header(content: ByteBuffer, name: str) -> ImageHeader:
    chunk_type, width, height = struct.unpack_from(">4sII", content, 12)
    if chunk_type != b"IHDR":
        raise create_corrupt_image_error(name)
    header = _create_header(width, height, name)
    offset = 8
    while chunk_type != b"IEND":
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        # A corrupt animated PNG crashes OpenCV 4.11.
        if chunk_type in (b"acTL", b"fcTL"):
            raise _create_unsupported_format_error(name, "an animated PNG")
        if chunk_type == b"eXIf":
            header = header._replace(orientation=_parse_exif_orientation(content[offset + 8 : offset + 8 + length]))
        offset += 12 + length
    return header


def _parse_webp_header(content: ByteBuffer, name: str) -> ImageHeader:
    if content[12:16] == b"VP8 ":
        width, height = struct.unpack_from("<HH", content, 26)
        return _create_header(width & 0x3FFF, height & 0x3FFF, name)
    if content[12:16] == b"VP8L":
        (size_bits,) = struct.unpack_from("<I", content, 21)
        return _create_header((size_bits & 0x3FFF) + 1, (size_bits >> 14 & 0x3FFF) + 1, name)
    width, height = (int.from_bytes(side, "little") + 1 for side in struct.unpack_from("3s3s", content, 24))
    header = _create_header(width, height, name)
    offset = 12
    while offset + 8 <= len(content):
        chunk_type, length = struct.unpack_from("<4sI", content, offset)
        if chunk_type == b"EXIF":
            return header._replace(orientation=_parse_exif_orientation(content[offset + 8 : offset + 8 + length]))
        offset += 8 + length + length % 2
    return header


def _parse_tiff_header(content: ByteBuffer, name: str) -> ImageHeader:
    tags = _parse_tiff_tags(content)
    # OpenCV would decode a DNG's thumbnail instead of its image.
    if _DNG_VERSION_TAG in tags:
        raise _create_unsupported_format_error(name, "DNG")
    header = _create_header(tags[_WIDTH_TAG], tags[_HEIGHT_TAG], name)
    return header._replace(orientation=tags.get(_ORIENTATION_TAG, 1), is_oriented_by_opencv=True)


def _parse_bmp_header(content: ByteBuffer, name: str) -> ImageHeader:
    is_os2 = content[14:18] == b"\x0c\0\0\0"
    width, height = struct.unpack_from("<HH" if is_os2 else "<ii", content, 18)
    return _create_header(width, abs(height), name)


def _parse_pnm_header(content: ByteBuffer, name: str) -> ImageHeader:
    if size := _PNM_SIZE.match(content):
        return _create_header(int(size[1]), int(size[2]), name)
    raise create_corrupt_image_error(name)


def _has_exif_prefix(content: ByteBuffer, offset: int = 0) -> bool:
    return content[offset : offset + len(_EXIF_PREFIX)] == _EXIF_PREFIX


def _parse_exif_orientation(exif: ByteBuffer) -> int:
    """Return the orientation tag of `exif`, or 1 if it is missing or corrupt, as image viewers do."""
    tiff = exif[len(_EXIF_PREFIX) :] if _has_exif_prefix(exif) else exif
    with suppress(*_PARSE_ERRORS):
        return _parse_tiff_tags(tiff)[_ORIENTATION_TAG]
    return 1


def _parse_tiff_tags(tiff: ByteBuffer) -> dict[int, int]:
    """Map each tag in the first IFD of a TIFF, BigTIFF or EXIF block to its first integer, or 0 for another type."""
    byte_order = "<" if tiff[:2] == b"II" else ">"
    if struct.unpack_from(byte_order + "H", tiff, 2) == (_BIGTIFF_VERSION,):
        (ifd_offset,) = struct.unpack_from(byte_order + "8xQ", tiff)
        count_field = struct.Struct(byte_order + "Q")
        entry = struct.Struct(byte_order + "HH8x8s")
        integer_formats = _BIGTIFF_INTEGER_FORMATS
    else:
        (ifd_offset,) = struct.unpack_from(byte_order + "4xI", tiff)
        count_field = struct.Struct(byte_order + "H")
        entry = struct.Struct(byte_order + "HH4x4s")
        integer_formats = _TIFF_INTEGER_FORMATS
    (entry_count,) = count_field.unpack_from(tiff, ifd_offset)
    tags: dict[int, int] = {}
    for index in range(entry_count):
        tag, field_type, value_bytes = entry.unpack_from(tiff, ifd_offset + count_field.size + index * entry.size)
        value = 0
        if field_type in integer_formats:
            (value,) = struct.unpack_from(byte_order + integer_formats[field_type], value_bytes)
        # Like libtiff, keep the first of duplicate tags.
        tags.setdefault(tag, value)
    return tags


_HEADER_PARSERS: tuple[tuple[re.Pattern[bytes], Callable[[ByteBuffer, str], ImageHeader]], ...] = (
    (re.compile(rb"\xff\xd8\xff"), _parse_jpeg_header),
    (re.compile(rb"\x89PNG"), _parse_png_header),
    (re.compile(rb"RIFF....WEBP", re.DOTALL), _parse_webp_header),
    (re.compile(rb"II[*+]\x00|MM\x00[*+]"), _parse_tiff_header),
    (re.compile(rb"BM"), _parse_bmp_header),
    (re.compile(rb"P[1-6]\s"), _parse_pnm_header),
)
