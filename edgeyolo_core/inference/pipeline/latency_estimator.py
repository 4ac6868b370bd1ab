"""Estimation of when the backend needs its next input, so that a live frame is pre-processed as late as possible."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from typing import Hashable

# An accelerator receives its next batch this long before its estimated completion. Receiving a frame from ROS holds the
# GIL for nearly as long, and the accelerator would be idle meanwhile.
_ENQUEUE_LEAD_TIME_S = 0.0015
# A wait for the output of at least this long shows that the inference was still running when the wait began.
_RELIABLE_WAIT_S = 0.001
_HISTORY_LENGTH = 8


class LatencyEstimator:
    """Estimates the end of the running inference from the lower quartile of recent durations.

    Durations are kept for each `key`, such as the batch shape. All times are those of `time.perf_counter`.

    Args:
        is_asynchronous: Whether the backend accepts the next batch while it computes the current one.
    """

    def __init__(self, is_asynchronous: bool) -> None:
        # Underestimate, because an overestimate leaves the backend idle. A CPU's latency varies more than a GPU's.
        self._safety_factor = 0.97 if is_asynchronous else 0.9
        self._enqueue_lead_time_s = _ENQUEUE_LEAD_TIME_S if is_asynchronous else 0.0
        # The initial zero keeps the slow first inferences from determining the estimate.
        self._durations_s: dict[Hashable, deque[float]] = defaultdict(lambda: deque([0.0], maxlen=_HISTORY_LENGTH))
        self._end_time = 0.0
        self._input_due_time = 0.0
        self._idle_condition = threading.Condition()
        self._waiter_count = 0

    @property
    def remaining_s(self) -> float:
        """A low estimate of the seconds until the running inference ends. It is negative once that time has passed."""
        return self._end_time - time.perf_counter()

    def record_start(self, key: Hashable, now: float, is_queued: bool = False) -> None:
        """Update the estimate for a batch that starts at `now`, or after the running batch if it `is_queued`.

        `key` selects the duration history, and `now` is in seconds of `time.perf_counter`.
        """
        durations_s = sorted(self._durations_s[key])
        start_time = max(now, self._end_time) if is_queued else now
        self._end_time = start_time + self._safety_factor * durations_s[len(durations_s) // 4]
        self._input_due_time = self._end_time - self._enqueue_lead_time_s

    def record_duration(self, key: Hashable, duration_s: float, wait_s: float) -> None:
        """Record that a batch with `key` took `duration_s` seconds, and blocked the caller for the last `wait_s`."""
        # An output that was ready immediately may have been ready for long, so an overestimate would reinforce itself.
        reliability = min(1.0, wait_s / _RELIABLE_WAIT_S) if self._enqueue_lead_time_s else 1.0
        self._durations_s[key].append(duration_s * (1 + reliability) / 2)

    def record_idle(self) -> None:
        """Record that no inference is running, and wake all waiters."""
        self._input_due_time = 0.0
        # A waiter is counted before it reads `_input_due_time` under the lock, so no wakeup is lost.
        if self._waiter_count:
            with self._idle_condition:
                self._idle_condition.notify_all()

    def wait_until_preprocess_due(self, preprocess_s: float) -> None:
        """Block until pre-processing that takes `preprocess_s` must start.

        The margin covers a wait for the GIL. If the frame were late, the backend would run the previous frame.
        """
        self._wait_until_due(2 * preprocess_s + self._enqueue_lead_time_s)

    def wait_until_input_due(self) -> None:
        """Block until the backend needs its next input."""
        self._wait_until_due(0.0)

    def _wait_until_due(self, lead_time_s: float) -> None:
        if self._input_due_time - lead_time_s <= time.perf_counter():
            return
        with self._idle_condition:
            self._waiter_count += 1
            while (timeout_s := self._input_due_time - lead_time_s - time.perf_counter()) > 0:
                self._idle_condition.wait(timeout_s)
            self._waiter_count -= 1
