"""Convert a stream's timestamps to capture times on this computer's clock."""

from __future__ import annotations

import math
from collections import deque

# A camera's clock is taken to be synchronized if the transport delay that it implies is within these limits.
_MIN_DELAY_S = -0.005
_MAX_DELAY_S = 1.0
# Short enough to follow the drift between the two clocks, and long enough to contain a frame that was not delayed.
_WINDOW_S = 5.0


class CaptureClock:
    """Estimates the capture times of one connection's frames, which must be given in display order.

    Most cameras' clocks are not set, so a timestamp is used as it is only if it is shortly before the frame's arrival.
    Otherwise the timestamps are shifted so that the least delayed recent frame has its arrival time. That keeps the
    camera's frame intervals and removes the network's jitter, but not the constant part of the delay.
    """

    def __init__(self) -> None:
        # Arrival times and their offsets from the timestamps. Both ascend, so the first has the minimum offset.
        self._offsets: deque[tuple[float, float]] = deque()
        self._previous_timestamp_s = -math.inf

    def estimate_delay(self, timestamp_s: float, arrival_time_s: float, unix_offset_s: float) -> float:
        """Return the seconds from a frame's capture to its arrival.

        Args:
            timestamp_s: The stream's timestamp, as Unix time or from any other origin.
            arrival_time_s: The value of `time.monotonic()` at its arrival.
            unix_offset_s: `time.time() - time.monotonic()`.
        """
        if timestamp_s <= self._previous_timestamp_s:
            self._offsets.clear()
        self._previous_timestamp_s = timestamp_s
        offset_s = arrival_time_s - timestamp_s
        while self._offsets and self._offsets[-1][1] >= offset_s:
            self._offsets.pop()
        self._offsets.append((arrival_time_s, offset_s))
        while self._offsets[0][0] < arrival_time_s - _WINDOW_S:
            self._offsets.popleft()
        min_offset_s = self._offsets[0][1]
        if _MIN_DELAY_S <= min_offset_s + unix_offset_s <= _MAX_DELAY_S:
            return max(offset_s + unix_offset_s, 0.0)
        return offset_s - min_offset_s
