"""Selection of the frames on which the network runs, for a `detect_interval` above 1."""

from __future__ import annotations

import cv2
import numpy as np

from edgeyolo_core.inference.pipeline.job import Job

_MAX_CARRY_S = 1.0
# So coarse that the motion of a camera or an object changes little of it.
_THUMBNAIL_WH = (16, 12)
# In gray levels. Unrelated images differ by about 1.4 times their contrast, which is their mean absolute deviation.
_SCENE_CUT_CONTRAST_RATIO = 0.8
_SCENE_CUT_MARGIN = 4.0


def can_carry_boxes(keyframe_time_s: float, keyframe_segment: int, job: Job) -> bool:
    """Return whether `job` can take the boxes of the keyframe at `keyframe_time_s` in `keyframe_segment`."""
    return job.segment == keyframe_segment and job.time_s - keyframe_time_s < _MAX_CARRY_S


class KeyframeSelector:
    """Selects every `interval`th frame of one camera, and each frame into which boxes cannot be carried."""

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._frame_wh = (0, 0)
        self._time_s = 0.0
        self._thumbnail = np.zeros(_THUMBNAIL_WH[::-1], np.float32)
        self._segment = 0
        self._keyframe_segment = 0
        self._keyframe_time_s = 0.0
        self._carried_count = 0

    def assign_segment(self, job: Job) -> None:
        """Set `job.segment`. A change of the frame size, a step back in time and a scene cut each start a new one."""
        # Two steps, because INTER_AREA is fast only for integer factors.
        samples = cv2.resize(job.gray, (8 * _THUMBNAIL_WH[0], 8 * _THUMBNAIL_WH[1]))
        thumbnail = cv2.resize(samples, _THUMBNAIL_WH, interpolation=cv2.INTER_AREA).astype(np.float32)
        if job.image.size_wh != self._frame_wh or job.time_s < self._time_s or self._is_scene_cut(thumbnail):
            self._segment += 1
        self._frame_wh, self._time_s, self._thumbnail = job.image.size_wh, job.time_s, thumbnail
        job.segment = self._segment

    def is_keyframe_due(self, job: Job) -> bool:
        """Return whether the network must run on `job`, which has its segment."""
        is_interval_over = self._carried_count + 1 >= self._interval
        return is_interval_over or not can_carry_boxes(self._keyframe_time_s, self._keyframe_segment, job)

    def record_job(self, job: Job) -> None:
        """Count `job` as a keyframe or a carried frame. A bad frame is not recorded, so the next takes its turn."""
        if job.is_keyframe:
            self._keyframe_time_s, self._keyframe_segment, self._carried_count = job.time_s, job.segment, 0
        else:
            self._carried_count += 1

    def _is_scene_cut(self, thumbnail: np.ndarray) -> bool:
        contrast = np.abs(thumbnail - thumbnail.mean()).mean()
        difference = np.abs(thumbnail - self._thumbnail).mean()
        return bool(difference > _SCENE_CUT_CONTRAST_RATIO * contrast + _SCENE_CUT_MARGIN)
