"""Decode sensor_msgs image buffers to 8-bit BGR images or to depth maps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.bit_depth import BitDepthConverter
from edgeyolo_core.imaging.compressed_format import CompressedFormat
from edgeyolo_core.imaging.image_header import (
    ImageHeader,
    check_image_size,
    create_corrupt_image_error,
    read_image_header,
)


@dataclass(frozen=True)
class _PackedEncoding:
    """An encoding whose channels are interleaved in one plane."""

    channel_count: int
    sample_bytes: int
    conversion_code: int | None
    """The `cv2.cvtColor` code that converts it to BGR, or None for BGR itself."""


# The channel count and conversion code of each channel order.
_CHANNEL_ORDERS = {
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "mono": (1, cv2.COLOR_GRAY2BGR),
    # ROS names a Bayer pattern by its first four pixels, OpenCV by two pixels of its second row.
    "bayer_rggb": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2BGR),
}
_PACKED_ENCODINGS = {
    f"{name}{bits}": _PackedEncoding(channel_count, bits // 8, conversion_code)
    for name, (channel_count, conversion_code) in _CHANNEL_ORDERS.items()
    for bits in (8, 16)
}
# OpenCV type names such as 8UC3 specify no channel order, so OpenCV's default is assumed.
_PACKED_ENCODINGS.update(
    (f"{bits}uc{channel_count}", _PACKED_ENCODINGS[f"{name}{bits}"])
    for channel_count, name in ((1, "mono"), (3, "bgr"), (4, "bgra"))
    for bits in (8, 16)
)
_PACKED_ENCODINGS.update(dict.fromkeys(("yuv422", "uyvy"), _PackedEncoding(2, 1, cv2.COLOR_YUV2BGR_UYVY)))
_PACKED_ENCODINGS.update(dict.fromkeys(("yuv422_yuy2", "yuyv"), _PackedEncoding(2, 1, cv2.COLOR_YUV2BGR_YUY2)))
_YUV420_CONVERSION_CODES = {"nv12": cv2.COLOR_YUV2BGR_NV12, "nv21": cv2.COLOR_YUV2BGR_NV21}
ENCODINGS = (*_PACKED_ENCODINGS, *_YUV420_CONVERSION_CODES, "nv24")
# The NumPy type and the meters per unit, from REP 118. Some drivers label 16UC1 as mono16.
_DEPTH_ENCODINGS = {"16uc1": ("u2", 0.001), "mono16": ("u2", 0.001), "32fc1": ("f4", 1.0)}

# BT.601 with video range, as in OpenCV's conversions of the other YUV encodings: rows B, G, R; columns Y, U, V.
_YUV_GAINS = np.array([[1.164, 2.018, 0], [1.164, -0.391, -0.813], [1.164, 0, 1.596]])
_YUV_TO_BGR = np.column_stack([_YUV_GAINS, -_YUV_GAINS @ (16, 128, 128)])


@dataclass(frozen=True)
class ImageLayout:
    """The memory layout of a raw image: the fields of a sensor_msgs/Image without its header and data."""

    encoding: str
    width: int
    height: int
    step: int
    """The row stride in bytes."""
    big_endian: bool = False

    @classmethod
    def from_message(cls, image: Any) -> ImageLayout:
        """Copy the layout fields of the sensor_msgs/Image `image`."""
        return cls(image.encoding, image.width, image.height, image.step, bool(image.is_bigendian))

    def __str__(self) -> str:
        return f"{self.width}x{self.height} {self.encoding} with step {self.step}"


def decode_image_message(message: Any, converter: BitDepthConverter | None = None) -> np.ndarray:
    """Decode an image message to a uint8 BGR array of shape (height, width, 3).

    Args:
        message: Any object with the fields of a sensor_msgs Image or CompressedImage, from rclpy or from a bag.
        converter: The stream's converter for 16-bit images. By default each image is converted independently.

    Raises:
        BadFrame: The message is malformed, exceeds the size limits or has an unsupported encoding.
    """
    if hasattr(message, "format"):
        return decode_compressed_image(message.data, message.format, converter)
    return decode_raw_image(message.data, ImageLayout.from_message(message), converter)


def decode_raw_image(buffer: Any, layout: ImageLayout, converter: BitDepthConverter | None = None) -> np.ndarray:
    """Decode the raw pixels in `buffer`, which `layout` describes, to a BGR image.

    For bgr8 the result is a view of `buffer`. `converter` and the `BadFrame` exception are those of
    `decode_image_message`.
    """
    encoding = layout.encoding.lower()
    if encoding not in ENCODINGS:
        raise BadFrame(
            f"The encoding {layout.encoding!r} is not an 8-bit or 16-bit color, mono, YUV or Bayer encoding. "
            "Check the topic name."
        )
    if encoding not in _PACKED_ENCODINGS:
        return _convert_planar_to_bgr(np.frombuffer(buffer, np.uint8), layout, encoding)
    if _PACKED_ENCODINGS[encoding].channel_count == 2 and layout.width % 2:
        raise BadFrame(f"The image is {layout}, but that encoding needs an even width.")
    return convert_packed_to_bgr(unpack_samples(buffer, layout), encoding, converter)


def unpack_samples(buffer: Any, layout: ImageLayout) -> np.ndarray:
    """Return the unconverted samples of a packed image, with shape (height, width, channels) and native byte order.

    Raises:
        BadFrame: `layout` exceeds the size limits or is inconsistent with the length of `buffer`.
    """
    check_image_size(layout.width, layout.height, "The image")
    packed = _PACKED_ENCODINGS[layout.encoding.lower()]
    row_bytes = layout.width * packed.channel_count * packed.sample_bytes
    rows = _view_rows(np.frombuffer(buffer, np.uint8), layout, layout.height, layout.step, row_bytes)
    if packed.sample_bytes == 2:
        rows = np.ascontiguousarray(rows).view(">u2" if layout.big_endian else "<u2").astype(np.uint16, copy=False)
    return rows.reshape(layout.height, layout.width, packed.channel_count)


def decode_depth(buffer: Any, layout: ImageLayout) -> tuple[np.ndarray, float]:
    """Return the depth values in `buffer`, with shape (height, width), and their unit in meters.

    Raises:
        BadFrame: The encoding is not a depth encoding, or `layout` exceeds the size limits or does not match `buffer`.
    """
    if layout.encoding.lower() not in _DEPTH_ENCODINGS:
        raise BadFrame(f"The depth image is {layout.encoding}, but must be 16UC1 or 32FC1. Check the topic name.")
    check_image_size(layout.width, layout.height, "The depth image")
    type_code, meters_per_unit = _DEPTH_ENCODINGS[layout.encoding.lower()]
    dtype = np.dtype(type_code).newbyteorder(">" if layout.big_endian else "<")
    row_bytes = layout.width * dtype.itemsize
    rows = _view_rows(np.frombuffer(buffer, np.uint8), layout, layout.height, layout.step, row_bytes)
    values = np.ascontiguousarray(rows).view(dtype)
    if type_code == "u2":
        # Some cameras report 65535 for a pixel that is out of range.
        values = cv2.threshold(values.astype(np.uint16, copy=False), 0xFFFE, 0, cv2.THRESH_TOZERO_INV)[1]
    return values, meters_per_unit


def decode_compressed_image(
    buffer: Any, format_field: str = "", converter: BitDepthConverter | None = None
) -> np.ndarray:
    """Decode `buffer`, the data of a CompressedImage, with `converter` like `decode_image_message`.

    `format_field` is the message's `format`, such as "rgb8; jpeg compressed bgr8". The EXIF orientation is not applied,
    because bounding boxes must match the pixels that other subscribers decode.
    """
    read_compressed_header(buffer, format_field)
    return decode_with_opencv(buffer, describe_compressed_image(format_field), format_field, converter)


def read_compressed_header(buffer: Any, format_field: str) -> ImageHeader:
    """Parse the header in `buffer`, a CompressedImage's data.

    Raise `BadFrame` if it is invalid or `format_field` means depth.
    """
    if "compresseddepth" in format_field.lower():
        raise BadFrame(f"The format {format_field!r} is depth, not a color or mono image. Check the topic name.")
    content = memoryview(buffer)
    # Some cameras pad their buffer with zeros and omit the JPEG end marker.
    is_padded_jpeg = content[:2] == b"\xff\xd8" and content[-2:] == b"\0\0"
    return read_image_header(
        bytes(content) + b"\xff\xd9" if is_padded_jpeg else content, describe_compressed_image(format_field)
    )


def describe_compressed_image(format_field: str) -> str:
    """Return the subject of an error message about a CompressedImage whose `format` is `format_field`."""
    return f"The {format_field or 'compressed'} image"


def decode_with_opencv(
    buffer: Any, name: str, format_field: str = "", converter: BitDepthConverter | None = None, flags: int = 0
) -> np.ndarray:
    """Decode an encoded image to uint8 BGR. Call `read_image_header` first, since only that enforces the size limits.

    Args:
        buffer: The encoded bytes.
        name: Identifies the image in error messages.
        format_field: The `format` of a CompressedImage, which gives the channel order. Empty for a file.
        converter: The stream's converter for 16-bit images.
        flags: Additional `cv2.IMREAD_*` flags.

    Raises:
        BadFrame: The image is corrupt, has neither 8-bit nor 16-bit samples, or does not fit in memory.
    """
    flags |= cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        image = cv2.imdecode(np.frombuffer(buffer, np.uint8), flags)
    except cv2.error as error:
        if "Insufficient memory" in str(error):
            raise BadFrame(f"{name} does not fit in the available memory. Downscale or crop it.") from error
        image = None
    if image is None:
        raise create_corrupt_image_error(name)
    if image.dtype not in (np.uint8, np.uint16):
        raise BadFrame(f"{name} has {image.dtype} samples, but only uint8 and uint16 are supported.")
    compression = CompressedFormat.parse(format_field)
    if compression.is_reduced_to_8_bits and image.dtype == np.uint8:
        # A camera that uses few of its 16 bits is left with few gray levels, so it is rescaled like its raw frames.
        image = image.astype(np.uint16) << 8
    return convert_packed_to_bgr(image, compression.get_decoded_encoding(is_color=image.ndim == 3), converter)


def convert_packed_to_bgr(image: np.ndarray, encoding: str, converter: BitDepthConverter | None) -> np.ndarray:
    """Convert `image` from the lowercase packed `encoding` to uint8 BGR. `converter` reduces uint16 samples."""
    conversion_code = _PACKED_ENCODINGS[encoding].conversion_code
    if image.dtype == np.uint16:
        # Drop alpha first: it is at the top of the range however dark the image is, and would set the white level.
        if image.ndim == 3 and image.shape[2] == 4 and conversion_code is not None:
            image = cv2.cvtColor(image, conversion_code)
            conversion_code = None
        converter = converter or BitDepthConverter()
        image = converter.convert_to_8_bits(image, is_mono=conversion_code == cv2.COLOR_GRAY2BGR)
    return image if conversion_code is None else cv2.cvtColor(image, conversion_code)


def _convert_planar_to_bgr(data: np.ndarray, layout: ImageLayout, encoding: str) -> np.ndarray:
    width, height = layout.width, layout.height
    check_image_size(width, height, "The image")
    bytes_per_pixel = 1.5 if encoding in _YUV420_CONVERSION_CODES else 3
    step = layout.step
    # Some drivers include the chroma plane in the step, so that step x height equals the data length.
    if data.size == step * height and step >= bytes_per_pixel * width:
        step = int(step / bytes_per_pixel)
    if encoding in _YUV420_CONVERSION_CODES:
        if width % 2 or height % 2:
            raise BadFrame(f"The image is {layout}, but that encoding needs an even width and height.")
        return cv2.cvtColor(_view_rows(data, layout, height * 3 // 2, step, width), _YUV420_CONVERSION_CODES[encoding])
    luma = _view_rows(data, layout, 3 * height, step, width)[:height]
    chroma = _view_rows(data[height * step :], layout, height, 2 * step, 2 * width).reshape(height, width, 2)
    return cv2.transform(np.dstack([luma, chroma]), _YUV_TO_BGR)


def _view_rows(data: np.ndarray, layout: ImageLayout, row_count: int, step: int, row_bytes: int) -> np.ndarray:
    if step < row_bytes:
        raise BadFrame(f"The image is {layout}, but one row takes {row_bytes} bytes. Check the camera driver.")
    if data.size < row_count * step:
        raise BadFrame(f"The image is {layout}, which takes {row_count * step} bytes, but has {data.size}.")
    return data[: row_count * step].reshape(row_count, step)[:, :row_bytes]
