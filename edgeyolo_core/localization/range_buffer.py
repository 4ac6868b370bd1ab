"""Estimates the height of the ground from a downward rangefinder."""

from __future__ import annotations

import math
import statistics
from contextlib import suppress
from typing import Any, Callable, Tuple

import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.localization.pose_buffers import BUFFER_DURATION_S, MAX_BUFFERED_SAMPLES
from edgeyolo_core.localization.sample_buffer import SampleBuffer
from edgeyolo_core.localization.time_synchronization import MessagePending, get_stamp_s, select_nearest_sample

# The median of the readings at these ages rejects a vehicle that passes under the beam.
_MEDIAN_AGES_S = (0.5, 1.0, 1.5, 2.0)
_MAX_BEAM_TILT_DEG = 60.0
_RATE_HINT = "If its rate is too low, increase it, or increase max_pose_gap_s."

# From a reading's header and `may_wait` to the beam's origin and unit direction in the world frame.
BeamLookup = Callable[[Any, bool], Tuple[np.ndarray, np.ndarray]]


class RangeBuffer:
    """Buffers the valid readings on `topic`. One is stale if it is more than `max_age_s` from the image's stamp."""

    def __init__(self, topic: str, max_age_s: float, get_beam: BeamLookup) -> None:
        self._topic = topic
        self._max_age_s = max_age_s
        self._get_beam = get_beam
        self._buffer: SampleBuffer[tuple[Any, float]] = SampleBuffer(BUFFER_DURATION_S, MAX_BUFFERED_SAMPLES)
        self._invalid_readings: SampleBuffer[str] = SampleBuffer(BUFFER_DURATION_S, MAX_BUFFERED_SAMPLES)

    def add_range(self, message: Any) -> None:
        """Store `message`, a sensor_msgs/Range. A `max_range` of 0 is no limit."""
        time_s = get_stamp_s(message.header)
        range_m = float(message.range)
        if 0 < range_m < math.inf and message.min_range <= range_m <= (message.max_range or math.inf):
            self._buffer.add_sample(time_s, (message.header, range_m))
        else:
            limits = f"{message.min_range:g} to {message.max_range:g} m"
            self._invalid_readings.add_sample(time_s, f"{range_m:g} m, outside the sensor's limits of {limits}")

    def get_ground_z(self, image_header: Any, may_wait: bool) -> float:
        """Return the z coordinate of the ground at the stamp of `image_header`.

        Raises:
            MessagePending: `may_wait` is true, and a matching reading or its pose may still arrive.
            BadFrame: The readings are missing, stale or out of range, or the beam does not point down.
        """
        time_s = get_stamp_s(image_header)
        invalid_readings = self._invalid_readings.find_neighbors(time_s)
        if invalid_readings and abs(invalid_readings[0][0]) <= self._max_age_s and not self._has_reading(time_s):
            raise BadFrame(
                f"The range on {self._topic} is {invalid_readings[0][1]}. Stay within them, or disconnect `range` and "
                "set ground_z_m."
            )
        heights = [self._measure_ground_z(time_s, may_wait)]
        for age_s in _MEDIAN_AGES_S:
            with suppress(BadFrame):
                heights.append(self._measure_ground_z(time_s - age_s, may_wait=False))
        return statistics.median(heights)

    def _has_reading(self, time_s: float) -> bool:
        return any(abs(offset_s) <= self._max_age_s for offset_s, _ in self._buffer.find_neighbors(time_s))

    def _measure_ground_z(self, time_s: float, may_wait: bool) -> float:
        neighbors = self._buffer.find_neighbors(time_s)
        if may_wait and not neighbors:
            raise MessagePending
        description = f"range reading on {self._topic}"
        header, range_m = select_nearest_sample(neighbors, may_wait, self._max_age_s, description, _RATE_HINT)
        origin, direction = self._get_beam(header, may_wait)
        tilt_deg = math.degrees(math.acos(np.clip(-direction[2], -1, 1)))
        if tilt_deg > _MAX_BEAM_TILT_DEG:
            raise BadFrame(
                f"The beam of {self._topic} is {tilt_deg:.0f} degrees from straight down, but must be within "
                f"{_MAX_BEAM_TILT_DEG:g}. With TF, the beam is the x axis of the frame {header.frame_id!r}."
            )
        return float(origin[2] + range_m * direction[2])
