import pytest

from edgeyolo_core.localization.sample_buffer import SampleBuffer


def test_sample_buffer_sorts_evicts_and_clears_on_backward_jump():
    buffer = SampleBuffer(span_s=2, max_samples=100)
    for time_s in (10, 11, 12.25, 12, 12.5):
        buffer.add_sample(time_s, time_s)
    assert buffer.find_neighbors(12.1875) == [(0.0625, 12.25), (-0.1875, 12)]
    assert buffer.find_neighbors(10) == [(1, 11)]
    assert not buffer.is_within_range(10)
    assert buffer.is_within_range(11)
    buffer.add_sample(3, "after jump")
    assert buffer.find_neighbors(12) == [(-9, "after jump")]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([(5, "a"), (5, "b")], True),
        ([(5, "a"), (5, "b"), (5, "a")], True),
        ([(5, "a"), (5, "b"), (5.3, "c")], True),
        ([(5, "a"), (5, "b"), (5.04, "c")], False),
        ([(5, "a"), (5, "a")], False),
        ([(4.9, "b"), (4.9, "c"), (5, "a")], False),
        ([(5, "b"), (5, "c"), (3, "d"), (5, "a")], False),
    ],
    ids=["constant", "recurring value", "stalled", "coarse clock", "duplicate", "other stamp", "before a jump"],
)
def test_sample_buffer_keeps_first_sample_of_a_stamp_and_reports_ambiguity(samples, expected):
    buffer = SampleBuffer(span_s=2, max_samples=100)
    for time_s, sample in samples:
        buffer.add_sample(time_s, sample)
    assert buffer.is_ambiguous(5, max_gap_s=0.05) == expected
    assert buffer.find_neighbors(5)[0] == (0, "a")
