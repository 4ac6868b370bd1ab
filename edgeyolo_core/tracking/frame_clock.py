"""A monotonic clock from frame stamps that may repeat, arrive out of order or jump."""

from __future__ import annotations

import math

# The time that is assumed to pass for a frame whose stamp does not advance.
_ASSUMED_PERIOD_S = 1 / 25
_MIN_REORDER_WINDOW_S = 2 * _ASSUMED_PERIOD_S


class FrameClock:
    """Converts frame stamps to non-negative time steps. A gap above `max_gap_s` seconds is a discontinuity.

    Attributes:
        time_s: The current time in seconds, which decreases only at a discontinuity.
    """

    def __init__(self, max_gap_s: float) -> None:
        self._max_gap_s = max_gap_s
        self._reset_to(-math.inf)

    def _reset_to(self, stamp_s: float) -> None:
        self.time_s = stamp_s
        self._newest_stamp_s = stamp_s
        self._reorder_window_s = _MIN_REORDER_WINDOW_S
        self._assumed_s = 0.0

    def advance_to(self, stamp_s: float, frame_count: int = 1) -> float | None:
        """Update `time_s` for the frame at `stamp_s`. Return the elapsed seconds, or None at a discontinuity.

        A discontinuity is a gap above `max_gap_s`, or a step back that reordering cannot explain: a reordered frame is
        still later than the frame before the newest. If the stamp does not advance, `frame_count` frame periods elapse.
        """
        step_s = stamp_s - self._newest_stamp_s
        if not -self._reorder_window_s < step_s <= self._max_gap_s:
            self._reset_to(stamp_s)
            return None
        if step_s > 0:
            # The step includes the time that was assumed for the frames in between.
            elapsed_s = max(step_s - self._assumed_s, 0.0)
            self._assumed_s = 0.0
            self._newest_stamp_s = stamp_s
            self._reorder_window_s = max(step_s, _MIN_REORDER_WINDOW_S)
        else:
            elapsed_s = frame_count * _ASSUMED_PERIOD_S
            self._assumed_s += elapsed_s
        self.time_s += elapsed_s
        return elapsed_s
