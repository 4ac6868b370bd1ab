"""Detects, from the stamps of a video's frames, the packet losses that its slice headers cannot show."""

from __future__ import annotations

import statistics
from collections import deque

# The shortest period of H.264's frame_num and H.265's picture order count.
_COUNTER_PERIOD = 16
_STEP_HISTORY_LENGTH = 15
# A stream without a second key frame after this many frames may never have one, so it could not recover.
_MAX_FIRST_INTERVAL = 120
# Until the key frame interval is known, a shorter gap is assumed to be jitter.
_MIN_FIRST_GAP_FRAME_COUNT = 4


class StampGapDetector:
    """Finds the gaps after which the frame counter of the slice headers can appear to be continuous.

    That counter wraps around, and restarts at each key frame. A pause of the camera gives the same gap, so such a gap
    is ambiguous, unless it replaces a key frame in a stream whose key frame interval is constant.

    Args:
        is_ambiguous_gap_loss: Whether an ambiguous gap counts as a loss.

    Attributes:
        has_loss: Whether the last frame may depend on a lost one.
        ambiguous_gap_count: The number of ambiguous gaps so far.
    """

    def __init__(self, is_ambiguous_gap_loss: bool) -> None:
        self.has_loss = False
        self.ambiguous_gap_count = 0
        self._is_ambiguous_gap_loss = is_ambiguous_gap_loss
        self._previous_stamp_ns = 0
        self._previous_packet_index = 0
        self._has_b_frames = False
        self._steps_ns: deque[int] = deque(maxlen=_STEP_HISTORY_LENGTH)
        self._frames_since_key_frame = 0
        self._is_interval_complete = False
        self._key_frame_intervals: deque[int] = deque(maxlen=_STEP_HISTORY_LENGTH)

    def reset_stream(self) -> None:
        """Record that the decoder restarts, so that the frames that it skips are not a gap."""
        self.has_loss = self._is_interval_complete = False
        self._previous_stamp_ns = self._frames_since_key_frame = 0

    def add_frame(self, stamp_ns: int, packet_index: int, is_key_frame: bool) -> None:
        """Record the next frame in display order, and update `has_loss`.

        `stamp_ns` is 0 if it is unknown, and `packet_index` is the frame's index in decoding order.
        """
        self._has_b_frames |= packet_index < self._previous_packet_index
        self._previous_packet_index = packet_index
        missing_count = self._count_missing_frames(stamp_ns)
        if is_key_frame:
            if self._is_interval_complete:
                self._key_frame_intervals.append(self._frames_since_key_frame)
            self.has_loss, self._is_interval_complete, self._frames_since_key_frame = False, True, 1
            return
        if missing_count > 0:
            self._classify_gap(missing_count)
        self._frames_since_key_frame += 1
        if not self._key_frame_intervals and self._frames_since_key_frame > _MAX_FIRST_INTERVAL:
            self.has_loss = False

    def _classify_gap(self, missing_count: int) -> None:
        intervals = self._key_frame_intervals
        interval = max(intervals, default=0)
        if not interval:
            min_count = _MIN_FIRST_GAP_FRAME_COUNT
        elif self._frames_since_key_frame + missing_count > interval:
            # A key frame was due in the gap. B-frames do not all advance the counter.
            min_count = 1 if self._has_b_frames else (interval % _COUNTER_PERIOD or _COUNTER_PERIOD)
        else:
            min_count = _COUNTER_PERIOD
        if missing_count >= min_count:
            is_key_frame_lost = len(intervals) > 1 and min(intervals) == interval == self._frames_since_key_frame
            self.ambiguous_gap_count += not is_key_frame_lost
            self.has_loss |= is_key_frame_lost or self._is_ambiguous_gap_loss

    def _count_missing_frames(self, stamp_ns: int) -> int:
        step_ns = abs(stamp_ns - self._previous_stamp_ns) if stamp_ns and self._previous_stamp_ns else 0
        self._previous_stamp_ns = stamp_ns
        if not step_ns:
            return 0
        self._steps_ns.append(step_ns)
        return round(step_ns / statistics.median_low(self._steps_ns)) - 1
