"""Draws the regions that a mask excludes."""

from __future__ import annotations

from functools import lru_cache

import cv2
import numpy as np

from edgeyolo_core.structures.frame_mask import FrameMask

_COLOR = (255, 0, 255)
_HATCH_LINES_PER_LONG_SIDE = 64


def draw_mask(canvas: np.ndarray, mask: FrameMask) -> None:
    """Outline and hatch the excluded regions of `mask` in the BGR `canvas`, which shows its frame at any scale."""
    left, top, stencil, colors = _render_overlay(mask, canvas.shape[1], canvas.shape[0])
    height, width = stencil.shape
    if stencil.size:
        cv2.copyTo(colors, stencil, canvas[top : top + height, left : left + width])


# One entry for each camera and annotated topic.
@lru_cache(maxsize=16)
def _render_overlay(mask: FrameMask, width: int, height: int) -> tuple[int, int, np.ndarray, np.ndarray]:
    """Return the left and top of the overlay's bounding box, the mask of its pixels, and an image of its color."""
    region = cv2.resize(mask.unpack_grid(), (width, height), interpolation=cv2.INTER_NEAREST)
    thickness = max(1, round(max(width, height) / 900))
    interior = cv2.erode(region, np.ones((3, 3), np.uint8), iterations=2 * thickness)
    hatching = np.zeros_like(region)
    for x in range(0, width + height, max(8, max(width, height) // _HATCH_LINES_PER_LONG_SIDE)):
        cv2.line(hatching, (x, 0), (x - height, height), (1,), thickness)
    left, top, box_width, box_height = cv2.boundingRect(region)
    pattern = cv2.bitwise_or(region - interior, cv2.bitwise_and(region, hatching))
    stencil = pattern[top : top + box_height, left : left + box_width].copy()
    return left, top, stencil, np.tile(np.array(_COLOR, np.uint8), (box_height, box_width, 1))
