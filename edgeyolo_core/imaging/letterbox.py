"""Resize an image to the network input, and map bounding boxes back to the source image."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from edgeyolo_core.imaging.lazy_image import AnyImage, LazyImage

PAD_VALUE = 114


@dataclass(frozen=True)
class Letterbox:
    """The sizes and offset that map network input coordinates back to the source image."""

    source_wh: tuple[int, int]
    content_wh: tuple[int, int]
    """The size of the resized image, without its padding."""
    origin_xy: tuple[int, int] = (0, 0)
    """For a tile, the position of its top left corner in the frame."""

    def unscale_boxes(self, xyxy: np.ndarray) -> np.ndarray:
        """Convert `xyxy` from network input pixels to frame pixels, clipped to the source image or tile."""
        # Padding is on the right and bottom edges, so there is no offset to subtract.
        scale, limit = _compute_scale_and_limit(self.source_wh, self.content_wh)
        clipped = np.minimum(np.maximum(xyxy * scale, 0), limit)
        return clipped if self.origin_xy == (0, 0) else clipped + np.array(self.origin_xy * 2, np.float32)


@lru_cache(maxsize=64)
def _compute_scale_and_limit(source_wh: tuple[int, int], content_wh: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    source = np.array(source_wh * 2, np.float32)
    return source / np.array(content_wh * 2, np.float32), source


def compute_resized_wh(source_wh: tuple[int, int], input_wh: tuple[int, int]) -> tuple[int, int]:
    """Return the largest size with the aspect ratio of `source_wh` that fits in `input_wh`."""
    width, height = source_wh
    input_width, input_height = input_wh
    # Integer arithmetic, because width * (input_width / width) can round down to input_width - 1.
    if input_width * height <= input_height * width:
        return input_width, max(1, height * input_width // width)
    return max(1, width * input_height // height), input_height


@lru_cache(maxsize=64)
def compute_adaptive_input_wh(source_wh: tuple[int, int], max_wh: tuple[int, int], stride: int) -> tuple[int, int]:
    """Return the size of `source_wh` when resized to fit `max_wh`, rounded up to a multiple of `stride`."""
    width, height = compute_resized_wh(source_wh, max_wh)
    return -(-width // stride) * stride, -(-height // stride) * stride


def apply_letterbox(image: AnyImage, canvas: np.ndarray, fit: str = "letterbox") -> Letterbox:
    """Resize `image` into the top left of `canvas`, and fill the remainder with `PAD_VALUE`.

    Args:
        image: The source image, in uint8 BGR.
        canvas: The uint8 output array, of shape (height, width, 3). It is overwritten.
        fit: "letterbox" preserves the aspect ratio, and "stretch" fills the canvas.

    Returns:
        The mapping from canvas coordinates back to `image`.
    """
    image = LazyImage.from_image(image)
    input_height, input_width, _ = canvas.shape
    letterbox = _plan_letterbox(image.size_wh, (input_width, input_height), fit)
    width, height = size_wh = letterbox.content_wh
    cv2.resize(image.decode_at_least(size_wh), size_wh, canvas[:height, :width], 0, 0, cv2.INTER_LINEAR)
    if height < input_height:
        canvas[height:].fill(PAD_VALUE)
    if width < input_width:
        canvas[:height, width:] = PAD_VALUE
    return letterbox


@lru_cache(maxsize=64)
def _plan_letterbox(source_wh: tuple[int, int], input_wh: tuple[int, int], fit: str) -> Letterbox:
    return Letterbox(source_wh, input_wh if fit == "stretch" else compute_resized_wh(source_wh, input_wh))
