"""Renders the labels of boxes as cached image patches, since copying one takes a tenth of the time of drawing text."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple, Tuple

import cv2
import numpy as np

from edgeyolo_core.visualization.text_rendering import format_ascii_fallback, render_text

Color = Tuple[int, int, int]

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_FONT_SCALE = 0.45
# The Pillow font size that matches OpenCV's text.
_FONT_SIZE_PX = 15
# A patch for a 4K frame has about 30 kB.
_CACHE_SIZE = 1024


class NamePatch(NamedTuple):
    """The BGR `pixels` of the start of a label, and the row of its `baseline`."""

    pixels: np.ndarray
    baseline: int


@lru_cache(maxsize=_CACHE_SIZE)
def render_name_patch(name: str, class_id: int, track_id: int | None, color: Color, scale: float) -> NamePatch:
    """Render the class `name` and any `track_id` in black on `color`. `class_id` replaces a name that has no font."""
    text, glyphs = name, None
    if not (name.isascii() and name.isprintable()):
        glyphs = render_text(name, round(_FONT_SIZE_PX * scale))
        text = "" if glyphs else format_ascii_fallback(name, class_id)
    if track_id is not None:
        text += f" #{track_id}"
    margin = round(2 * scale)
    text_width = _measure_text(text, scale)[0][0] if text else 0
    # The digit leaves room for a score: OpenCV 5's height is only that of the text.
    (_, ascent), descent = _measure_text(text + "0", scale)
    glyphs_height, glyphs_width = glyphs.alpha.shape if glyphs else (0, 0)
    if glyphs:
        ascent = max(ascent, glyphs.ascent)
        descent = max(descent, glyphs_height - glyphs.ascent + 1)
    baseline = margin + ascent
    size_wh = (glyphs_width + text_width + 2 * margin, baseline + max(descent + round(scale), margin))
    pixels = _render_patch(text, (margin + glyphs_width, baseline), size_wh, color, scale)
    if glyphs:
        region = pixels[baseline - glyphs.ascent :, margin:][:glyphs_height, :glyphs_width]
        region[:] = region * (1 - glyphs.alpha[..., None] / np.float32(255))
    return NamePatch(pixels, baseline)


@lru_cache(maxsize=_CACHE_SIZE)
def render_score_patch(percent: int, baseline: int, height: int, color: Color, scale: float) -> np.ndarray:
    """Render the score `percent` / 100, to continue a `NamePatch` with `baseline`, `height`, `color` and `scale`."""
    text = f"{percent / 100:.2f}"
    margin = round(2 * scale)
    width = _measure_text(text, scale)[0][0] + 2 * margin
    return _render_patch(text, (margin, baseline), (width, height), color, scale)


def _measure_text(text: str, scale: float) -> tuple[cv2.typing.Size, int]:
    return cv2.getTextSize(text, _FONT, _FONT_SCALE * scale, round(scale))


def _render_patch(
    text: str, origin_xy: tuple[int, int], size_wh: tuple[int, int], color: Color, scale: float
) -> np.ndarray:
    pixels = np.empty((size_wh[1], size_wh[0], 3), np.uint8)
    cv2.rectangle(pixels, (0, 0), size_wh, color, cv2.FILLED)
    cv2.putText(pixels, text, origin_xy, _FONT, _FONT_SCALE * scale, (0, 0, 0), round(scale), cv2.LINE_AA)
    return pixels
