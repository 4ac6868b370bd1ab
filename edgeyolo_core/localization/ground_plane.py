"""Computes the 3D positions of objects that stand on a horizontal ground plane, from the camera pose.

The bottom edge of a box is the ground contact only for a level camera; seen from above, the box center is. So each
object is fitted to the four planes through the camera and the box edges, which holds for any pitch and roll.
"""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.localization.box_fit import fit_boxes
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.covariance import compute_edge_std_rad, compute_pose_covariance
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.localization.size_priors import get_prior_sizes
from edgeyolo_core.structures.detections_3d import Detections3D

_BORDER_MARGIN_PX = 1.0
# Large enough that the fit ignores the edge.
_TRUNCATED_EDGE_STD_RAD = 10.0


def locate_boxes_on_ground(
    xyxy: np.ndarray,
    class_names: Sequence[str],
    camera: CameraModel,
    camera_pose: Pose,
    ground_z: float,
    settings: GroundSettings,
    flow_variances: np.ndarray | float = 0.0,
) -> Detections3D:
    """Return each object's ground position, 3D box and covariance, in meters in the parent frame of `camera_pose`.

    The position is NaN for a box that is too close to the horizon, or that the image border truncates other than at
    the top of the object.

    Args:
        xyxy: (n, 4) boxes in pixels.
        class_names: The class of each box, which selects its size prior.
        camera: The camera model of the image.
        camera_pose: The pose of the parent frame of `camera.pose`, in a frame whose z axis points up.
        ground_z: The z coordinate of the ground plane in meters.
        settings: The size priors, the error model and `min_angle_deg`.
        flow_variances: The variance that optical flow has added to each box's center, in square pixels.

    Raises:
        BadFrame: If the camera is not above the ground plane.
    """
    optical_pose = camera_pose.compose(camera.pose)
    camera_z = optical_pose.position[2]
    altitude = camera_z - ground_z
    if altitude <= 0:
        raise BadFrame(
            f"The camera is at z = {camera_z:.2f}, not above ground_z_m, {ground_z:g}. "
            "Set ground_z_m to the ground's z coordinate."
        )
    result = Detections3D.create_unlocated(len(xyxy))
    indices, normals, edge_rays = _compute_edge_planes(xyxy, camera, optical_pose.rotation)
    is_contact_edge = np.arange(4) == normals[..., 2].argmax(1)[:, None]
    depression_sines = -edge_rays[is_contact_edge, 2]
    max_xy = np.subtract(camera.size_wh, _BORDER_MARGIN_PX)
    is_truncated = np.hstack([xyxy[indices, :2] < _BORDER_MARGIN_PX, xyxy[indices, 2:] > max_xy])
    # Only the edge at the top of the object may be truncated. The position is undetermined without any other one.
    is_valid = ~(is_truncated & (is_contact_edge | (normals[..., 2] > -math.sqrt(0.5)))).any(1)
    is_valid &= depression_sines >= math.sin(math.radians(settings.min_angle_deg))
    if not is_valid.any():
        return result

    indices = indices[is_valid]
    ranges_m = altitude / depression_sines[is_valid, None]
    extents_rad = np.linalg.norm(edge_rays - np.roll(edge_rays, 2, 1), axis=2)[is_valid]
    flow_variances = np.broadcast_to(flow_variances, len(xyxy))[indices]
    edge_std_rad = compute_edge_std_rad(extents_rad, camera, settings.box_std_fraction, flow_variances)
    edge_std_rad[is_truncated[is_valid]] = _TRUNCATED_EDGE_STD_RAD
    prior_sizes = get_prior_sizes(class_names, settings.size_priors)[indices]
    fit = fit_boxes(normals[is_valid], edge_std_rad * ranges_m, altitude, prior_sizes, (extents_rad * ranges_m).min(1))

    result.position[indices, :2] = result.center[indices, :2] = optical_pose.position[:2] + fit.offset_xy
    result.position[indices, 2] = ground_z
    result.center[indices, 2] = ground_z + fit.size[:, 2] / 2
    result.size[indices] = fit.size
    result.yaw[indices] = fit.yaw
    covariances = compute_pose_covariance(fit.offset_xy, altitude, settings)
    covariances[:, :2, :2] += fit.covariance
    result.covariance[indices] = result.bias_covariance[indices] = covariances
    result.bias_covariance[indices, :2, :2] -= fit.noise_covariance
    return result


def _compute_edge_planes(
    xyxy: np.ndarray, camera: CameraModel, rotation: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the valid boxes and, for their left, top, right and bottom edges, two (n, 4, 3) arrays.

    These are the inward unit normal of the plane through the camera and the edge, and the unit ray through its middle.
    """
    # Each edge runs clockwise from one corner to the next.
    edge_starts = xyxy[:, [[0, 3], [0, 1], [2, 1], [2, 3]]]
    edge_vectors = np.roll(edge_starts, -1, 1) - edge_starts
    edge_pixels = np.stack([edge_starts + 0.25 * edge_vectors, edge_starts + 0.75 * edge_vectors])
    rays = camera.unproject_pixels(edge_pixels) @ rotation.T
    indices = np.flatnonzero(np.isfinite(rays).all((0, 2, 3)) & (xyxy[:, 2:] - xyxy[:, :2] > 1e-3).all(1))
    first_rays, second_rays = rays[:, indices]
    return indices, _normalize_vectors(np.cross(first_rays, second_rays)), _normalize_vectors(first_rays + second_rays)


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
