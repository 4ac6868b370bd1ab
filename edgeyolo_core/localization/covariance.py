"""The error model: box edge noise, and the first-order propagation of pose errors to ground positions."""

from __future__ import annotations

import math

import numpy as np

from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.settings import GroundSettings

_MIN_EDGE_STD_PX = 1.0


def compute_edge_std_rad(
    extents_rad: np.ndarray, camera: CameraModel, box_std_fraction: float, flow_variances: np.ndarray | float
) -> np.ndarray:
    """Return the standard deviation of the edges that bound the (n, k) angular box extents `extents_rad`.

    `flow_variances` is the variance that optical flow has added to each box's center, in square pixels.
    """
    # The center is the mean of two edges, which are treated as independent.
    variances_px = _MIN_EDGE_STD_PX**2 + 2 * np.reshape(flow_variances, (-1, 1))
    return np.sqrt((box_std_fraction * extents_rad) ** 2 + variances_px / camera.matrix[0, 0] ** 2)


def compute_pose_covariance(offsets_xy: np.ndarray, altitude: float, settings: GroundSettings) -> np.ndarray:
    """Return the (n, 3, 3) covariance that the errors of the camera's position, attitude and height cause.

    Args:
        offsets_xy: (n, 2) ground points relative to the camera, in meters.
        altitude: The camera's height above the ground, in meters.
        settings: The standard deviations.
    """
    radial = offsets_xy[:, :, None] * offsets_xy[:, None]
    squared_distances = radial.trace(axis1=1, axis2=2)[:, None, None]
    # A tilt moves a point by (altitude * I + radial / altitude) times the angle, up to a rotation of the angle's axes.
    tilt_jacobians = altitude * np.eye(2) + radial / altitude
    position_std_m = 0 if settings.pose_source == "fixed" else settings.position_std_m
    covariances = np.zeros((len(offsets_xy), 3, 3))
    covariances[:, :2, :2] = (
        position_std_m**2 * np.eye(2)
        + math.radians(settings.tilt_std_deg) ** 2 * tilt_jacobians @ tilt_jacobians
        + math.radians(settings.heading_std_deg) ** 2 * (squared_distances * np.eye(2) - radial)
        + settings.height_std_fraction**2 * radial
    )
    covariances[:, 2, 2] = (settings.height_std_fraction * altitude) ** 2
    return covariances
