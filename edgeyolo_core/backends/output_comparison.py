"""Compares the output of a model in a lower precision, or on another device, with the reference backend's.

The top candidates are compared regardless of their score, so a comparison can fail on an image without detections.
A candidate is a row of x1, y1, x2, y2, score and class ID. A row with a negative score is padding.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.imaging.image_reader import read_image_file
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.intermediate_outputs import expose_all_candidates
from edgeyolo_core.structures.boxes import compute_pairwise_iou

_TOP_CANDIDATE_COUNT = 100
# The top candidates may all come from one head level, so each band of consecutive cells is also compared. The levels
# have cells in the ratio 16:4:1, so none of 21 equal bands spans two levels.
_BAND_COUNT = 21
_TOP_CANDIDATES_PER_BAND = 10
_MIN_COMPARISONS_PER_BAND = 10
# A candidate is confident from this score. It needs a counterpart with at least the following score and IoU.
_MIN_CONFIDENT_SCORE = 0.5
_MIN_COUNTERPART_SCORE = 0.25
_MIN_COUNTERPART_IOU = 0.5
_TILES_PER_SIDE = 8
# ONNX Runtime's sigmoid has an absolute error of about 1e-7, however small its value.
_SCORE_ABSOLUTE_TOLERANCE = 3e-7
# These keep odds and box areas finite.
_SCORE_CLIP_RANGE = (1e-30, 0.999)
_MAX_COORDINATE_PX = 1e5


class Tolerance(NamedTuple):
    """The limits within which two outputs count as equal.

    Attributes:
        min_iou: The minimum IoU of two matching candidates.
        max_odds_ratio: The maximum factor between their odds, score / (1 - score).
        min_match_fraction: The fraction of the top candidates that must have a match.
        min_band_match_fraction: The fraction that must have a match in each band of cells.
        max_unmatched_fraction: The fraction of the confident candidates that may lack even an approximate counterpart.
    """

    min_iou: float
    max_odds_ratio: float
    min_match_fraction: float
    min_band_match_fraction: float
    max_unmatched_fraction: float = 0.0


TOLERANCES = {
    "fp32": Tolerance(min_iou=0.98, max_odds_ratio=1.02, min_match_fraction=0.98, min_band_match_fraction=0.8),
    "fp16": Tolerance(min_iou=0.9, max_odds_ratio=1.2, min_match_fraction=0.9, min_band_match_fraction=0.7),
    "int8": Tolerance(
        min_iou=0.7,
        max_odds_ratio=2.5,
        min_match_fraction=0.8,
        min_band_match_fraction=0.4,
        max_unmatched_fraction=0.05,
    ),
    # A calibrated INT8 engine is compared with the FP32 model, so the difference includes the quantization error.
    "calibrated": Tolerance(
        min_iou=0.6,
        max_odds_ratio=4,
        min_match_fraction=0.6,
        min_band_match_fraction=0.3,
        max_unmatched_fraction=0.05,
    ),
}


@dataclass(frozen=True)
class ComparisonResult:
    """The metrics of `compare_outputs`, summed over all images and both directions. `str` formats them for a message.

    Attributes:
        tolerance: The limits that `passed` applies.
        non_finite_count: Candidates with a NaN or an infinite score. If there are any, nothing else is measured.
        compared_count: Top candidates that were searched for in the other output.
        matched_count: Compared candidates that have a match.
        class_mismatch_count: Matched candidates whose class differs. Rounding can swap classes with nearly equal
            scores, so up to half of the matches may differ.
        worst_band_match_fraction: The lowest fraction of matches in any band of cells.
        confident_count: Compared candidates that are confident.
        missing_count: Confident reference candidates without a counterpart in the actual output.
        spurious_count: Confident actual candidates without a counterpart in the reference.
    """

    tolerance: Tolerance
    non_finite_count: int
    compared_count: int = 0
    matched_count: int = 0
    class_mismatch_count: int = 0
    worst_band_match_fraction: float = 1.0
    confident_count: int = 0
    missing_count: int = 0
    spurious_count: int = 0

    @property
    def passed(self) -> bool:
        """Whether every metric is within `tolerance`."""
        tolerance = self.tolerance
        return (
            not self.non_finite_count
            and self.matched_count >= tolerance.min_match_fraction * self.compared_count
            and self.class_mismatch_count <= self.matched_count / 2
            and self.worst_band_match_fraction >= tolerance.min_band_match_fraction
            and self.missing_count + self.spurious_count <= tolerance.max_unmatched_fraction * self.confident_count
        )

    def __str__(self) -> str:
        if self.non_finite_count:
            return f"{self.non_finite_count} candidates are NaN or infinite, which indicates an overflow in a layer"
        tolerance = self.tolerance
        clauses = [
            f"{self.matched_count} of the top {self.compared_count} candidates match "
            f"({tolerance.min_match_fraction:.0%} required, at IoU >= {tolerance.min_iou} and odds ratio <= "
            f"{tolerance.max_odds_ratio})",
            f"{self.worst_band_match_fraction:.0%} match in the worst band of cells "
            f"({tolerance.min_band_match_fraction:.0%} required)",
        ]
        if self.class_mismatch_count:
            clauses.append(f"{self.class_mismatch_count} have a different class")
        if self.missing_count or self.spurious_count:
            clauses.append(
                f"of {self.confident_count} confident candidates, {self.missing_count} are missing and "
                f"{self.spurious_count} spurious"
            )
        return "; ".join(clauses)


def create_validation_images(size_wh: tuple[int, int]) -> np.ndarray:
    """Return a batch of two images of `size_wh`: the sample image, and an 8x8 grid of copies of it.

    They are stretched rather than letterboxed, because padding would test nothing.
    """
    width, height = size_wh
    full_image = cv2.resize(read_image_file(SAMPLE_IMAGE_PATH), size_wh, interpolation=cv2.INTER_AREA)
    tile_wh = (-(-width // _TILES_PER_SIDE), -(-height // _TILES_PER_SIDE))
    tile = cv2.resize(full_image, tile_wh, interpolation=cv2.INTER_AREA)
    tiled_image = np.tile(tile, (_TILES_PER_SIDE, _TILES_PER_SIDE, 1))[:height, :width]
    return np.stack([full_image, tiled_image])


def compute_reference_candidates(model: ModelFile, images: np.ndarray) -> np.ndarray:
    """Run `model` without its TopK on the reference backend. Return shape (len(`images`), cells, 6), in cell order."""
    network = load_graph(expose_all_candidates(model.to_onnx(None)), str(model.path))
    return np.stack([network(np.repeat(image[None], model.fixed_batch or 1, 0))[0] for image in images])


def compare_outputs(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> ComparisonResult:
    """Search for the top candidates of each output in the other.

    Args:
        actual: A model's candidates of shape (images, rows, 6), in any row order, with or without a TopK.
        expected: The result of `compute_reference_candidates` for the same images.
        tolerance: An entry of `TOLERANCES`.
    """
    non_finite_count = int((np.isnan(actual).any(2) | np.isinf(actual[..., 4])).sum())
    if non_finite_count:
        return ComparisonResult(tolerance, non_finite_count)
    match_masks = []
    band_masks_per_image = []
    missing_masks = []
    spurious_masks = []
    for unsorted_rows, expected_rows in zip(actual, expected):
        actual_rows = _select_top_candidates(unsorted_rows, len(unsorted_rows))
        top_actual = actual_rows[:_TOP_CANDIDATE_COUNT]
        top_actual = top_actual[top_actual[:, 4] >= 0]
        top_expected = _select_top_candidates(expected_rows, _TOP_CANDIDATE_COUNT)
        match_masks.append(_find_matches(top_actual, expected_rows, tolerance))
        match_masks.append(_find_matches_above_cutoff(top_expected, actual_rows, tolerance))
        band_masks_per_image.append(_find_matches_per_band(expected_rows, actual_rows, tolerance))
        spurious_masks.append(_find_confident_without_counterpart(top_actual, expected_rows, tolerance))
        # If even the last actual row could be a counterpart, the TopK may have removed the real one.
        has_all_counterparts = actual_rows[-1, 4] < _MIN_COUNTERPART_SCORE
        is_missing = _find_confident_without_counterpart(top_expected, actual_rows, tolerance)
        missing_masks.append(is_missing & has_all_counterparts)
    has_match, has_same_class_match = np.hstack(match_masks)
    band_masks = [np.hstack(masks) for masks in zip(*band_masks_per_image)]
    band_match_fractions = [mask.mean() for mask in band_masks if len(mask) >= _MIN_COMPARISONS_PER_BAND]
    return ComparisonResult(
        tolerance,
        non_finite_count=0,
        compared_count=len(has_match),
        matched_count=int(has_match.sum()),
        class_mismatch_count=int((has_match & ~has_same_class_match).sum()),
        worst_band_match_fraction=float(min(band_match_fractions, default=1)),
        confident_count=sum(map(len, missing_masks + spurious_masks)),
        missing_count=int(np.hstack(missing_masks).sum()),
        spurious_count=int(np.hstack(spurious_masks).sum()),
    )


def _select_top_candidates(candidates: np.ndarray, count: int) -> np.ndarray:
    return candidates[np.argsort(-candidates[:, 4], kind="stable")[:count]]


def _find_matches(queries: np.ndarray, candidates: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Return two stacked masks over `queries`: has a match in `candidates`, and has a match of the same class."""
    is_match = _compare_scores(queries, candidates, tolerance) & (
        _compute_iou(queries, candidates) >= tolerance.min_iou
    )
    is_same_class = queries[:, 5:] == candidates[:, 5]
    return np.stack([is_match.any(1), (is_match & is_same_class).any(1)])


def _find_matches_above_cutoff(queries: np.ndarray, sorted_rows: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Apply `_find_matches` only to the `queries` that score too high for a TopK to drop them from `sorted_rows`."""
    cutoff_score = sorted_rows[-1, 4]
    has_padding = cutoff_score < 0
    is_near_cutoff = _compare_scores(queries, sorted_rows[-1:], tolerance)[:, 0]
    is_above_cutoff = has_padding | ((queries[:, 4] > cutoff_score) & ~is_near_cutoff)
    return _find_matches(queries[is_above_cutoff], sorted_rows, tolerance)


def _find_matches_per_band(cells: np.ndarray, sorted_rows: np.ndarray, tolerance: Tolerance) -> list[np.ndarray]:
    """Return, for each band of `cells`, a mask of its top candidates that have a match in `sorted_rows`."""
    return [
        _find_matches_above_cutoff(_select_top_candidates(band, _TOP_CANDIDATES_PER_BAND), sorted_rows, tolerance)[0]
        for band in np.array_split(cells, _BAND_COUNT)
    ]


def _find_confident_without_counterpart(
    queries: np.ndarray, candidates: np.ndarray, tolerance: Tolerance
) -> np.ndarray:
    """Return a mask over the confident `queries`: `candidates` has not even an approximate counterpart."""
    confident = queries[queries[:, 4] >= _MIN_CONFIDENT_SCORE]
    eligible = candidates[candidates[:, 4] >= _MIN_COUNTERPART_SCORE]
    is_same_class = confident[:, 5:] == eligible[:, 5]
    has_counterpart = ((_compute_iou(confident, eligible) >= _MIN_COUNTERPART_IOU) & is_same_class).any(1)
    # The same box and score under another class is a tie between two classes, which rounding decides.
    has_match_of_any_class = _find_matches(confident, eligible, tolerance)[0]
    return ~(has_counterpart | has_match_of_any_class)


def _compare_scores(queries: np.ndarray, candidates: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Return the (queries, candidates) mask of pairs with scores within `tolerance`. Padding matches nothing."""
    query_scores = np.clip(queries[:, 4].astype(float), *_SCORE_CLIP_RANGE)
    candidate_scores = np.clip(candidates[:, 4].astype(float), *_SCORE_CLIP_RANGE)
    # A network's relative error in the odds is about the same for a score of 0.9 as for one of 1e-6.
    odds_ratios = (query_scores / (1 - query_scores))[:, None] / (candidate_scores / (1 - candidate_scores))
    has_close_odds = np.abs(np.log(odds_ratios)) <= np.log(tolerance.max_odds_ratio)
    has_close_score = np.abs(query_scores[:, None] - candidate_scores) <= _SCORE_ABSOLUTE_TOLERANCE
    return (has_close_odds | has_close_score) & (candidates[:, 4] >= 0)


def _compute_iou(queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the (queries, candidates) IoU matrix."""
    # Each box grows by one pixel, so that a box with zero area matches itself.
    margin = np.array([0, 0, 1, 1], np.float32)
    query_boxes = np.clip(queries[:, :4], -_MAX_COORDINATE_PX, _MAX_COORDINATE_PX) + margin
    candidate_boxes = np.clip(candidates[:, :4], -_MAX_COORDINATE_PX, _MAX_COORDINATE_PX) + margin
    return compute_pairwise_iou(query_boxes, candidate_boxes)
