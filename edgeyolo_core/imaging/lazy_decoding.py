"""Decode image messages on demand, at a reduced size where the encoding allows it."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.bit_depth import BitDepthConverter
from edgeyolo_core.imaging.compressed_format import CompressedFormat
from edgeyolo_core.imaging.encodings import (
    ImageLayout,
    convert_packed_to_bgr,
    decode_image_message,
    decode_with_opencv,
    describe_compressed_image,
    read_compressed_header,
    unpack_samples,
)
from edgeyolo_core.imaging.lazy_image import LazyImage

# Converting these to BGR only copies channels, so resizing first gives identical pixels.
_CHANNEL_COPY_ENCODINGS = ("rgb8", "bgra8", "rgba8", "mono8")
_MONO16_ENCODINGS = ("mono16", "16UC1")
_JPEG_REDUCTION_FLAGS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}


class DecodedMessage(NamedTuple):
    """A frame of a video topic: the header of its packet, and its image or the reason why it has none."""

    header: Any
    image: LazyImage | BadFrame


def create_lazy_image(message: Any, converter: BitDepthConverter | None = None) -> LazyImage:
    """Wrap an image message or `DecodedMessage` in a `LazyImage`. The parameters are those of `decode_image_message`.

    Raises:
        BadFrame: The message is invalid. Corrupt JPEG data raises it later, when the pixels are requested.
    """
    if isinstance(message, DecodedMessage):
        if isinstance(message.image, BadFrame):
            # Several frames share one exception, whose traceback would grow each time that it is raised.
            raise BadFrame(str(message.image))
        return message.image
    if not hasattr(message, "format"):
        if message.encoding in _CHANNEL_COPY_ENCODINGS:
            samples = unpack_samples(message.data, ImageLayout.from_message(message))
            return LazyImage((message.width, message.height), partial(_resize_and_convert, samples, message.encoding))
        if message.encoding in _MONO16_ENCODINGS:
            samples = unpack_samples(message.data, ImageLayout.from_message(message))
            gray = (converter or BitDepthConverter()).convert_to_8_bits(samples, is_mono=True)
            return LazyImage((message.width, message.height), partial(_resize_and_convert, gray, "mono8"))
    elif CompressedFormat.parse(message.format).allows_reduced_decoding:
        header = read_compressed_header(message.data, message.format)
        if header.is_ordinary_jpeg:
            return LazyImage(header.stored_wh, partial(_decode_reduced_jpeg, message, header.stored_wh))
    return LazyImage.from_image(decode_image_message(message, converter))


def _resize_and_convert(samples: np.ndarray, encoding: str, size_wh: tuple[int, int]) -> np.ndarray:
    resized = samples if samples.shape[1::-1] == size_wh else cv2.resize(samples, size_wh)
    return convert_packed_to_bgr(resized, encoding, None)


def _decode_reduced_jpeg(message: Any, full_wh: tuple[int, int], min_wh: tuple[int, int]) -> np.ndarray:
    # The factor must divide both sides, or the last row and column would cover pixels outside the frame.
    usable_flags = (
        flags
        for factor, flags in _JPEG_REDUCTION_FLAGS.items()
        if all(side % factor == 0 and side >= factor * min_side for side, min_side in zip(full_wh, min_wh))
    )
    name = describe_compressed_image(message.format)
    return decode_with_opencv(message.data, name, message.format, flags=next(usable_flags, 0))
