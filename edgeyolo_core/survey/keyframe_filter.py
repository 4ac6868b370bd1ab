"""Separates a detector's keyframes from its carried frames, which are no independent evidence for the map."""

from __future__ import annotations

from typing import Sequence


class KeyframeFilter:
    """Classifies one detector's frames in order.

    Only a box has the mark of a carried frame. So an empty frame is classified by the keyframe interval that the latest
    frames with boxes had. Otherwise one missed detection would count as `detect_interval` misses.
    """

    def __init__(self) -> None:
        self._interval = 1
        self._frames_since_keyframe = 0

    def accept_frame(self, flow_variances: Sequence[float]) -> bool:
        """Return whether the next frame, whose boxes have `flow_variances`, is a keyframe."""
        self._frames_since_keyframe += 1
        if any(flow_variances):
            self._interval = self._frames_since_keyframe + 1
            return False
        if flow_variances:
            self._interval = self._frames_since_keyframe
        elif self._frames_since_keyframe < self._interval:
            return False
        self._frames_since_keyframe = 0
        return True
