"""Validates GPS fixes against the pose, and maintains the georeference of the pose's frame."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, Callable

import numpy as np
import pymap3d

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.localization.frame_alignment import FrameAlignment
from edgeyolo_core.localization.georeference import Georeference
from edgeyolo_core.localization.sample_buffer import is_backward_jump
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.localization.time_synchronization import get_stamp_s

_MAX_PENDING_FIXES = 1000
# For a fix without a covariance: a receiver without corrections.
_DEFAULT_FIX_STD_M = 2.0
_JUMP_SIGNIFICANCE = 4.0
_MAX_ACCELERATION_M_S2 = 10.0


class _PoseJumpDetector:
    """Detects discontinuities of the pose. An autopilot's pose follows a GPS jump, so it still agrees with the fix."""

    def __init__(self, settings: GroundSettings) -> None:
        self._settings = settings
        self._time_s = self._jump_time_s = -math.inf
        self._xy = self._jump = 0j
        self._velocity: complex | None = None

    def measure_jump_m(self, time_s: float, position: np.ndarray) -> float:
        """Add `position` at `time_s`, and return the length of the jump that is in effect, or 0."""
        xy = complex(*position[:2])
        interval_s = time_s - self._time_s
        if time_s - self._jump_time_s > self._settings.jump_timeout_s:
            self._jump = 0j
        if 0 < interval_s < math.inf:
            step = xy - self._xy
            max_speed = math.inf if self._velocity is None else abs(self._velocity)
            if abs(step) > (max_speed + _MAX_ACCELERATION_M_S2 * interval_s) * interval_s + self._settings.max_jump_m:
                self._jump += step - (self._velocity or 0) * interval_s
                self._jump_time_s = time_s
            else:
                self._velocity = step / interval_s
        if interval_s > 0:
            self._time_s, self._xy = time_s, xy
        return abs(self._jump) if abs(self._jump) > self._settings.max_jump_m else 0.0


class FixMonitor:
    """Pairs each NavSatFix on `topic` with the world position that `get_position` returns for its header."""

    def __init__(self, settings: GroundSettings, topic: str, get_position: Callable[[Any], np.ndarray]) -> None:
        self._settings = settings
        self._topic = topic
        self._get_position = get_position
        self._pending: deque[Any] = deque(maxlen=_MAX_PENDING_FIXES)
        self.reset(settings.world_frame)

    def reset(self, frame_id: str) -> None:
        """Discard the georeference, and start that of the world frame `frame_id`."""
        self._frame_id = frame_id
        heading = self._settings.world_heading
        # REP 105 aligns only `map` with east. An odometry frame has the heading at which the robot started.
        assumes_east = heading == "east" or (heading == "auto" and frame_id.rpartition("/")[2] == "map")
        self._alignment = FrameAlignment(self._settings.position_std_m, assumes_east)
        self._origin: tuple[float, float, float] | None = None
        self._has_altitude = False
        self._image_time_s = self._fix_time_s = -math.inf
        self._fix_error = ""
        self._is_jumped = False
        # The higher of the two rates gives the more sensitive test.
        self._fix_jump_detector = _PoseJumpDetector(self._settings)
        self._image_jump_detector = _PoseJumpDetector(self._settings)

    def add_fix(self, message: Any) -> None:
        """Queue `message` until an image with a later stamp shows that its pose has arrived."""
        if self._pending and is_backward_jump(get_stamp_s(self._pending[-1].header), get_stamp_s(message.header)):
            self._pending.clear()
        self._pending.append(message)

    def get_georeference(self, time_s: float, camera_position: np.ndarray) -> Georeference:
        """Return the georeference for the image at `time_s`, taken at `camera_position`. Call this in stamp order.

        Raises:
            BadFrame: There is no fix, or the last one is stale, has no lock, or has jumped; or the heading is unknown.
        """
        if is_backward_jump(self._image_time_s, time_s):
            self.reset(self._frame_id)
        self._image_time_s = time_s
        while self._pending and get_stamp_s(self._pending[0].header) <= time_s:
            message = self._pending.popleft()
            self._fix_time_s = get_stamp_s(message.header)
            try:
                self._process_fix(message)
                self._fix_error = ""
            except BadFrame as error:
                self._fix_error = str(error)
        # Without a fix, a discontinuity is still recorded.
        jump_m = self._image_jump_detector.measure_jump_m(time_s, camera_position)
        self._check_fix_age(time_s)
        if self._fix_error or self._origin is None:
            raise BadFrame(self._fix_error)
        if jump_m:
            raise self._create_jump_error(f"the pose has jumped by {jump_m:.1f} m")
        if not self._alignment.has_heading:
            raise BadFrame(
                f"The heading of the frame {self._frame_id!r} is unknown until the vehicle has moved about 5 to 20 m. "
                "If its x axis points east, set world_heading to east."
            )
        return self._alignment.create_georeference(self._origin, self._has_altitude)

    def _check_fix_age(self, time_s: float) -> None:
        age_s = time_s - self._fix_time_s
        if age_s <= self._settings.max_fix_age_s:
            return
        hint = "Check that its publisher is running and uses the same clock."
        if age_s < math.inf:
            raise BadFrame(f"The last fix on {self._topic} is stale: {age_s:.1f} s older than the image. {hint}")
        if self._pending:
            offset_s = get_stamp_s(self._pending[0].header) - time_s
            raise BadFrame(f"The earliest fix on {self._topic} is {offset_s:.1f} s newer than the image. {hint}")
        raise BadFrame(f"No fix has been received on {self._topic}. Remap `fix`.")

    def _process_fix(self, message: Any) -> None:
        latitude, longitude, status = message.latitude, message.longitude, message.status.status
        # Receivers without a lock also report 0, 0 or NaN.
        if status < 0 or not (abs(latitude) <= 90 and abs(longitude) <= 360 and (latitude or longitude)):
            raise BadFrame(
                f"The fix on {self._topic} has no lock: status {status}, latitude {latitude:g}, longitude "
                f"{longitude:g}. Wait for the receiver to acquire satellites."
            )
        try:
            position = self._get_position(message.header)
        except BadFrame as error:
            raise BadFrame(f"No pose matches the stamp of the fix on {self._topic}. {error}") from error
        time_s = self._fix_time_s
        has_altitude = math.isfinite(message.altitude)
        if self._origin is None or has_altitude > self._has_altitude:
            # A new origin shifts all ENU coordinates.
            self._alignment.reset_offset()
            self._origin = (latitude, longitude, message.altitude if has_altitude else 0.0)
            self._has_altitude = has_altitude
        if has_altitude:
            altitude = message.altitude
        else:
            georeference = self._alignment.create_georeference(self._origin, False)
            altitude = self._origin[2] + georeference.pose.position[2] + position[2]
        enu = np.array(pymap3d.geodetic2enu(latitude, longitude, altitude, *self._origin), float)
        if jump_m := self._fix_jump_detector.measure_jump_m(time_s, position):
            raise self._create_jump_error(f"the pose has jumped by {jump_m:.1f} m")
        if time_s - self._alignment.time_s > self._settings.jump_timeout_s:
            self._alignment.reset_offset()
        else:
            self._check_residual(position, enu)
        self._is_jumped = False
        self._alignment.add_pair(time_s, position, enu, _read_covariance(message))

    def _check_residual(self, position: np.ndarray, enu: np.ndarray) -> None:
        residual_m, tolerance_m = self._alignment.measure_residual(position, enu)
        max_residual_m = max(self._settings.max_jump_m, _JUMP_SIGNIFICANCE * self._alignment.fix_std_m)
        # The tolerance grows with the distance from the last accepted fix, and must not end a jump.
        if residual_m > max_residual_m + (0 if self._is_jumped else tolerance_m):
            self._is_jumped = True
            raise self._create_jump_error(f"the fix on {self._topic} is {residual_m:.1f} m from the pose")

    def _create_jump_error(self, cause: str) -> BadFrame:
        return BadFrame(
            f"GPS jump: {cause}. Geographic positions resume when it returns, or after jump_timeout_s, "
            f"{self._settings.jump_timeout_s:g} s."
        )


def _read_covariance(message: Any) -> np.ndarray:
    """Return the east-north covariance of the NavSatFix `message`, or the default if it is unknown or invalid."""
    covariance = np.array(message.position_covariance, float).reshape(3, 3)[:2, :2]
    is_valid = np.isfinite(covariance).all() and covariance[0, 0] > 0 and np.linalg.det(covariance) > 0
    return covariance if message.position_covariance_type and is_valid else _DEFAULT_FIX_STD_M**2 * np.eye(2)
