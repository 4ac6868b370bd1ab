"""One mergeable record type for a single observation, a tracklet and a mapped object."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.ground_locator import GroundResult
from edgeyolo_core.structures.boxes import compute_box_sizes
from edgeyolo_core.survey.point_matching import GATE, CandidatePairs, find_nearby_pairs

RECORD_DTYPE = np.dtype(
    [
        ("id", int),  # 0 until the record is confirmed.
        ("votes", object),  # A dict from class name to the sum of its scores. It is replaced, never modified.
        ("class_name", object),  # The class with the largest vote.
        ("count", int),  # Observations.
        ("first_s", float),
        ("last_s", float),
        ("evidence_s", float),  # The time detected, minus a fraction of the time in view but undetected.
        ("max_range_m", float),
        ("last_xy", float, 2),  # The position in the latest frame of a tracklet, or the latest pass of an object.
        # Weighted means in the world frame.
        ("weight", float),
        ("position", float, 3),
        ("covariance", float, (3, 3)),
        ("noise_covariance", float, (2, 2)),  # The error that is independent between objects.
        ("pose_covariance", float, (2, 2)),  # The error that is common to a frame's objects, including the GPS error.
        ("extent_m", float),  # The apparent size, which does not depend on the class.
        ("camera_xy", float, 2),
        ("camera_right", float, 3),
        ("registered_xy", float, 2),  # A tracklet shifts this with the common motion of its neighbors.
        # Weighted means of the observations that had a georeference.
        ("geodetic_weight", float),
        ("geodetic", float, 3),
        ("east_north_covariance", float, (2, 2)),
        # From the observation with the highest quality.
        ("view_quality", float),
        ("view_s", float),
        ("view_xyxy", float, 4),
        ("view_yaw", float),  # The direction of the image's x axis.
        ("size", float, 3),
        ("yaw", float),
        # For tracklets only.
        ("missed_frames", int),
        ("displaced_frames", int),
    ]
)
# Objects whose last detections are separated by a longer gap belong to different passes, with different pose errors.
PASS_GAP_S = 5.0
# The covariance is averaged like the position, so it does not shrink with the number of observations: GPS, mounting
# and terrain errors last for minutes, and the mean is an upper bound for any correlation between them.
_WORLD_MEANS = (
    "position",
    "covariance",
    "noise_covariance",
    "pose_covariance",
    "extent_m",
    "camera_xy",
    "camera_right",
    "registered_xy",
)
_VIEW_FIELDS = ("view_quality", "view_s", "view_xyxy", "view_yaw", "size", "yaw")
_MIN_SCORE = 0.001
# The noise of an object relative to its neighbors has these terms in addition to the box noise.
_MIN_NOISE_STD_M = 0.15
_NOISE_STD_PER_EXTENT = 0.04
_NOISE_PER_BIAS_VARIANCE = 0.03
# The fraction of the pose variance that changes between any two frames, and the time after which all of it has.
_POSE_JITTER_FRACTION = 0.04
_POSE_DECORRELATION_S = 20.0
# The penalty for a match between different classes: a constant, and a factor of the log ratio of the extents.
_CLASS_PENALTY = 2.0
_EXTENT_PENALTY = 8.0


class LocatedFrame(NamedTuple):
    """One frame's detections with their ground positions. `class_names`, `scores` and `xyxy` have one row per box."""

    time_s: float
    class_names: Sequence[str]
    scores: np.ndarray
    xyxy: np.ndarray
    camera: CameraModel
    ground: GroundResult


def create_observations(frame: LocatedFrame, duration_s: float) -> np.ndarray:
    """Return a record for each detection of `frame` that has a position. Each counts as `duration_s` of evidence."""
    detections, camera_pose, georeference = frame.ground.detections, frame.ground.camera_pose, frame.ground.georeference
    rows = np.flatnonzero(detections.has_position)
    records = np.zeros(len(rows), RECORD_DTYPE)
    if not len(rows):
        return records
    names = [frame.class_names[row] for row in rows.tolist()]
    # A third-party detector may leave the score at 0.
    scores = np.fmin(np.fmax(frame.scores[rows], _MIN_SCORE), 1)
    position, covariance = detections.position[rows], detections.covariance[rows]
    bias_covariance = detections.bias_covariance[rows, :2, :2]
    rays = position - camera_pose.position
    box_side_px = np.sqrt(compute_box_sizes(frame.xyxy[rows]).prod(1))
    records["votes"] = [{name: score} for name, score in zip(names, scores.tolist())]
    records["class_name"] = names
    records["count"] = 1
    records["first_s"] = records["last_s"] = records["view_s"] = frame.time_s
    records["evidence_s"] = duration_s
    records["max_range_m"] = np.linalg.norm(rays, axis=1)
    records["last_xy"] = records["registered_xy"] = position[:, :2]
    records["position"], records["covariance"] = position, covariance
    records["extent_m"] = box_side_px * np.abs(rays @ camera_pose.rotation[:, 2]) / frame.camera.matrix[0, 0]
    noise_variance = _MIN_NOISE_STD_M**2 + (_NOISE_STD_PER_EXTENT * records["extent_m"]) ** 2
    records["noise_covariance"] = (
        covariance[:, :2, :2] - (1 - _NOISE_PER_BIAS_VARIANCE) * bias_covariance + _create_isotropic(noise_variance)
    )
    records["pose_covariance"] = bias_covariance + _MIN_NOISE_STD_M**2 * np.eye(2)
    records["weight"] = scores * duration_s / np.einsum("nii->n", records["noise_covariance"] + bias_covariance)
    records["camera_xy"], records["camera_right"] = camera_pose.position[:2], camera_pose.rotation[:, 0]
    records["view_quality"] = scores / records["max_range_m"]
    records["view_yaw"] = np.arctan2(camera_pose.rotation[1, 0], camera_pose.rotation[0, 0])
    records["view_xyxy"] = frame.xyxy[rows]
    records["size"], records["yaw"] = detections.size[rows], detections.yaw[rows]
    if georeference:
        records["geodetic_weight"] = records["weight"]
        records["geodetic"] = georeference.convert_to_geodetic(position)
        records["east_north_covariance"] = georeference.convert_covariance(position, covariance)
        # An autopilot's pose follows the GPS error, which the covariance in the world frame does not include.
        gps_variance = np.einsum("nii->n", records["east_north_covariance"] - covariance[:, :2, :2]) / 2
        records["pose_covariance"] += _create_isotropic(np.maximum(gps_variance, 0))
    return records


def merge_records(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Return the row-wise fusion of the records `earlier` and `later`. The id is that of `earlier`."""
    merged = earlier.copy()
    votes = [_add_votes(*pair) for pair in zip(earlier["votes"], later["votes"])]
    merged["votes"] = votes
    merged["class_name"] = [max(vote, key=vote.__getitem__) for vote in votes]
    for name in ("count", "evidence_s", "weight", "geodetic_weight"):
        merged[name] += later[name]
    merged["first_s"] = np.minimum(earlier["first_s"], later["first_s"])
    merged["max_range_m"] = np.maximum(earlier["max_range_m"], later["max_range_m"])
    merged["last_s"], merged["last_xy"] = later["last_s"], later["last_xy"]
    fraction = later["weight"] / merged["weight"]
    for name in _WORLD_MEANS:
        merged[name] += ((later[name] - earlier[name]).T * fraction).T

    fraction = later["geodetic_weight"] / np.maximum(merged["geodetic_weight"], np.finfo(float).tiny)
    step = later["geodetic"] - earlier["geodetic"]
    step[:, 1] = _wrap_longitude(step[:, 1])
    merged["geodetic"] += step * fraction[:, None]
    merged["geodetic"][:, 1] = _wrap_longitude(merged["geodetic"][:, 1])
    step = later["east_north_covariance"] - earlier["east_north_covariance"]
    merged["east_north_covariance"] += step * fraction[:, None, None]

    is_better_view = later["view_quality"] > earlier["view_quality"]
    for name in _VIEW_FIELDS:
        merged[name][is_better_view] = later[name][is_better_view]
    return merged


def find_candidate_pairs(earlier: np.ndarray, later: np.ndarray) -> CandidatePairs:
    """Return the pairs of `earlier` (source) and `later` (target) records whose `last_xy` may be one object's."""
    times_s = np.concatenate([earlier["last_s"], later["first_s"]])
    max_fraction = compute_decorrelated_fraction(np.ptp(times_s) if len(times_s) else 0.0)
    # The sum of both records' variances is at most twice the larger one, so each record searches with its own.
    source, target = find_nearby_pairs(earlier["last_xy"], later["last_xy"], _compute_radius(earlier, max_fraction))
    reverse = find_nearby_pairs(later["last_xy"], earlier["last_xy"], _compute_radius(later, max_fraction))
    stride = max(len(later), 1)
    source, target = np.divmod(np.union1d(source * stride + target, reverse[1] * stride + reverse[0]), stride)
    gap_s = np.abs(later["first_s"][target] - earlier["last_s"][source])
    pose_covariance = earlier["pose_covariance"][source] + later["pose_covariance"][target]
    extent_ratio = np.abs(np.log(earlier["extent_m"][source] / later["extent_m"][target]))
    is_other_class = earlier["class_name"][source] != later["class_name"][target]
    return CandidatePairs(
        source,
        target,
        earlier["last_xy"][source],
        later["last_xy"][target] - earlier["last_xy"][source],
        earlier["noise_covariance"][source] + later["noise_covariance"][target],
        pose_covariance * compute_decorrelated_fraction(gap_s)[:, None, None],
        is_other_class * (_CLASS_PENALTY + _EXTENT_PENALTY * extent_ratio),
    )


def compute_decorrelated_fraction(duration_s: np.ndarray | float) -> np.ndarray:
    """Return the fraction of the pose variance that is independent between two times `duration_s` apart."""
    return np.minimum(_POSE_JITTER_FRACTION + duration_s / _POSE_DECORRELATION_S, 1)


def find_visible_records(records: np.ndarray, frame: LocatedFrame) -> np.ndarray:
    """Return the mask of the `records` that lie entirely in the image of `frame`, within their `max_range_m`."""
    camera, camera_pose = frame.camera, frame.ground.camera_pose
    rays = (records["position"] - camera_pose.position) @ camera_pose.rotation
    is_visible = (np.linalg.norm(rays, axis=1) <= records["max_range_m"]) & (rays[:, 2] > 0)
    if is_visible.any():
        pixels = camera.project_rays(rays[is_visible])
        margin_px = (records["extent_m"][is_visible] * camera.matrix[0, 0] / rays[is_visible, 2])[:, None]
        is_visible[is_visible] = ((pixels > margin_px) & (pixels < camera.size_wh - margin_px)).all(1)
    return is_visible


def _compute_radius(records: np.ndarray, pose_fraction: np.ndarray) -> np.ndarray:
    covariance = records["noise_covariance"] + pose_fraction * records["pose_covariance"]
    return np.sqrt(1.5 * GATE * np.einsum("nii->n", covariance))


def _create_isotropic(variance: np.ndarray) -> np.ndarray:
    return variance[:, None, None] * np.eye(2)


def _wrap_longitude(degrees: np.ndarray) -> np.ndarray:
    return degrees - 360 * np.round(degrees / 360)


def _add_votes(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {**first, **{name: first.get(name, 0.0) + vote for name, vote in second.items()}}
