"""Matches detections to tracks by the probability that they are the same object."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes, compute_paired_iou
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.index_pairs import assign_greedily
from edgeyolo_core.tracking import kalman_filter
from edgeyolo_core.tracking.appearance import compute_descriptor_distances
from edgeyolo_core.tracking.spatial_index import find_points_in_boxes

# The gate around a track's predicted position, in standard deviations and box scales.
_GATE_STD_COUNT = 4.0
_GATE_MARGIN = 0.5
_GATE_MAX_RADIUS = 4.0
_GATE_MAX_SCALE_RATIO = 2.5
_CROSS_CLASS_MIN_IOU = 0.7
# A detection or track with a counterpart of its own class above this IoU matches no other class.
_SAME_CLASS_MIN_IOU = 0.3

# Position errors have heavy tails, so they follow a Student's t-distribution.
_DEGREES_OF_FREEDOM = 4
# The prior weight of an object that has stopped or turned, relative to one that has kept its velocity, after 1 s.
_MANEUVER_WEIGHT = 0.05
_MANEUVER_GAP_RANGE_S = (0.13, 1.0)
_LOG_SIZE_STD = 0.3
# A smaller descriptor distance is evidence for a match, and a larger one against it.
_NEUTRAL_APPEARANCE_DISTANCE = 0.4

# The terms of the log odds of a match, fitted on the tuning sequences of benchmarks/tracks.py.
_BIAS = 3.0
_POSITION_WEIGHT = 0.85
_SIZE_WEIGHT = 0.8
_APPEARANCE_WEIGHT = 18.0
_SCORE_WEIGHT = 1.8
_CLASS_CHANGE_PENALTY = 1.0

_MESSAGE_ITERATION_COUNT = 4
# Below 0.5, so that one of two equally likely matches is accepted.
_MIN_MATCH_PROBABILITY = 0.4


def associate_detections(
    detections: Detections, descriptors: np.ndarray, tracks: np.ndarray, time_s: float
) -> np.ndarray:
    """Return each detection's index into `tracks`, or -1 if no match is probable enough.

    Args:
        detections: The detections of a frame.
        descriptors: The appearance descriptor of each detection. It has no columns if there is no image.
        tracks: The tracks, predicted to that frame.
        time_s: The time of that frame.
    """
    rows, columns, position_log_densities = _find_candidates(detections, tracks, time_s)
    scores = detections.score[rows]
    log_size_ratios = np.log((compute_box_sizes(detections.xyxy)[rows] + 4) / (tracks["size"][columns] + 4))
    log_odds = (
        _BIAS
        + _POSITION_WEIGHT * position_log_densities
        - _SIZE_WEIGHT * np.log1p((log_size_ratios / _LOG_SIZE_STD) ** 2).sum(1)
        - _CLASS_CHANGE_PENALTY * (detections.class_id[rows] != tracks["class_id"][columns])
    )
    if descriptors.size:
        distances = compute_descriptor_distances(descriptors[rows], tracks["appearance"][columns])
        # A low-confidence box is often occluded, so its colors count less.
        log_odds += _APPEARANCE_WEIGHT * scores * (_NEUTRAL_APPEARANCE_DISTANCE - distances)
    probabilities = compute_match_probabilities(rows, columns, np.exp(log_odds) * scores**_SCORE_WEIGHT)

    order = np.argsort(-probabilities, kind="stable")[: np.count_nonzero(probabilities > _MIN_MATCH_PROBABILITY)]
    matches = assign_greedily(rows, columns, order)
    track_indices = np.full(len(detections), -1, np.intp)
    track_indices[rows[matches]] = columns[matches]
    return track_indices


def compute_match_probabilities(rows: np.ndarray, columns: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Return the marginal probability of each pair of `rows` and `columns` in a one-to-one matching.

    `odds` is the likelihood of each pair relative to leaving both unmatched. The marginals are approximated by loopy
    belief propagation (Williams and Lau, arXiv 1209.6299), whose cost is linear in the number of pairs.
    """
    weighted_odds = odds
    for _ in range(_MESSAGE_ITERATION_COUNT):
        messages = odds / (1 + np.bincount(columns, weighted_odds)[columns] - weighted_odds)
        weighted_odds = odds / (1 + np.bincount(rows, messages)[rows] - messages)
    return weighted_odds / (1 + np.bincount(columns, weighted_odds)[columns])


def _find_candidates(
    detections: Detections, tracks: np.ndarray, time_s: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the detection index, track index and position log density of each pair that passes the gate."""
    centers, predicted_centers = compute_box_centers(detections.xyxy), tracks["center"]
    scales = kalman_filter.compute_box_scales(tracks["size"])
    variances = kalman_filter.compute_innovation_variance(tracks)
    # The predicted travel since the last measurement. An object that has reversed is twice as far from its prediction.
    travels = np.hypot(*(predicted_centers - tracks["last_center"]).T) / scales
    radii = np.minimum(_GATE_STD_COUNT * np.sqrt(variances) + _GATE_MARGIN + 2 * travels, _GATE_MAX_RADIUS) * scales
    gates_xyxy = np.hstack([predicted_centers - radii[:, None], predicted_centers + radii[:, None]])
    rows, columns = find_points_in_boxes(centers, gates_xyxy)

    scale_ratios = kalman_filter.compute_box_scales(compute_box_sizes(detections.xyxy))[rows] / scales[columns]
    is_candidate = (scale_ratios < _GATE_MAX_SCALE_RATIO) & (scale_ratios > 1 / _GATE_MAX_SCALE_RATIO)
    is_cross_class = detections.class_id[rows] != tracks["class_id"][columns]
    if is_cross_class.any():
        xyxy, predicted_xyxy = detections.xyxy[rows], kalman_filter.get_track_boxes(tracks)[columns]
        iou = compute_paired_iou(xyxy, predicted_xyxy)
        last_xyxy = predicted_xyxy + np.tile(tracks["last_center"] - predicted_centers, 2)[columns]
        is_overlapping = np.maximum(iou, compute_paired_iou(xyxy, last_xyxy)) > _SAME_CLASS_MIN_IOU
        # Two objects can coincide, such as a person and a chair. One that took the other's track would get its class.
        is_own_pair = is_candidate & ~is_cross_class & is_overlapping
        has_counterpart = np.isin(rows, rows[is_own_pair]) | np.isin(columns, columns[is_own_pair])
        is_candidate &= ~is_cross_class | ((iou > _CROSS_CLASS_MIN_IOU) & ~has_counterpart)
    rows, columns = rows[is_candidate], columns[is_candidate]

    centers, scales = centers[rows], scales[columns, None]
    maneuver_variances = 2 * kalman_filter.MEASUREMENT_STD**2 + travels**2 / 2
    densities = _compute_t_density((centers - predicted_centers[columns]) / scales, variances[columns])
    maneuver_offsets = (centers - tracks["last_center"][columns]) / scales
    # The shorter the gap, the less likely the alternative: that the object has left and another has appeared.
    maneuver_weights = _MANEUVER_WEIGHT / np.clip(time_s - tracks["last_seen_s"], *_MANEUVER_GAP_RANGE_S)
    densities += maneuver_weights[columns] * _compute_t_density(maneuver_offsets, maneuver_variances[columns])
    return rows, columns, np.log(densities)


def _compute_t_density(offsets_xy: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the density of an isotropic bivariate t-distribution at `offsets_xy`, up to a constant factor."""
    squared_distances = (offsets_xy[:, 0] ** 2 + offsets_xy[:, 1] ** 2) / variances
    return (1 + squared_distances / _DEGREES_OF_FREEDOM) ** (-_DEGREES_OF_FREEDOM / 2 - 1) / variances
