"""Follows objects on the ground from frame to frame during one pass, and separates stationary from moving ones.

The image tracker's ids are not used: they are absent without `track`, and end whenever a track is lost.
"""

from __future__ import annotations

import numpy as np

from edgeyolo_core.structures.boxes import compute_pairwise_iou
from edgeyolo_core.survey.point_matching import (
    GATE,
    compute_offsets,
    compute_squared_mahalanobis,
    find_nearby_pairs,
    match_pairs,
)
from edgeyolo_core.survey.records import (
    LocatedFrame,
    compute_decorrelated_fraction,
    create_observations,
    find_candidate_pairs,
    find_visible_records,
    merge_records,
)

# An object in view loses this much evidence per second without a detection, so a detection rate of 29% breaks even.
MISS_WEIGHT = 0.4
# A tracklet ends when it has been undetected for both of these.
_TIMEOUT_S = 2.0
_TIMEOUT_FRAMES = 3
# Fewer matches cannot distinguish a pose error from the motion of the objects.
_MIN_REGISTRATION_MATCHES = 3
# A height or heading error moves an object's position by a fraction of the camera's displacement.
_PARALLAX_STD_FRACTION = 0.05
# An object that has moved must stay stationary for 1.5 times as long as before, within these limits.
_REST_TIME_RANGE_S = (2.0, 10.0)
# Two boxes of one frame with this overlap are one object under two class names.
_DUPLICATE_IOU = 0.6


def update_tracklets(tracklets: np.ndarray, frame: LocatedFrame, duration_s: float) -> np.ndarray:
    """Return `tracklets`, updated and extended with the detections of `frame`, which stands for `duration_s`."""
    observations = _remove_duplicate_boxes(create_observations(frame, duration_s))
    tracklets = tracklets.copy()
    source, target, transform, _ = match_pairs(find_candidate_pairs(tracklets, observations))
    is_registered = len(source) >= _MIN_REGISTRATION_MATCHES
    if is_registered:
        for name in ("last_xy", "registered_xy"):
            tracklets[name] += compute_offsets(tracklets[name], transform)

    tracklets["missed_frames"] += 1
    is_missed = find_visible_records(tracklets, frame)
    is_missed[source] = False
    tracklets["evidence_s"][is_missed] -= MISS_WEIGHT * duration_s
    tracklets[source] = _continue_tracklets(tracklets[source], observations[target], is_registered)
    return np.concatenate([tracklets, np.delete(observations, target)])


def find_ended_tracklets(tracklets: np.ndarray, time_s: float) -> np.ndarray:
    """Return the mask of the `tracklets` that have timed out at `time_s`."""
    return (time_s - tracklets["last_s"] > _TIMEOUT_S) & (tracklets["missed_frames"] >= _TIMEOUT_FRAMES)


def _continue_tracklets(tracklets: np.ndarray, observations: np.ndarray, is_registered: bool) -> np.ndarray:
    """Merge each observation into its tracklet. The second displaced one in a row restarts the tracklet instead."""
    is_displaced = _find_displaced(tracklets, observations, is_registered)
    updated = merge_records(tracklets, observations)
    if is_displaced.any():
        # A single displaced observation may be a bad box. It is followed, but not averaged.
        updated[is_displaced] = tracklets[is_displaced]
        updated["last_xy"], updated["last_s"] = observations["last_xy"], observations["last_s"]
    updated["missed_frames"] = 0
    updated["displaced_frames"] = (tracklets["displaced_frames"] + 1) * is_displaced
    has_moved = updated["displaced_frames"] > 1
    if has_moved.any():
        stationary_s = (tracklets["last_s"] - tracklets["first_s"])[has_moved]
        updated[has_moved] = observations[has_moved]
        updated["evidence_s"][has_moved] = -np.clip(1.5 * stationary_s, *_REST_TIME_RANGE_S)
    return updated


def _find_displaced(tracklets: np.ndarray, observations: np.ndarray, is_registered: bool) -> np.ndarray:
    """Return the mask of the `observations` that are too far from their tracklet's mean for a stationary object."""
    displacement = observations["last_xy"] - tracklets["position"][:, :2]
    parallax_variance = _PARALLAX_STD_FRACTION**2 * np.square(observations["camera_xy"] - tracklets["camera_xy"]).sum(1)
    noise = tracklets["noise_covariance"] + observations["noise_covariance"]
    pose_covariance = (tracklets["pose_covariance"] + observations["pose_covariance"]) / 2
    # The pose error changes with time, and a mounting error reverses when the camera turns around.
    rotation = np.square(observations["camera_right"] - tracklets["camera_right"]).sum(1)
    fraction = compute_decorrelated_fraction((observations["last_s"] - tracklets["first_s"]) / 2) + rotation
    pose_change = pose_covariance * fraction[:, None, None] + parallax_variance[:, None, None] * np.eye(2)
    is_displaced = compute_squared_mahalanobis(displacement, noise + pose_change) > GATE
    if is_registered:
        # What all objects have in common is a pose error, unless it is large enough to be a convoy or a crowd.
        is_relative = compute_squared_mahalanobis(observations["last_xy"] - tracklets["registered_xy"], noise) > GATE
        is_large = compute_squared_mahalanobis(displacement, noise + pose_covariance + 4 * pose_change) > GATE
        is_absolute = compute_squared_mahalanobis(displacement, noise) > GATE
        return (is_relative & is_absolute) | is_large
    return is_displaced


def _remove_duplicate_boxes(observations: np.ndarray) -> np.ndarray:
    """Return `observations` without the lower-confidence one of any two boxes of different classes on one object."""
    xy = observations["last_xy"]
    first, second = find_nearby_pairs(xy, xy, observations["extent_m"] / 2)
    is_other_class = observations["class_name"][first] != observations["class_name"][second]
    quality, xyxy = observations["view_quality"], observations["view_xyxy"]
    duplicates = [
        row
        for row, other in zip(first[is_other_class].tolist(), second[is_other_class].tolist())
        if (quality[row], row) < (quality[other], other)
        and compute_pairwise_iou(xyxy[[row]], xyxy[[other]]).item() > _DUPLICATE_IOU
    ]
    return np.delete(observations, duplicates) if duplicates else observations
