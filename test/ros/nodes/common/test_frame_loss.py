import numpy as np
import pytest

from edgeyolo_ros.nodes.common.frame_loss import FrameLossCounter

PERIOD_NS = 33_333_333


def count_lost_frames_by_stamps(stamps_ns):
    counter = FrameLossCounter()
    for index, stamp_ns in enumerate(stamps_ns):
        counter.add_frame(None, int(stamp_ns), index / 10)
    return counter.lost_count


@pytest.mark.parametrize(
    ("sequence_numbers", "expected"),
    [([7, 8, 9], 0), ([7, 9, 20], 11), ([900, 901, 1, 3], 1), ([5, 5, 6], 0)],
    ids=["none", "gaps", "publisher restarts", "repeated"],
)
def test_add_frame_counts_gaps_in_sequence_numbers(sequence_numbers, expected):
    counter = FrameLossCounter()
    for sequence_number in sequence_numbers:
        counter.add_frame(sequence_number, 0, 0.0)
    assert counter.lost_count == expected


def test_add_frame_ignores_gap_across_reset_stream():
    counter = FrameLossCounter()
    counter.add_frame(1, 0, 0.0)
    counter.reset_stream()
    counter.add_frame(500, 0, 0.0)
    assert counter.lost_count == 0


@pytest.mark.parametrize(("delivered_fraction", "jitter_ms"), [(0.05, 1), (0.5, 3), (0.8, 0)])
def test_add_frame_counts_gaps_in_jittered_periodic_stamps(delivered_fraction, jitter_ms):
    rng = np.random.RandomState(0)
    indices = np.flatnonzero(rng.rand(6000) < delivered_fraction)
    stamps_ns = indices * PERIOD_NS + rng.normal(0, jitter_ms * 1e6, len(indices))
    # Nothing is counted until the period is known.
    assert count_lost_frames_by_stamps(stamps_ns) == pytest.approx(6000 - len(indices), rel=0.15)


@pytest.mark.parametrize(
    "stamps_ns",
    [
        [0] * 50,
        np.arange(50) * PERIOD_NS,
        np.arange(100) % 20 * PERIOD_NS,
        np.repeat(np.arange(25), 2) * PERIOD_NS,
        [index * PERIOD_NS + (index >= 25) * 60 * 10**9 for index in range(50)],
        np.random.RandomState(0).uniform(20e6, 400e6, 200).cumsum(),
        np.arange(300) * 4 // 3 * 25_000_000,
        np.repeat([PERIOD_NS, 2 * PERIOD_NS], 100).cumsum(),
    ],
    ids=["zero", "periodic", "looping", "repeated", "paused", "triggered", "40 Hz clock", "rate halves"],
)
def test_add_frame_counts_no_loss_without_periodic_gaps(stamps_ns):
    assert count_lost_frames_by_stamps(stamps_ns) == 0


@pytest.mark.parametrize(
    ("frame_count", "gap", "now_s", "expected"),
    [(20, 10, 5.0, (10, 30)), (20, 10, 10.1, None), (20, 4, 5.0, None), (200, 10, 5.0, None)],
    ids=["significant", "expired", "few frames", "small fraction"],
)
def test_get_recent_loss_reports_only_significant_loss(frame_count, gap, now_s, expected):
    counter = FrameLossCounter()
    for sequence_number in [0, *range(1 + gap, 1 + gap + frame_count)]:
        counter.add_frame(sequence_number, 0, 0.0)
    assert counter.get_recent_loss(now_s) == expected
