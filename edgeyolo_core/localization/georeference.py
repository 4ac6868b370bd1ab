"""Converts between a z-up world frame and WGS 84."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pymap3d

from edgeyolo_core.localization.pose import Pose


@dataclass(frozen=True, eq=False)
class Georeference:
    """The pose of a world frame in an east-north-up (ENU) tangent frame of WGS 84, with its uncertainty.

    Attributes:
        origin: The latitude and longitude in degrees, and the ellipsoidal altitude in meters, of the ENU frame.
        pose: The world frame in the ENU frame.
        has_altitude: Whether the fixes have an altitude.
        covariance: The 2x2 east-north covariance of the point `pivot_xy`.
        pivot_xy: The point of the world frame at which the fixes were averaged.
        heading_std_rad: The standard deviation of the rotation about `pivot_xy`, or 0 if that is assumed to be 0.
    """

    origin: tuple[float, float, float]
    pose: Pose
    has_altitude: bool
    covariance: np.ndarray
    pivot_xy: np.ndarray
    heading_std_rad: float

    def convert_to_geodetic(self, points: np.ndarray) -> np.ndarray:
        """Convert (n, 3) world `points` to latitude, longitude and ellipsoidal altitude, which is NaN if unknown."""
        geodetic = np.column_stack(pymap3d.enu2geodetic(*self.pose.transform_points(points).T, *self.origin))
        if not self.has_altitude:
            geodetic[:, 2] = math.nan
        return geodetic

    def convert_from_geodetic(self, geodetic: np.ndarray) -> np.ndarray:
        """Convert (n, 3) `geodetic` coordinates to world points. An unknown altitude is that of the world's origin."""
        latitudes, longitudes, altitudes = np.transpose(geodetic)
        is_known = np.isfinite(altitudes) & self.has_altitude
        altitudes = np.where(is_known, altitudes, self.origin[2] + self.pose.position[2])
        enu = np.column_stack(pymap3d.geodetic2enu(latitudes, longitudes, altitudes, *self.origin))
        return (enu - self.pose.position) @ self.pose.rotation

    def convert_covariance(self, points: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Return the (n, 2, 2) east-north covariance of world `points` with `covariance`, including the GPS error.

        That error is common to all frames, so convert after any averaging.
        """
        tangents = (points[:, :2] - self.pivot_xy)[:, ::-1] * (-self.heading_std_rad, self.heading_std_rad)
        rotation = self.pose.rotation[:2, :2]
        world_covariance = covariance[:, :2, :2] + tangents[:, :, None] * tangents[:, None]
        return rotation @ world_covariance @ rotation.T + self.covariance
