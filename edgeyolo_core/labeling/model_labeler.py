"""Labels frames with a model file, and finds the frames on which that model is least certain."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, Iterable, Sequence

import numpy as np

from edgeyolo_core.datasets.class_map import fold_class_name
from edgeyolo_core.imaging.image_files import sample_indices_evenly
from edgeyolo_core.inference.class_thresholds import get_class_thresholds
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.pipeline import Pipeline, PipelineResult, raise_bad_frame
from edgeyolo_core.labeling.labeler import FrameLabels, LabelingResult
from edgeyolo_core.structures.detections import Detections

log = logging.getLogger(__name__)

# Only a frame's most uncertain boxes count, or crowded frames would always rank first.
_UNCERTAIN_BOX_COUNT = 3
# The lowest score that indicates uncertainty, as a fraction of the class's threshold.
_MIN_SCORE_FRACTION = 0.25


class ModelLabeler:
    """A `Labeler` that runs `detector`.

    Unless the detector's settings name classes, it labels those of `dataset_classes` that the model has.
    """

    def __init__(self, detector: Detector, dataset_classes: Sequence[str] = ()) -> None:
        self.detector = detector
        self._detected_classes: tuple[str, ...] = ()
        settings = detector.postprocess_settings
        # Other spellings are included, so that `check_appended_classes` reports them.
        folded_names = set(map(fold_class_name, dataset_classes))
        common_classes = tuple(name for name in detector.classes if fold_class_name(name) in folded_names)
        if not settings.classes and 0 < len(common_classes) < len(detector.classes):
            log.info("Labeling only the dataset's classes. To add another, list it with them in --classes.")
            detector.postprocess_settings = replace(settings, classes=common_classes)
        self._omits_undetected_classes = not dataset_classes

    @property
    def classes(self) -> tuple[str, ...]:
        """The requested classes. By default those detected, or a labeling tool would list all 80 of a COCO model."""
        requested_classes = tuple(dict.fromkeys(self.detector.postprocess_settings.classes))
        return requested_classes or self._detected_classes or self.detector.classes

    def label_frames(self, images: Iterable[np.ndarray]) -> LabelingResult:
        """Return the detections in `images` as labels."""
        model = self.detector.model
        results = self._detect_images(images)
        if incomplete_count := sum(detections.truncated or detections.saturated for detections in results):
            log.warning(
                "%d frame(s) may lack low-confidence detections, beyond --max-detections or the model's %d candidates.",
                incomplete_count,
                model.info.candidates,
            )
        if self._omits_undetected_classes:
            detected_names = {name for detections in results for name in detections.names}
            self._detected_classes = tuple(name for name in self.detector.classes if name in detected_names)
        settings = self.detector.postprocess_settings
        parameters: dict[str, Any] = {"score_threshold": settings.score_threshold}
        if settings.class_thresholds:
            parameters["class_thresholds"] = dict(settings.class_thresholds)
        return LabelingResult(list(map(FrameLabels, results)), f"Model-labelled by {model.path.name}", parameters)

    def select_uncertain_indices(self, images: Iterable[np.ndarray], count: int) -> list[int]:
        """Return the ascending indices of `count` of `images`, mainly those with scores near their class's threshold.

        A quarter are evenly spaced instead, since an object that the model misses entirely has no score.
        """
        settings = self.detector.postprocess_settings
        thresholds = get_class_thresholds(settings, self.detector.classes).reporting_scores
        self.detector.postprocess_settings = replace(
            settings,
            score_threshold=settings.score_threshold * _MIN_SCORE_FRACTION,
            class_thresholds=tuple((name, score * _MIN_SCORE_FRACTION) for name, score in settings.class_thresholds),
            # An explicit limit suppresses the detector's warning about truncation.
            max_detections=1000,
        )
        try:
            results = self._detect_images(images)
        finally:
            self.detector.postprocess_settings = settings
        uncertainties = np.array([_compute_uncertainty(item.score, thresholds[item.class_id]) for item in results])
        ranking = np.argsort(-uncertainties, kind="stable")[: count - count // 4]
        uncertain_indices = ranking[uncertainties[ranking] > 0]
        other_indices = np.setdiff1d(np.arange(len(results)), uncertain_indices)
        spaced_indices = other_indices[sample_indices_evenly(len(other_indices), count - len(uncertain_indices))]
        return sorted([*uncertain_indices.tolist(), *spaced_indices.tolist()])

    def _detect_images(self, images: Iterable[np.ndarray]) -> list[Detections]:
        results: list[Detections] = []

        def store_result(result: PipelineResult[np.ndarray]) -> None:
            results.append(result.detections)

        with Pipeline(self.detector, store_result, on_bad_frame=raise_bad_frame) as pipeline:
            for image in images:
                pipeline.submit(image)
        return results


def _compute_uncertainty(scores: np.ndarray, thresholds: np.ndarray) -> float:
    """Return the uncertainty of a frame whose boxes have `scores`, and whose boxes' classes have `thresholds`."""
    box_uncertainties = [
        np.interp(score, [threshold * _MIN_SCORE_FRACTION, threshold, 1], [0, 1, 0]) ** 2
        for score, threshold in zip(scores, thresholds)
    ]
    return float(sum(sorted(box_uncertainties)[-_UNCERTAIN_BOX_COUNT:]))
