"""Records outages of an image stream.

The last outage is retained, since a client on the far side of a failed link receives diagnostics only after recovery.
"""

from __future__ import annotations

from typing import NamedTuple


class _Outage(NamedTuple):
    end_time_s: float
    duration_s: float
    was_publisher_lost: bool


class OutageMonitor:
    """Counts the gaps between frames that exceed `stale_after_s`. All times are on the monotonic clock.

    Attributes:
        outage_count: The number of outages that have ended.
    """

    def __init__(self, stale_after_s: float) -> None:
        self._stale_after_s = stale_after_s
        self._last_frame_time_s: float | None = None
        self._was_publisher_lost = False
        self._last_outage: _Outage | None = None
        self.outage_count = 0

    def record_frame(self, now_s: float) -> None:
        """Record a frame received at `now_s`, which ends the current outage if there is one."""
        gap_s = self.get_time_since_frame_s(now_s)
        if gap_s > self._stale_after_s:
            self.outage_count += 1
            self._last_outage = _Outage(now_s, gap_s, self._was_publisher_lost)
        self._last_frame_time_s = now_s
        self._was_publisher_lost = False

    def record_publisher_loss(self) -> None:
        """Record that the topic has had no publisher at some time since the last frame."""
        self._was_publisher_lost = True

    def reset_stream(self) -> None:
        """Discard the time of the last frame, so that a period without a subscription is not counted as an outage."""
        self._last_frame_time_s = None

    def get_time_since_frame_s(self, now_s: float) -> float:
        """Return the seconds from the last frame to `now_s`, or 0 before the first frame."""
        last_frame_time_s = self._last_frame_time_s
        return 0.0 if last_frame_time_s is None else now_s - last_frame_time_s

    def describe_last_outage(self, now_s: float) -> str:
        """Return the duration, the age at `now_s` and the cause of the last outage, or "" if there has been none."""
        outage = self._last_outage
        if not outage:
            return ""
        cause = "the publisher disappeared" if outage.was_publisher_lost else "the publisher stayed"
        return f"No frame for {outage.duration_s:.0f} s, until {now_s - outage.end_time_s:.0f} s ago; {cause}."
