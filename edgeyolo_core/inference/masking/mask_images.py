"""Masks that are images, in which black excludes."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import read_bytes
from edgeyolo_core.imaging.image_header import create_corrupt_image_error, read_image_header
from edgeyolo_core.imaging.image_reader import MAX_IMAGE_FILE_BYTES, apply_orientation

# Soft edges and JPEG noise leave few pixels in this range of gray levels, and a photograph many.
_MIDTONE_RANGE = (48, 207)
_MAX_MIDTONE_FRACTION = 0.1


def read_mask_image(path: Path) -> np.ndarray:
    """Return the pixels of the image file `path` with its alpha channel. Raise `UserError` if it is invalid."""
    content = read_bytes(path, MAX_IMAGE_FILE_BYTES)
    header = read_image_header(content, str(path))
    image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        raise create_corrupt_image_error(str(path))
    return apply_orientation(image, 1 if header.is_oriented_by_opencv else header.orientation)


def find_excluded_pixels(image: np.ndarray, name: str) -> np.ndarray:
    """Return a uint8 array that is 255 where the gray, BGR or BGRA `image` is dark and opaque, and 0 elsewhere.

    Raises:
        UserError: `image` has another shape, or is not black and white. The message starts with `name`.
    """
    if image.dtype.kind not in "buif" or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(f"{name} is {image.dtype} {image.shape}, but must be a gray, BGR or BGRA image.")
    pixels = np.atleast_3d(image)
    gray = _scale_to_uint8(pixels[..., :3])
    gray = cv2.cvtColor(gray, cv2.COLOR_BGR2GRAY) if pixels.shape[2] > 1 else gray[..., 0]
    darkness = cv2.bitwise_not(gray)
    if pixels.shape[2] == 4:
        darkness = cv2.multiply(darkness, _scale_to_uint8(pixels[..., 3]), scale=1 / 255)
    low, high = _MIDTONE_RANGE
    midtone_fraction = np.count_nonzero((darkness >= low) & (darkness <= high)) / darkness.size
    if midtone_fraction > _MAX_MIDTONE_FRACTION:
        raise UserError(
            f"{name} is not black and white: {midtone_fraction:.0%} of it is gray or colored. Paint the regions to "
            "exclude black, and everything else white or transparent."
        )
    return cv2.threshold(darkness, 127, 255, cv2.THRESH_BINARY)[1]


def _scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale `values` to 255 from 1, 255 or 65535, whichever is the lowest that they do not exceed."""
    max_value = values.max()
    white = 1 if max_value <= 1 else 255 if max_value <= 255 else 65535
    if white == 255 and values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    return (values * np.float32(255 / white)).clip(0, 255).astype(np.uint8, order="C")
