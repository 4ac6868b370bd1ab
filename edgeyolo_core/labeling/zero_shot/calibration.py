"""Turns the candidates of all frames into labels, with a threshold for each class and without ground truth.

A prompt's scores are not calibrated: its true boxes may score 0.05 or 0.5. But its best boxes over a whole recording
are nearly always true. So they serve as the class's exemplars, whose score sets the threshold, and whose mean embedding
is a second query. The constants were fitted to OWL-ViT on the cones dataset, COCO and VOC.
"""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import numpy as np

from edgeyolo_core.inference.nms import run_nms
from edgeyolo_core.labeling.labeler import FrameLabels
from edgeyolo_core.labeling.zero_shot.candidates import Candidates
from edgeyolo_core.structures.boxes import compute_box_sizes, compute_pairwise_intersection
from edgeyolo_core.structures.detections import Detections

# A candidate's weight as an exemplar is its score to this power.
_EXEMPLAR_EXPONENT = 3
# The exemplars of an absent object are usually below this score, so such a class gets no boxes.
_MIN_EXEMPLAR_SCORE = 0.08
# The weight of the similarity to the exemplars against the text's logit.
_SIMILARITY_WEIGHT = 0.7
_LOGITS_PER_SIMILARITY = 12.0
# A class's threshold, in logits, is linear in its exemplars' logit and in the logarithm of the frames per exemplar:
# a rare class has more false candidates for each true one.
_THRESHOLD_SLOPE = 0.4
_THRESHOLD_OFFSET = -3.1
_FRAMES_PER_EXEMPLAR_RANGE = (2.5, 50)
# A candidate up to this many logits below the threshold becomes an ignored region.
_IGNORED_BAND_LOGITS = 0.7
# Boxes of two classes with a higher IoU are one object.
_CROSS_CLASS_IOU = 0.7
# Two boxes are nested if more than this fraction of the smaller is inside the other.
_NESTED_FRACTION = 0.7
# A box nested with one of its class that has this many times its score is a part or a group, not an object.
_NESTED_SCORE_RATIO = 2


class ClassCalibration(NamedTuple):
    """The decision rule of one class.

    Attributes:
        exemplar_score: The weighted mean score of its best boxes.
        threshold: The minimum score of a box.
        is_found: Whether its boxes become labels: `exemplar_score` is high enough, or the user set `threshold`.
    """

    exemplar_score: float
    threshold: float
    is_found: bool


class _Exemplars(NamedTuple):
    """Weighted statistics of each class's candidates, except those on which another class scores higher.

    Attributes:
        mean_logit: (class count,) mean logits.
        mean_embedding: (class count, d) mean embeddings.
        effective_count: The effective sample size of the weights, from 1.
        weight_fraction: The fraction of all of the class's weight that these candidates have.
    """

    mean_logit: np.ndarray
    mean_embedding: np.ndarray
    effective_count: np.ndarray
    weight_fraction: np.ndarray


def label_candidates(
    frames: Sequence[Candidates], classes: tuple[str, ...], class_thresholds: Mapping[str, float]
) -> tuple[list[FrameLabels], list[ClassCalibration]]:
    """Return the labels of each of `frames`, and the calibration of each of `classes`.

    `class_thresholds` replaces the automatic threshold of the classes that it names.
    """
    exemplars = _compute_exemplars(frames, len(classes))
    # A prompt that mostly matches another class's objects, as "a green cube" does purple ones, needs a higher score.
    is_present = _apply_sigmoid(exemplars.mean_logit) * np.sqrt(exemplars.weight_fraction) >= _MIN_EXEMPLAR_SCORE
    frames_per_exemplar = np.clip(len(frames) / exemplars.effective_count, *_FRAMES_PER_EXEMPLAR_RANGE)
    threshold_logits = _THRESHOLD_SLOPE * (exemplars.mean_logit + np.log(frames_per_exemplar)) + _THRESHOLD_OFFSET
    calibrations = [
        ClassCalibration(
            float(_apply_sigmoid(exemplars.mean_logit[class_id])),
            class_thresholds.get(name, float(_apply_sigmoid(threshold_logits[class_id]))),
            name in class_thresholds or bool(is_present[class_id]),
        )
        for class_id, name in enumerate(classes)
    ]
    labels = [_label_frame(frame, _refine_logits(frame, exemplars), calibrations, classes) for frame in frames]
    return labels, calibrations


def _compute_exemplars(frames: Sequence[Candidates], class_count: int) -> _Exemplars:
    # The initial values give a class without candidates a score near 0.
    weight_sums = np.full(class_count, 1e-20)
    squared_weight_sums = weight_sums**2
    total_weights = weight_sums.copy()
    logit_sums = -20 * weight_sums
    embedding_sums = np.zeros((class_count, frames[0].embeddings.shape[1]))
    for frame in frames:
        is_in_class = frame.class_id == np.arange(class_count)[:, None]
        weights = is_in_class * _apply_sigmoid(frame.logit) ** _EXEMPLAR_EXPONENT
        total_weights += weights.sum(1)
        rows = _suppress_across_classes(frame.xyxy)
        weights = weights[:, rows]
        weight_sums += weights.sum(1)
        squared_weight_sums += (weights**2).sum(1)
        logit_sums += weights @ frame.logit[rows]
        embedding_sums += weights @ frame.embeddings[rows]
    return _Exemplars(
        logit_sums / weight_sums,
        embedding_sums / weight_sums[:, None],
        weight_sums**2 / squared_weight_sums,
        weight_sums / total_weights,
    )


def _refine_logits(frame: Candidates, exemplars: _Exemplars) -> np.ndarray:
    """Blend each logit of `frame` with its box's similarity to the `exemplars`, whose mean logit does not change."""
    if not exemplars.mean_embedding.size:
        return frame.logit
    queries = exemplars.mean_embedding[frame.class_id]
    # The norm of a mean of unit vectors is their mean cosine similarity to it.
    norms = np.maximum(np.linalg.norm(queries, axis=1), 1e-6)
    relative_similarities = (frame.embeddings * queries).sum(1) / norms - norms
    similarity_logits = exemplars.mean_logit[frame.class_id] + _LOGITS_PER_SIMILARITY * relative_similarities
    # A single exemplar is far more similar to itself than to other views, so it gets no weight.
    weights = _SIMILARITY_WEIGHT * (1 - 1 / exemplars.effective_count[frame.class_id])
    return (1 - weights) * frame.logit + weights * similarity_logits


def _label_frame(
    frame: Candidates, logits: np.ndarray, calibrations: Sequence[ClassCalibration], classes: tuple[str, ...]
) -> FrameLabels:
    order = np.argsort(-logits, kind="stable")
    logits = logits[order]
    candidates = Detections(frame.xyxy[order], _apply_sigmoid(logits), frame.class_id[order], classes)
    thresholds = np.array([item.threshold if item.is_found else np.inf for item in calibrations])[candidates.class_id]
    is_box = candidates.score >= thresholds
    is_in_band = _apply_sigmoid(logits + _IGNORED_BAND_LOGITS) >= thresholds

    boxes = candidates.select_rows(is_box)
    boxes = boxes.select_rows(_suppress_across_classes(boxes.xyxy))
    is_dominated = (boxes.class_id[:, None] == boxes.class_id) & (
        boxes.score[:, None] * _NESTED_SCORE_RATIO < boxes.score
    )
    boxes = boxes.select_rows(~(is_dominated & _find_nested_pairs(boxes.xyxy, boxes.xyxy)).any(1))
    is_separate = ~_find_nested_pairs(candidates.xyxy, boxes.xyxy).any(1)
    # A part, a group or a second class of labeled objects must stay background, or the model learns duplicates.
    ignored = candidates.select_rows(is_separate & is_in_band & ~is_box)
    rejected = candidates.select_rows(is_separate & ~is_in_band)
    best_rows = np.unique(rejected.class_id, return_index=True)[1]
    return FrameLabels(boxes, ignored, rejected.select_rows(np.sort(best_rows)))


def _suppress_across_classes(xyxy: np.ndarray) -> np.ndarray:
    return run_nms(xyxy, np.zeros(len(xyxy)), _CROSS_CLASS_IOU, len(xyxy))


def _find_nested_pairs(xyxy: np.ndarray, other_xyxy: np.ndarray) -> np.ndarray:
    """Return the (n, m) mask of the pairs of `xyxy` and `other_xyxy` in which one is mostly inside the other."""
    smaller_areas = np.minimum(compute_box_sizes(xyxy).prod(1)[:, None], compute_box_sizes(other_xyxy).prod(1))
    return compute_pairwise_intersection(xyxy, other_xyxy) > _NESTED_FRACTION * smaller_areas


def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))
