"""Estimates the offset and heading of the pose's frame from pairs of a position and a GPS fix.

Horizontal vectors are complex numbers, x + iy, so a rotation is a product.
"""

from __future__ import annotations

import cmath
import math
from collections import deque

import numpy as np

from edgeyolo_core.localization.georeference import Georeference
from edgeyolo_core.localization.pose import Pose

# The offset follows the drift of odometry with this time constant.
_OFFSET_TIME_CONSTANT_S = 10.0
# The heading takes one sample per step and forgets by sample, so a parked robot keeps it.
_HEADING_STEP_M = 1.0
_HEADING_SAMPLE_COUNT = 300
_HEADING_SIGNIFICANCE = 3.0
_MAX_HEADING_STD_RAD = math.radians(20)
_RECENT_PAIR_COUNT = 5
_ODOMETRY_DRIFT_FRACTION = 0.05


class FrameAlignment:
    """Aligns the world frame with an ENU frame. `position_std_m` is the error of a position in the world frame.

    If `assumes_east` is true, the world frame's x axis points east until the track contradicts that.

    Attributes:
        time_s: The stamp of the last pair.
        has_heading: Whether the heading is assumed, or the track has been long enough to estimate it.
    """

    def __init__(self, position_std_m: float, assumes_east: bool) -> None:
        self._assumes_east = assumes_east
        self._position_std_m = position_std_m
        self.has_heading = assumes_east
        self._heading_count = 0
        self._cross_covariance = 0j
        self._position_variance = 0.0
        self.reset_offset()

    def reset_offset(self) -> None:
        """Discard the offset between the frames, and keep the heading."""
        self.time_s = -math.inf
        self._weight = 0.0
        self._mean_position = np.zeros(3)
        self._mean_enu = np.zeros(3)
        self._mean_covariance = np.zeros((2, 2))
        self._recent_pairs: deque[np.ndarray] = deque(maxlen=_RECENT_PAIR_COUNT)

    @property
    def fix_std_m(self) -> float:
        """The recent fixes' standard deviation along the less accurate axis."""
        return math.sqrt(self._mean_covariance.diagonal().max())

    def add_pair(self, time_s: float, position: np.ndarray, enu: np.ndarray, covariance: np.ndarray) -> None:
        """Add the world `position` and the fix `enu` at `time_s`. The fix has the 2x2 `covariance`."""
        self._weight = self._weight * math.exp(min(self.time_s - time_s, 0) / _OFFSET_TIME_CONSTANT_S) + 1
        self.time_s = time_s
        self._mean_position += (position - self._mean_position) / self._weight
        self._mean_enu += (enu - self._mean_enu) / self._weight
        self._mean_covariance += (covariance - self._mean_covariance) / self._weight
        pair = np.array([complex(*position[:2]), complex(*enu[:2])])
        if not self._recent_pairs:
            self._heading_means = self._last_heading_pair = pair
        elif abs(pair[0] - self._last_heading_pair[0]) >= _HEADING_STEP_M:
            self._update_heading(pair)
        self._recent_pairs.append(pair)

    def measure_residual(self, position: np.ndarray, enu: np.ndarray) -> tuple[float, float]:
        """Return the distance of the fix `enu` from its prediction for `position`, and the prediction's tolerance."""
        mean_position, mean_enu = np.mean(self._recent_pairs, 0)
        displacement = complex(*position[:2]) - mean_position
        predicted = mean_enu + displacement * cmath.exp(1j * cmath.phase(self._cross_covariance))
        # An arbitrary heading moves the prediction by at most twice the displacement.
        tolerance_fraction = min(self._get_heading_std_rad() + _ODOMETRY_DRIFT_FRACTION, 2)
        return abs(complex(*enu[:2]) - predicted), tolerance_fraction * abs(displacement)

    def create_georeference(self, origin: tuple[float, float, float], has_altitude: bool) -> Georeference:
        """Return the current estimate. `origin` and `has_altitude` describe the ENU frame of the fixes."""
        heading, heading_std_rad = cmath.phase(self._cross_covariance), self._get_heading_std_rad()
        if self._assumes_east:
            heading = heading_std_rad = 0.0
        rotation = Pose.from_heading(heading).rotation
        pose = Pose(self._mean_enu - rotation @ self._mean_position, rotation)
        pivot_xy = self._mean_position[:2].copy()
        return Georeference(origin, pose, has_altitude, self._mean_covariance.copy(), pivot_xy, heading_std_rad)

    def _update_heading(self, pair: np.ndarray) -> None:
        """Update the running moments of the orthogonal Procrustes problem."""
        self._heading_count = min(self._heading_count + 1, _HEADING_SAMPLE_COUNT)
        fraction = 1 / (self._heading_count + 1)
        deviations = pair - self._heading_means
        self._heading_means = self._heading_means + fraction * deviations
        self._last_heading_pair = pair
        variance, cross_covariance = fraction * deviations * deviations[0].conjugate()
        self._position_variance = (1 - fraction) * (self._position_variance + variance.real)
        self._cross_covariance = (1 - fraction) * (self._cross_covariance + cross_covariance)
        if abs(cmath.phase(self._cross_covariance)) >= _HEADING_SIGNIFICANCE * self._get_heading_std_rad():
            self._assumes_east = False
        # A later track in a small area does not determine the heading again, but neither does it invalidate it.
        self.has_heading |= self._get_heading_std_rad() <= _MAX_HEADING_STD_RAD

    def _get_heading_std_rad(self) -> float:
        # GPS errors are correlated over minutes, so the sample count does not reduce this.
        error_m = math.hypot(self.fix_std_m, self._position_std_m)
        return error_m / math.sqrt(self._position_variance) if self._position_variance else math.inf
