"""Computes 3D positions from a depth image that is registered to the color image."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.covariance import compute_edge_std_rad
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes
from edgeyolo_core.structures.detections_3d import Detections3D

DEFAULT_DEPTH_STD_FRACTION = 0.02
# Sample offsets from the box center, in box sizes. The border of a box is mainly background, so it is not sampled.
_SAMPLE_OFFSETS = np.linspace(-0.25, 0.25, 16)
_MIN_VALID_FRACTION = 0.25
# If the center has no depth, the object may be too dark or too close, and the valid samples are then background.
_IS_CENTRAL_SAMPLE = np.maximum.outer(abs(_SAMPLE_OFFSETS), abs(_SAMPLE_OFFSETS)).ravel() < 0.125
_MIN_CENTRAL_VALID_FRACTION = 0.1
# Clustering quantiles instead of samples prevents outliers between two surfaces from merging them.
_QUANTILE_COUNT = 20
_MIN_SURFACE_QUANTILES = 5
"""A smaller cluster is a thin occluder in front of the object."""
_MIN_RELATIVE_GAP = 0.05
"""The depth step that separates two surfaces, as a fraction of the depth."""


def locate_boxes_in_depth(
    xyxy: np.ndarray,
    camera: CameraModel,
    depth: np.ndarray,
    meters_per_unit: float,
    depth_camera: CameraModel,
    box_std_fraction: float = GroundSettings.box_std_fraction,
    depth_std_fraction: float = DEFAULT_DEPTH_STD_FRACTION,
    flow_variances: np.ndarray | float = 0.0,
) -> Detections3D:
    """Return the surface point behind each box's center, in meters in the parent frame of `camera.pose`.

    The position is NaN for a box with too few valid depth samples.

    Args:
        xyxy: (n, 4) boxes in pixels of the color image.
        camera: The camera model of the color image.
        depth: (height, width) distances along the optical axis of `camera`. Zero and non-finite values are invalid.
        meters_per_unit: The scale of `depth`.
        depth_camera: The camera model of `depth`. Pass `camera` itself unless the image sizes differ.
        box_std_fraction: The standard deviation of a box edge, as a fraction of the box's size.
        depth_std_fraction: The standard deviation of the sensor's depth, as a fraction of the depth.
        flow_variances: The variance that optical flow has added to each box's center, in square pixels.
    """
    centers = compute_box_centers(xyxy)
    half_sizes = compute_box_sizes(xyxy) / 2
    # The center, then the midpoints of the left, right, top and bottom edges.
    directions = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
    rays = camera.unproject_pixels(centers[:, None] + half_sizes[:, None] * directions)
    if depth_camera is not camera and len(xyxy):
        depth_pixels = depth_camera.project_rays(np.nan_to_num(rays))
        centers = depth_pixels[:, 0]
        half_sizes = _measure_box_extents(depth_pixels) / 2
    distances_m, thicknesses_m = _find_nearest_surfaces(_sample_boxes(depth, centers, 2 * half_sizes) * meters_per_unit)
    positions = camera.pose.transform_points(rays[:, 0] * distances_m[:, None])
    extents = _measure_box_extents(rays)
    sizes_m = np.column_stack([extents * distances_m[:, None], thicknesses_m])
    # The point may be anywhere in the surface's depth range. A depth error moves it along its ray.
    depth_variances = (depth_std_fraction * distances_m) ** 2 + thicknesses_m**2 / 12
    center_rays = rays[:, 0] @ camera.pose.rotation.T
    bias_covariances = depth_variances[:, None, None] * center_rays[:, :, None] * center_rays[:, None]
    # The box center is the mean of two independent edges.
    edge_std_rad = compute_edge_std_rad(extents, camera, box_std_fraction, flow_variances)
    center_variances = (edge_std_rad * distances_m[:, None]) ** 2 / 2
    image_axes = camera.pose.rotation[:, :2]
    covariances = bias_covariances + image_axes * center_variances[:, None] @ image_axes.T
    return Detections3D(positions, positions, sizes_m, np.zeros(len(xyxy)), covariances, bias_covariances)


def _measure_box_extents(points: np.ndarray) -> np.ndarray:
    """Return (n, 2) widths and heights from each box's center, left, right, top and bottom `points`."""
    return np.column_stack([points[:, 2, 0] - points[:, 1, 0], points[:, 4, 1] - points[:, 3, 1]])


def _sample_boxes(depth: np.ndarray, centers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a row of `depth` values for each box of `centers` and `sizes`, with 0 for a sample outside the image."""
    columns, rows = np.floor(centers.T[..., None] + sizes.T[..., None] * _SAMPLE_OFFSETS).astype(int)
    height, width = depth.shape
    is_inside = ((rows >= 0) & (rows < height))[:, :, None] & ((columns >= 0) & (columns < width))[:, None]
    samples = depth.take(rows[:, :, None] * width + columns[:, None], mode="clip")
    return np.where(is_inside, samples, 0).reshape(len(centers), _IS_CENTRAL_SAMPLE.size)


def _find_nearest_surfaces(samples_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the median depth and the depth range of the nearest cluster in each row of `samples_m`, or NaNs.

    For a thin object, the median of all samples would be the depth of the background.
    """
    is_valid = (samples_m > 0) & (samples_m < np.inf)
    valid_counts = is_valid.sum(1)
    rows = np.arange(len(samples_m))
    # Invalid samples are sorted to the start of their row.
    sorted_m = np.sort(np.where(is_valid, samples_m, 0))
    ranks = ((np.arange(_QUANTILE_COUNT) + 0.5) * valid_counts[:, None] / _QUANTILE_COUNT).astype(int)
    quantiles = sorted_m[rows[:, None], ranks - valid_counts[:, None]]
    is_gap = np.diff(quantiles, prepend=quantiles[:, :1]) > _MIN_RELATIVE_GAP * quantiles
    cluster_ids = is_gap.cumsum(1)
    starts_surface = cluster_ids[:, _MIN_SURFACE_QUANTILES - 1 :] == cluster_ids[:, : 1 - _MIN_SURFACE_QUANTILES]
    first = starts_surface.argmax(1)
    last = (cluster_ids <= cluster_ids[rows, first, None]).sum(1) - 1
    medians_m = (quantiles[rows, (first + last) // 2] + quantiles[rows, (first + last + 1) // 2]) / 2
    has_surface = (
        starts_surface.any(1)
        & (valid_counts >= _MIN_VALID_FRACTION * _IS_CENTRAL_SAMPLE.size)
        & (is_valid[:, _IS_CENTRAL_SAMPLE].mean(1) >= _MIN_CENTRAL_VALID_FRACTION)
    )
    ranges_m = quantiles[rows, last] - quantiles[rows, first]
    return np.where(has_surface, medians_m, np.nan), np.where(has_surface, ranges_m, np.nan)
