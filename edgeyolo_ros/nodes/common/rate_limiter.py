"""Limits the rate of a stream of frames by skipping frames."""

from __future__ import annotations

import math

# The fraction of a period by which a frame may be early. Without it, jitter would halve a stream at exactly the limit.
_JITTER_TOLERANCE = 0.25


class RateLimiter:
    """Accepts frames at an average rate of at most `rate_hz`. A rate of 0 accepts every frame."""

    def __init__(self, rate_hz: float) -> None:
        self._period_s = 0.0
        self._next_time_s = -math.inf
        self.set_rate(rate_hz)

    def set_rate(self, rate_hz: float) -> None:
        """Set the limit. A changed `rate_hz` accepts the next frame, and an unchanged one keeps the schedule."""
        period_s = 1 / rate_hz if rate_hz else 0.0
        if period_s != self._period_s:
            self._period_s = period_s
            self._next_time_s = -math.inf

    def try_acquire(self, now_s: float) -> bool:
        """Return whether a frame at the time `now_s` is within the limit, and advance the schedule if it is."""
        if now_s < self._next_time_s - _JITTER_TOLERANCE * self._period_s:
            return False
        if now_s - self._next_time_s < self._period_s:
            # Advance from the scheduled time, so that delays do not accumulate.
            self._next_time_s += self._period_s
        else:
            # Restart the schedule, so that no burst follows a pause.
            self._next_time_s = now_s + self._period_s
        return True
