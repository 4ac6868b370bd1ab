"""Converts BGR arrays to sensor_msgs images."""

from __future__ import annotations

import cv2
import numpy as np
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

CAMERA_JPEG_QUALITY = 95


def to_image_message(image: np.ndarray, header: Header) -> Image:
    """Return the 8-bit BGR `image` as an Image with `header` and the encoding `bgr8`."""
    height, width = image.shape[:2]
    message = Image(header=header, height=height, width=width, encoding="bgr8", step=3 * width)
    _append_data(message, image)
    return message


def to_jpeg_message(image: np.ndarray, header: Header, quality: int = CAMERA_JPEG_QUALITY) -> CompressedImage:
    """Encode the 8-bit BGR `image` as a JPEG CompressedImage with `header`, at a `quality` from 1 to 100."""
    jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    message = CompressedImage(header=header, format="bgr8; jpeg compressed bgr8")
    _append_data(message, jpeg)
    return message


def _append_data(message: Image | CompressedImage, content: np.ndarray) -> None:
    # The constructor would copy the bytes again, and the setter validates most sequences byte by byte.
    message.data.frombytes(np.ascontiguousarray(content).reshape(-1).data)
