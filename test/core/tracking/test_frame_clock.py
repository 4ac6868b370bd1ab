import pytest

from edgeyolo_core.tracking.frame_clock import FrameClock


@pytest.mark.parametrize(
    ("stamps_s", "expected_s"),
    [
        ([0, 0.1, 0.5], [0.1, 0.4]),
        ([0, 0, 0], [0.04, 0.04]),
        ([7, 7, 7.1, 7.2], [0.04, 0.06, 0.1]),
        ([7, 7, 7, 7.05, 7.1], [0.04, 0.04, 0, 0.05]),
        ([7, 6.999, 7.1], [0.04, 0.06]),
        ([7, 9, 8, 10], [2, 0.04, 0.96]),
        ([7, 7.1, 7.2, 7, 7.1], [0.1, 0.1, None, 0.1]),
        ([7, 13, 14], [None, 1]),
        ([7, float("nan"), 8, 9], [None, None, 1]),
    ],
    ids=["regular", "constant", "coarse", "paused", "1 ms early", "swapped", "short loop", "gap", "NaN"],
)
def test_advance_to_returns_elapsed_time_or_none_at_a_discontinuity(stamps_s, expected_s):
    clock = FrameClock(max_gap_s=5)
    assert [clock.advance_to(stamp_s) for stamp_s in stamps_s] == pytest.approx([None, *expected_s])
