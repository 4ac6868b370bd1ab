"""Conversion of 16-bit images to 8 bits."""

from __future__ import annotations

from collections import deque

import numpy as np

from edgeyolo_core.imaging.tone_curve import (
    CLIPPED_FRACTION,
    ToneCurve,
    fit_tone_curve,
    sample_pixels,
    stretch_linearly,
)

_MAX_VALUE = 0xFFFF
_WHITE_LEVELS = tuple((1 << bits) - 1 for bits in (8, 10, 12, 14, 16))
_HISTORY_FRAME_COUNT = 100
# A frame that would be this many times darker than white resets the history.
_MAX_DIMMING = 16


class BitDepthConverter:
    """Converts the 16-bit frames of one stream to 8 bits, with state that keeps their brightness stable.

    Cameras seldom use all 16 bits. A mono frame, as from a thermal camera or a lidar, gets a tone curve that is fitted
    to it. A color frame is scaled by the bit depth of the recent frames, which keeps its hues and its brightness.

    Args:
        levels: The fixed input values for black and white. By default they are estimated from the frames.
    """

    def __init__(self, levels: tuple[int, int] | None = None) -> None:
        self._levels = levels
        self._curve: ToneCurve | None = None
        self._recent_white_levels: deque[int] = deque(maxlen=_HISTORY_FRAME_COUNT)

    def convert_to_8_bits(self, image: np.ndarray, is_mono: bool) -> np.ndarray:
        """Convert the uint16 `image` to uint8, and update the state. `is_mono` is false for color and Bayer images."""
        if is_mono and not self._levels:
            plane = image.reshape(image.shape[:2])
            if curve := fit_tone_curve(plane):
                self._curve = curve.blend_with_previous(self._curve) if self._curve else curve
                return self._curve.map_image(plane)
        black, white = self._levels or (0, self._update_white_level(image))
        return stretch_linearly(image, black, 255 / (white - black))

    def _update_white_level(self, image: np.ndarray) -> int:
        samples = sample_pixels(image).ravel()
        # The maximum also marks invalid pixels, so it determines the bit depth only if there is no other value.
        valid = samples[samples < _MAX_VALUE]
        rank = int(valid.size * (1 - CLIPPED_FRACTION))
        brightest = int(np.partition(valid, rank)[rank]) if valid.size else _MAX_VALUE
        required_level = next(level for level in _WHITE_LEVELS if level >= brightest)
        history = self._recent_white_levels
        history.append(required_level)
        # The second highest, so that one corrupt frame has no effect on later ones.
        held_level = sorted(history)[-2 if len(history) > 2 else -1]
        if held_level > required_level and brightest * _MAX_DIMMING <= held_level:
            history.clear()
            history.append(required_level)
            return required_level
        return max(required_level, held_level)
