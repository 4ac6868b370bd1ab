"""A tone curve for 16-bit mono images: a linear stretch in which sparsely populated value ranges are compressed.

A fire, the sky or invalid pixels lie far from the scene's values, and a linear stretch spends most gray levels on the
gap. Clipping such outliers would also clip a warm person on a cold background. So, as in plateau equalization, the
range between two adjacent quantiles keeps its width up to a limit, and every cluster of values keeps some contrast.
The values of large smooth regions are compressed further.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

CLIPPED_FRACTION = 0.001
"""The fraction of pixels that is clipped at each end of the range, to ignore dead and hot pixels."""

_SAMPLE_COUNT = 3000
# Fine enough that an object with 1% of the pixels spans several intervals, even between a cold background and a fire.
_TAIL_FRACTIONS = CLIPPED_FRACTION * np.array([1, 2])
_QUANTILE_FRACTIONS = np.concatenate([_TAIL_FRACTIONS, np.arange(1, 256) / 256, 1 - _TAIL_FRACTIONS[::-1]])
# An interval's maximum width is the larger of these multiples of the median interval and of the noise.
_MAX_WIDTH_IN_MEDIANS = 4
_MAX_WIDTH_IN_NOISE = 8
# The minimum input range, in multiples of the noise, unless no pixel is that bright.
_MIN_RANGE_IN_NOISE = 64
# An interval is compressed if its local contrast is below this fraction of that of the other intervals.
_SMOOTH_CONTRAST_RATIO = 0.4
_MAX_REDUCTION = 0.95
_MIN_RECOVERED_FRACTION = 0.12
# At each end of the range: 1.6% of the pixels, which may be a small smooth object.
_PROTECTED_INTERVAL_COUNT = 6
_BLEND_WEIGHT = 0.2
_SCENE_CHANGE_GRAY_LEVELS = 48
_LINEARITY_TOLERANCE_GRAY_LEVELS = 1
# The first column is not sampled, since it has no left neighbor, unless the image is at most this wide.
_MIN_OFFSET_WIDTH = 16
_MAX_REMAP_SIDE = 0x7FFF
_MAX_SCALAR_SIZE = 16
_GRAY_LEVELS = np.arange(256, dtype=np.uint8)
_GRAY_THRESHOLDS = np.arange(-0.5, 256)


class ToneCurve(NamedTuple):
    """A non-decreasing piecewise linear function, from 16-bit `values` to `gray_levels` from 0 to 255."""

    values: np.ndarray
    gray_levels: np.ndarray

    def blend_with_previous(self, previous: ToneCurve) -> ToneCurve:
        """Return a moving average with `previous` that suppresses flicker, or this curve if the scene has changed."""
        change = np.interp(self.values, *previous) - self.gray_levels
        if np.abs(change).max() > _SCENE_CHANGE_GRAY_LEVELS:
            return self
        return ToneCurve(self.values, self.gray_levels + (1 - _BLEND_WEIGHT) * change)

    def map_image(self, image: np.ndarray) -> np.ndarray:
        """Map the two-dimensional uint16 `image` through the curve to uint8."""
        gain = (self.gray_levels[-1] - self.gray_levels[0]) / (self.values[-1] - self.values[0])
        black = self.values[0] - self.gray_levels[0] / gain
        if np.abs((self.values - black) * gain - self.gray_levels).max() < _LINEARITY_TOLERANCE_GRAY_LEVELS:
            return stretch_linearly(image, black, gain)
        starts = np.interp(_GRAY_THRESHOLDS, self.gray_levels, self.values, left=-1, right=0xFFFF).astype(int)
        table = _GRAY_LEVELS.repeat(starts[1:] - starts[:-1])
        if _has_16_bit_lut():
            return cv2.LUT(image, table)
        if max(image.shape) >= _MAX_REMAP_SIDE:
            return table[image]
        # Each pixel's two bytes are its coordinates in the table, which is several times faster than NumPy's indexing.
        coordinates = np.ascontiguousarray(image, "<u2").view(np.uint8).astype(np.int16).reshape(*image.shape, 2)
        return cv2.remap(table.reshape(256, 256), coordinates, np.empty(0), cv2.INTER_NEAREST)


def fit_tone_curve(image: np.ndarray) -> ToneCurve | None:
    """Return the curve for a two-dimensional uint16 `image`, or None if it is uniform."""
    samples, contrasts = _sample_sorted_pixels(image)
    # Invalid and saturated pixels all have the same value. They count as a small region regardless of their number.
    kept_count = len(samples) // 200 + 1
    start = max(int(samples.searchsorted(samples[0], "right")) - kept_count, 0)
    stop = min(max(int(samples.searchsorted(samples[-1])), start) + kept_count, len(samples))
    ranks = start + (_QUANTILE_FRACTIONS * (stop - start)).astype(int)
    values = samples[ranks].astype(float)
    # For white noise, this is about half of its standard deviation.
    noise = _compute_nonzero_quantile(contrasts[::8].astype(np.int32), 0.25) or 1.0
    widths = values[1:] - values[:-1]
    max_width = max(_MAX_WIDTH_IN_MEDIANS * _compute_nonzero_quantile(widths, 0.5), _MAX_WIDTH_IN_NOISE * noise)
    widths = _compress_smooth_intervals(np.minimum(widths, max_width), contrasts, ranks)
    # An object that is too small for the quantiles must not vanish in the amplified noise of a uniform background.
    if (headroom := values[0] + _MIN_RANGE_IN_NOISE * noise - values[-1]) > 0:
        headroom = min(headroom, image.max() - values[-1])
        values = np.append(values, values[-1] + headroom)
        widths = np.append(widths, headroom)
    if values[0] == values[-1]:
        return None
    offsets = np.concatenate([[0], widths.cumsum()])
    return ToneCurve(values, offsets * (255 / offsets[-1]))


def stretch_linearly(image: np.ndarray, black: float, gain: float) -> np.ndarray:
    """Return `(image - black) * gain` as uint8, with saturation."""
    # OpenCV cannot distinguish such a small image from a scalar.
    if image.size <= _MAX_SCALAR_SIZE:
        return np.clip(np.rint((image - float(black)) * gain), 0, 255).astype(np.uint8)
    # The subtraction saturates at 0, so no value is negative. On OpenCV 4.2 this takes a third of addWeighted's time.
    if black >= 0.5:
        return cv2.convertScaleAbs(cv2.subtract(image, np.full((4, 1), float(round(black)))), alpha=gain)
    return cv2.convertScaleAbs(image, alpha=gain, beta=-min(black, 0) * gain)


def sample_pixels(image: np.ndarray) -> np.ndarray:
    """Return a strided view of `image` with a few thousand pixels, for estimating its statistics."""
    # An odd step samples every color of a Bayer pattern.
    step = int(math.sqrt(image.shape[0] * image.shape[1] / _SAMPLE_COUNT)) | 1
    return image[::step, ::step]


def _sample_sorted_pixels(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return samples in ascending order, and the absolute difference of each from the pixel to its left."""
    offset = 1 if image.shape[1] > _MIN_OFFSET_WIDTH else 0
    samples = sample_pixels(image[:, offset:]).ravel()
    neighbors = sample_pixels(image[:, : image.shape[1] - offset]).ravel()
    order = samples.argsort(kind="stable")
    return samples.take(order), cv2.absdiff(samples[None], neighbors[None]).take(order)


def _compress_smooth_intervals(widths: np.ndarray, contrasts: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Reduce the `widths` of the intervals between `ranks` that belong to a large smooth region, such as the sky."""
    central = slice(_PROTECTED_INTERVAL_COUNT, -_PROTECTED_INTERVAL_COUNT)
    means = (np.add.reduceat(contrasts, ranks, dtype=float)[:-1] / np.maximum(ranks[1:] - ranks[:-1], 1))[central]
    if reference := _compute_nonzero_quantile(means, 0.75):
        reductions = widths[central] * np.maximum(_MAX_REDUCTION - means / (_SMOOTH_CONTRAST_RATIO * reference), 0)
        # An ordinary scene stays linear. The strength rises gradually, since a threshold would flicker.
        strength = reductions.sum() / (_MIN_RECOVERED_FRACTION * widths.sum() or 1) - 1
        widths[central] -= min(max(strength, 0), 1) * reductions
    return widths


def _compute_nonzero_quantile(values: np.ndarray, fraction: float) -> float:
    nonzero = np.sort(values[values > 0])
    return float(nonzero[int(fraction * len(nonzero))]) if len(nonzero) else 0.0


@lru_cache(maxsize=None)
def _has_16_bit_lut() -> bool:
    try:
        cv2.LUT(np.zeros((1, 1), np.uint16), np.zeros(1 << 16, np.uint8))
    except cv2.error:
        return False
    return True
