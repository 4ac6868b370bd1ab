"""Matches two sets of ground positions that differ by a common, unknown pose error.

A pose error can exceed the spacing of parked cars, so the nearest neighbor is often another object. But it displaces
all objects alike, so the offset that aligns the most pairs is selected first, and the pairs are assigned after it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edgeyolo_core.structures.index_pairs import assign_greedily, expand_ranges

# The squared Mahalanobis distance that 0.4% of two-dimensional Gaussian errors exceed.
GATE = 11.0
_MAX_HYPOTHESES = 96
_MAX_SCORED_PAIRS = 4000
_MAX_REFINED_HYPOTHESES = 5
_MIN_REFINED_SCORE_FRACTION = 0.4
_SAME_HYPOTHESIS_GATE = 4.0
_REFINEMENT_STEPS = 3
# The distance over which heading and height errors change the offset by about its standard deviation.
_DISTORTION_LENGTH_M = 30.0


class CandidatePairs(NamedTuple):
    """Parallel arrays with one row per possible match, in ascending order of `source`.

    Attributes:
        source: The index in the first set.
        target: The index in the second set.
        source_xy: (p, 2) positions of the sources, in meters.
        difference: (p, 2) positions of the targets minus `source_xy`.
        noise_covariance: (p, 2, 2), of the part of `difference` that is independent between pairs.
        offset_covariance: (p, 2, 2), of the part that is common to all pairs.
        penalty: A cost in the unit of `GATE`, as for different classes.
    """

    source: np.ndarray
    target: np.ndarray
    source_xy: np.ndarray
    difference: np.ndarray
    noise_covariance: np.ndarray
    offset_covariance: np.ndarray
    penalty: np.ndarray

    def select_rows(self, rows: np.ndarray) -> CandidatePairs:
        """Return the pairs that `rows`, a boolean mask or an ascending index array, selects."""
        return CandidatePairs(*(column[rows] for column in self))


class Matching(NamedTuple):
    """The matched `source` and `target` indices, and the 3x2 `transform` from (x, y, 1) of a source to its offset.

    `score` is twice the log-likelihood ratio against matching nothing.
    """

    source: np.ndarray
    target: np.ndarray
    transform: np.ndarray
    score: float


def find_nearby_pairs(
    source_xy: np.ndarray, target_xy: np.ndarray, radius: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the source indices, ascending, and the target indices of all pairs within each source's `radius`.

    `source_xy` and `target_xy` are (n, 2) and (m, 2). A point with a NaN coordinate is in no pair.
    """
    order = np.argsort(target_xy[:, 0])
    starts, stops = np.searchsorted(target_xy[order, 0], [source_xy[:, 0] - radius, source_xy[:, 0] + radius])
    source, positions = expand_ranges(starts, np.where(np.isnan(source_xy[:, 0]), starts, stops))
    target = order[positions]
    is_nearby = np.hypot(*(target_xy[target] - source_xy[source]).T) <= radius[source]
    return source[is_nearby], target[is_nearby]


def compute_squared_mahalanobis(vectors: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the squared Mahalanobis norms of the (..., p, 2) `vectors`, for the (p, 2, 2) `covariance`."""
    xx, xy, yy = covariance[:, 0, 0], covariance[:, 0, 1], covariance[:, 1, 1]
    x, y = vectors[..., 0], vectors[..., 1]
    return (yy * x * x - 2 * xy * x * y + xx * y * y) / (xx * yy - xy * xy)


def match_pairs(pairs: CandidatePairs) -> Matching:
    """Select the most likely common offset of `pairs`, and return a one-to-one matching under it."""
    offset_cost = compute_squared_mahalanobis(pairs.difference, pairs.noise_covariance + pairs.offset_covariance)
    is_plausible = offset_cost + pairs.penalty < 1.5 * GATE
    pairs, offset_cost = pairs.select_rows(is_plausible), offset_cost[is_plausible]
    best = Matching(pairs.source[:0], pairs.target[:0], np.zeros((3, 2)), 0.0)
    if not len(offset_cost):
        return best

    # Each hypothesis is that one pair is a true match. A prime stride samples a regular grid without aliasing.
    seeds = np.arange(min(len(offset_cost), _MAX_HYPOTHESES)) * 7919 % len(offset_cost)
    offsets = pairs.difference[seeds]
    scores = _estimate_total_gains(pairs, offsets) - offset_cost[seeds]
    # Under a heading error, a translation aligns only some of the objects, so several hypotheses are refined.
    for _ in range(_MAX_REFINED_HYPOTHESES):
        index = scores.argmax()
        if scores[index] <= _MIN_REFINED_SCORE_FRACTION * best.score:
            break
        rows = _assign_by_gain(pairs, _compute_gains(pairs, offsets[index]))
        for _ in range(_REFINEMENT_STEPS):
            transform, distortion_cost = _fit_transform(pairs.select_rows(rows))
            refined_gains = _compute_gains(pairs, compute_offsets(pairs.source_xy, transform))
            previous_rows, rows = rows, _assign_by_gain(pairs, refined_gains)
            if not len(rows) or np.array_equal(rows, previous_rows):
                break
        if len(rows) and (score := refined_gains[rows].sum() - offset_cost[rows].mean() - distortion_cost) > best.score:
            best = Matching(pairs.source[rows], pairs.target[rows], transform, score)
        seed_distances = compute_squared_mahalanobis(offsets - offsets[index], pairs.noise_covariance[seeds])
        scores[seed_distances < _SAME_HYPOTHESIS_GATE] = 0
    return best


def compute_offsets(xy: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Return the (n, 2) offsets of the points `xy` under the `transform` of a `Matching`."""
    return xy @ transform[:2] + transform[2]


def _estimate_total_gains(pairs: CandidatePairs, offsets: np.ndarray) -> np.ndarray:
    """Return the sum of each source's best gain for each of the (h, 2) `offsets`, from a sample of a large set."""
    stride = 1 + len(pairs.source) // _MAX_SCORED_PAIRS
    sample = pairs.select_rows(np.cumsum(np.diff(pairs.source, prepend=pairs.source[0]) > 0) % stride == 0)
    source_starts = np.flatnonzero(np.diff(sample.source, prepend=-1))
    return stride * np.maximum.reduceat(_compute_gains(sample, offsets[:, None]), source_starts, axis=1).sum(1)


def _compute_gains(pairs: CandidatePairs, offsets: np.ndarray) -> np.ndarray:
    cost = compute_squared_mahalanobis(pairs.difference - offsets, pairs.noise_covariance) + pairs.penalty
    return np.maximum(GATE - cost, 0)


def _assign_by_gain(pairs: CandidatePairs, gains: np.ndarray) -> np.ndarray:
    """Return the ascending rows of a one-to-one subset of `pairs`, taken in descending order of positive gain."""
    order = np.argsort(-gains)[: np.count_nonzero(gains)]
    return np.sort(assign_greedily(pairs.source, pairs.target, order))


def _fit_transform(matches: CandidatePairs) -> tuple[np.ndarray, float]:
    """Fit an affine offset to `matches` by ridge regression. Return it, and the prior cost of its linear part."""
    weights = 1 / np.einsum("pii->p", matches.noise_covariance)
    center = np.average(matches.source_xy, 0, weights)
    offset = np.average(matches.difference, 0, weights)
    relative_xy = matches.source_xy - center
    ridge = _DISTORTION_LENGTH_M**2 / np.einsum("pii->p", matches.offset_covariance).mean()
    weighted = relative_xy.T * weights
    linear = np.linalg.solve(weighted @ relative_xy + ridge * np.eye(2), weighted @ (matches.difference - offset))
    return np.vstack([linear, offset - center @ linear]), 2 * ridge * np.square(linear).sum()
