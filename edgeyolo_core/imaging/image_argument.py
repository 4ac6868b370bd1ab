"""Validation of the image that a user's script passes to the detector, the tracker or `annotate`."""

from __future__ import annotations

import os

import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.lazy_image import LazyImage


def validate_image(image: object) -> LazyImage:
    """Return `image` as a `LazyImage`. Raise `BadFrame` unless it is one, or a uint8 (height, width, 3) array."""
    if isinstance(image, LazyImage):
        return image
    if not isinstance(image, np.ndarray):
        raise BadFrame(f"The image is {type(image).__name__}, not an array. {_suggest_type_fix(image)}")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise BadFrame(
            f"The image is {image.dtype} {image.shape}, but must be uint8 (height, width, 3), BGR."
            + _suggest_array_fix(image)
        )
    return LazyImage.from_image(image)


def _suggest_type_fix(image: object) -> str:
    if image is None:
        return "Check that the file was read."
    if isinstance(image, (str, os.PathLike)):
        return "Read the file with cv2.imread or open_source."
    if type(image).__module__.startswith("PIL."):
        return 'Convert a PIL image with np.asarray(image.convert("RGB"))[..., ::-1].'
    if hasattr(image, "read_image"):
        return "Pass frame.image."
    return "Pass a uint8 (height, width, 3) BGR array."


def _suggest_array_fix(image: np.ndarray) -> str:
    if image.dtype.kind == "f":
        return " Scale it to the range 0 to 255, and convert it with astype(np.uint8)."
    if image.dtype != np.uint8 or not image.size:
        return ""
    if image.ndim == 2 or image.shape[2:] in ((1,), (4,)):
        source_format = "BGRA" if image.shape[2:] == (4,) else "GRAY"
        return f" Convert it with cv2.cvtColor(image, cv2.COLOR_{source_format}2BGR)."
    return " Move the channels last with image.transpose(1, 2, 0)." if image.ndim == 3 and len(image) == 3 else ""
