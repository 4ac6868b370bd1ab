import numpy as np
import pytest

from edgeyolo_core.backends.integer_weights import quantize_weights


@pytest.mark.parametrize(
    ("row", "expected_scale"),
    [([254, -254, 2, 0], 2), ([254, 254, 2, 0], 4), ([0, 254, 254, 0], 2), ([0, -254, -254], 4)],
    ids=["opposite signs", "one pair", "different pairs", "odd channel count"],
)
def test_scale_bounds_the_sum_of_each_pair_of_input_channels(row, expected_scale):
    _, scales = quantize_weights(np.float32(row).reshape(1, -1, 1, 1), np.zeros(1))
    assert scales.tolist() == [expected_scale]


def test_rounding_preserves_the_sum_of_a_window():
    weights = np.float32([127, 0.4, 0.4, 0.4, 0.45, 0.35, 0, -3, 0]).reshape(1, 1, 3, 3)
    values, _ = quantize_weights(weights, np.zeros(1))
    assert values.ravel().tolist() == [127, 1, 0, 0, 1, 0, 0, -3, 0]


def test_bias_of_a_dead_channel_fits_int32():
    values, scales = quantize_weights(np.float32([1e-12, 0]).reshape(2, 1, 1, 1), np.float32([300, 0]))
    assert 0 < 300 / scales[0] < 2**31
    assert scales[1] > 0
    assert not values.any()
