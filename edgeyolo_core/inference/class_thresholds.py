"""The confidence threshold of each class, as lookup tables by class index."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.model_file.format import check_class_names


class ClassThresholds:
    """Resolves `score_threshold`, `class_thresholds` and `classes` of `settings` for a model with `classes`.

    Attributes:
        reporting_scores: The minimum score of a reported detection. It is infinite for a class that is filtered out.
        candidate_scores: The minimum score of a candidate that enters NMS. It is lower for a tracker's input.
        min_candidate_score: The minimum of `candidate_scores`.

    Raises:
        UserError: `settings.class_thresholds` names a class that is not in `classes`.
    """

    def __init__(self, settings: PostprocessSettings, classes: tuple[str, ...]) -> None:
        scores_by_name = dict(settings.class_thresholds)
        check_class_names(scores_by_name, classes, "class_thresholds", "the model")
        # float32 is the type of the scores, so a score that equals its threshold passes.
        scores = np.array([scores_by_name.get(name, settings.score_threshold) for name in classes], np.float32)
        is_excluded = np.array([bool(settings.classes) and name not in settings.classes for name in classes], bool)
        self.reporting_scores = np.where(is_excluded, np.inf, scores)
        self.candidate_scores = np.where(is_excluded, np.inf, np.minimum(scores, settings.association_score))
        self.min_candidate_score = float(self.candidate_scores.min(initial=np.inf))

    def compute_nms_order(self, score: np.ndarray, class_id: np.ndarray) -> np.ndarray:
        """Return indices in descending order of `score`, with the boxes below the threshold of their `class_id` last.

        Those only continue tracks, so they must not displace a reported box in agnostic NMS or `max_detections`.
        """
        return np.lexsort((-score, score < self.reporting_scores[class_id]))


@lru_cache(maxsize=16)
def get_class_thresholds(settings: PostprocessSettings, classes: tuple[str, ...]) -> ClassThresholds:
    """Return the cached `ClassThresholds` of `settings` and `classes`."""
    return ClassThresholds(settings, classes)
