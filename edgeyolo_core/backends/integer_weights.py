"""Quantizes the weights of a convolution for the CPU backends' integer kernels."""

from __future__ import annotations

import numpy as np

_INT8_MAX = 127
# Leaves half of the int32 accumulator to the sum of products.
_MAX_QUANTIZED_BIAS = 2**30
# Keeps the product with an input scale a normal float32.
_MIN_SCALE = 1e-20


def quantize_weights(weights: np.ndarray, bias_in_input_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values in the shape of `weights`, and a symmetric float32 scale per output channel.

    Args:
        weights: Shape (output channels, input channels per group, height, width).
        bias_in_input_steps: The bias divided by the input's scale. Divided by the result's scale too, it fits int32.
    """
    rows = weights.transpose(0, 2, 3, 1).reshape(len(weights), -1)
    magnitudes = np.abs(rows).max(1)
    input_channel_count = weights.shape[1]
    if input_channel_count > 1:
        # On x86 without VNNI, the uint8 x int8 products of two adjacent input channels are added in a saturating int16.
        # Bounding each such pair of weights costs far less precision than bounding every weight to 7 bits. With an odd
        # channel count, a pair can start at any index.
        step = 1 if input_channel_count % 2 else 2
        magnitudes = np.maximum(magnitudes, np.abs(rows[:, :-1:step] + rows[:, 1::step]).max(1))
    scales = np.maximum(magnitudes / _INT8_MAX, np.abs(bias_in_input_steps) / _MAX_QUANTIZED_BIAS)
    scales = np.maximum(scales, _MIN_SCALE).astype(np.float32)
    window_size = weights.shape[2] * weights.shape[3]
    windows = (weights / scales[:, None, None, None]).reshape(
        -1, window_size if window_size > 1 else input_channel_count
    )
    values = _round_preserving_row_sums(windows).clip(-_INT8_MAX, _INT8_MAX)
    return values.astype(np.int8).reshape(weights.shape), scales


def _round_preserving_row_sums(rows: np.ndarray) -> np.ndarray:
    """Round each value of `rows` up or down, so that the sum of a row changes by at most 0.5.

    Neighboring pixels are correlated and activations are mostly positive, so errors that do not cancel within a
    kernel's window, or across the channels of a 1x1 kernel, would shift the whole feature map.
    """
    floors = np.floor(rows)
    fractions = rows - floors
    is_rounded_up = np.arange(rows.shape[1]) < np.rint(fractions.sum(1, keepdims=True))
    increments = np.empty(rows.shape, bool)
    np.put_along_axis(increments, np.argsort(-fractions, axis=1, kind="stable"), is_rounded_up, axis=1)
    return floors + increments
