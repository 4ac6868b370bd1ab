"""Counts the frames that a camera published and the node never received."""

from __future__ import annotations

import threading
from collections import deque

import numpy as np

_WINDOW_S = 10.0
_MIN_LOST_FRAMES = 5
_MIN_LOST_FRACTION = 0.1
_INTERVAL_COUNT = 128
_PERIOD_UPDATE_S = 1.0
# Candidate periods as multiples of the shortest interval, which jitter shortens. The step resolves gaps of 100 periods.
_PERIOD_RATIOS = np.geomspace(0.8, 1.9, 400)
# Periodicity is the mean cosine of the intervals' phases.
_MIN_PERIODICITY = 0.4
# The minimum periodicity, in standard deviations of the periodicity of random intervals.
_MIN_SIGNIFICANCE = 4.5
# A coarse clock, a throttle or a doubled exposure gives intervals of up to two periods without any loss.
_MIN_LONGEST_GAP_PERIODS = 2.5
# A longer gap in the stamps is a pause or a clock jump.
_MAX_GAP_NS = 5 * 10**9


class FrameLossCounter:
    """Counts the lost frames of one publisher at a time in `lost_count`. Thread-safe."""

    def __init__(self) -> None:
        self.lost_count = 0
        self._lock = threading.Lock()
        self._previous_frame: tuple[int | None, int] | None = None
        self._intervals_ns: deque[int] = deque(maxlen=_INTERVAL_COUNT)
        self._period_ns = 0.0
        self._next_period_update_s = 0.0
        # For each received frame, its arrival time and the number of frames lost just before it.
        self._window: deque[tuple[float, int]] = deque()

    def reset_stream(self) -> None:
        """Discard the frame history after a change of publisher or subscription. `lost_count` is kept."""
        with self._lock:
            self._previous_frame = None
            self._intervals_ns.clear()
            self._period_ns = 0.0
            self._window.clear()

    def add_frame(self, sequence_number: int | None, stamp_ns: int, now_s: float) -> None:
        """Record a received frame and count the frames lost since the previous one.

        Args:
            sequence_number: The DDS publication sequence number. It is None before Iron, where the loss is estimated
                from gaps in the stamps.
            stamp_ns: The header stamp of the frame.
            now_s: The arrival time on the monotonic clock.
        """
        with self._lock:
            previous_frame = self._previous_frame
            self._previous_frame = (sequence_number, stamp_ns)
            if previous_frame is None:
                return
            previous_sequence_number, previous_stamp_ns = previous_frame
            if sequence_number is None or previous_sequence_number is None:
                lost_count = self._estimate_lost_count(stamp_ns - previous_stamp_ns, now_s)
            else:
                lost_count = max(sequence_number - previous_sequence_number - 1, 0)
            self.lost_count += lost_count
            self._window.append((now_s, lost_count))
            self._trim_window(now_s)

    def get_recent_loss(self, now_s: float) -> tuple[int, int] | None:
        """Return the lost and published frame counts in the 10 s before `now_s`, or None if the loss is negligible."""
        with self._lock:
            self._trim_window(now_s)
            lost_count = sum(count for _, count in self._window)
            published_count = lost_count + len(self._window)
        is_significant = lost_count >= max(_MIN_LOST_FRAMES, _MIN_LOST_FRACTION * published_count)
        return (lost_count, published_count) if is_significant else None

    def _trim_window(self, now_s: float) -> None:
        while self._window and self._window[0][0] < now_s - _WINDOW_S:
            self._window.popleft()

    def _estimate_lost_count(self, interval_ns: int, now_s: float) -> int:
        if not 0 < interval_ns <= _MAX_GAP_NS:
            return 0
        self._intervals_ns.append(interval_ns)
        if now_s >= self._next_period_update_s:
            self._period_ns = _estimate_period_ns(np.array(self._intervals_ns))
            self._next_period_update_s = now_s + _PERIOD_UPDATE_S
        return max(round(interval_ns / self._period_ns) - 1, 0) if self._period_ns else 0


def _estimate_period_ns(intervals_ns: np.ndarray) -> float:
    """Return the period of a free-running camera that loses frames, or 0 if the intervals do not show one."""
    if intervals_ns.max() < _MIN_LONGEST_GAP_PERIODS * intervals_ns.min():
        return 0.0
    periods_ns = intervals_ns.min() * _PERIOD_RATIOS
    periodicity = np.cos(2 * np.pi * intervals_ns / periods_ns[:, None]).mean(axis=1)
    period_ns = float(periods_ns[periodicity.argmax()])
    threshold = max(_MIN_PERIODICITY, _MIN_SIGNIFICANCE / (2 * len(intervals_ns)) ** 0.5)
    has_long_gap = intervals_ns.max() >= _MIN_LONGEST_GAP_PERIODS * period_ns
    return period_ns if has_long_gap and periodicity.max() >= threshold else 0.0
