"""The node parameters to deploy, and the detections that the node gives with them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Sequence

import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.datasets.dataset import Dataset, Split
from edgeyolo_core.datasets.origin import is_trained_on
from edgeyolo_core.evaluation.coco_metrics import match_dataset_classes
from edgeyolo_core.evaluation.matching import Matches, match_detections
from edgeyolo_core.evaluation.replay_detector import MIN_REPLAY_SCORE, ReplayDetector
from edgeyolo_core.evaluation.thresholds import (
    Counts,
    count_by_class,
    count_by_threshold,
    select_thresholds,
)
from edgeyolo_core.structures.detections import Detections

# The settings other than thresholds that change the detections, and so belong in the node's parameters.
_POSTPROCESS_PARAMETERS = ("nms_iou", "nms_kind", "agnostic_nms", "classes")
_BACKEND_PARAMETERS = ("precision", "input_size", "tile_overlap", "calibration_images")
_UNLIMITED_DETECTIONS = 100_000
# If the default `max_detections` truncates an image, the recommended one is this multiple of the highest count.
_LIMIT_HEADROOM = 2


@dataclass(frozen=True, eq=False)
class Deployment:
    """The recommended thresholds of a model, and its results on `split` of `dataset` with them.

    Attributes:
        dataset: The dataset, whose class ids index `class_thresholds` and each `Counts`.
        split_name: train, val or test.
        split: The evaluated images.
        is_training_data: The model was trained on these images.
        class_ids: The ids of the evaluated classes, in ascending order.
        class_thresholds: The threshold of each class id.
        recommended_thresholds: The same by the model's class name, for the evaluated classes that have objects.
        parameters: The node parameters that give `matches`.
        unevaluated_classes: The classes that the node reports, but `dataset` does not have.
        matches: The detections with `parameters`.
        counts: The counts of `matches`.
        default_counts: The counts with the default `score_threshold` for all classes, and the default `max_detections`.
        curves: The counts at each of `THRESHOLDS`.
    """

    dataset: Dataset
    split_name: str
    split: Split
    is_training_data: bool
    class_ids: list[int]
    class_thresholds: np.ndarray
    recommended_thresholds: dict[str, float]
    parameters: dict[str, Any]
    unevaluated_classes: list[str]
    matches: Matches
    counts: Counts
    default_counts: Counts
    curves: Counts

    @property
    def is_background_image(self) -> np.ndarray:
        """The mask of the images without an object, crowd or ignored region of the evaluated classes."""
        labeled_indices = np.concatenate([self.matches.objects.image_index, self.matches.regions.image_index])
        return np.bincount(labeled_indices, minlength=len(self.split)) == 0


def evaluate_deployment(
    detector: ReplayDetector,
    results: Sequence[Detections],
    dataset: Dataset,
    split_name: str,
    split: Split,
    nms_iou: float | None,
) -> Deployment:
    """Select a threshold for each class, and evaluate the node's post-processing with them.

    Args:
        detector: The detector that gave `results`. Its class filter and NMS type apply, but not its thresholds.
        results: Its detections in each image of `split`.
        dataset: The dataset of `split`.
        split_name: The name of `split`.
        split: The images and their ground truth.
        nms_iou: The node's `nms_iou`, or None for its default.
    """
    defaults = PostprocessSettings()
    settings = replace(
        defaults, **{name: getattr(detector.postprocess_settings, name) for name in _POSTPROCESS_PARAMETERS}
    )
    settings = replace(settings, nms_iou=defaults.nms_iou if nms_iou is None else nms_iou)
    reported_classes = settings.classes or detector.classes
    ids_by_name = dict(zip(reported_classes, match_dataset_classes(reported_classes, dataset)))
    class_count = len(dataset.classes)

    match_split = partial(match_detections, split, class_ids=[ids_by_name.get(name) for name in detector.classes])
    all_detections = detector.replay_frames(
        results, replace(settings, score_threshold=MIN_REPLAY_SCORE, max_detections=_UNLIMITED_DETECTIONS)
    )

    def detect_with(**overrides: Any) -> list[Detections]:
        return detector.raise_thresholds(results, all_detections, replace(settings, **overrides))

    curves = count_by_threshold(match_split(all_detections), class_count)
    class_thresholds = select_thresholds(curves, defaults.score_threshold)
    recommended = {
        name: float(class_thresholds[class_id])
        for name, class_id in ids_by_name.items()
        if class_id is not None and curves.objects[class_id, 0]
    }
    detections = detect_with(class_thresholds=recommended)
    limit_parameters = {}
    if any(item.truncated for item in detections):
        detections = detect_with(class_thresholds=recommended, max_detections=_UNLIMITED_DETECTIONS)
        limit_parameters["max_detections"] = min(_LIMIT_HEADROOM * max(map(len, detections)), _UNLIMITED_DETECTIONS)
    matches = match_split(detections)
    tile = detector.backend_settings.tile
    return Deployment(
        dataset=dataset,
        split_name=split_name,
        split=split,
        is_training_data=split_name == "train" and is_trained_on(detector.model.info.origin, dataset),
        class_ids=sorted({class_id for class_id in ids_by_name.values() if class_id is not None}),
        class_thresholds=class_thresholds,
        recommended_thresholds=recommended,
        parameters={
            **_select_changed_settings(detector.backend_settings, _BACKEND_PARAMETERS),
            **({"tile": tile} if tile or detector.model.info.tile else {}),
            **_select_changed_settings(settings, _POSTPROCESS_PARAMETERS),
            **limit_parameters,
            "score_threshold": defaults.score_threshold,
            # ROS cannot infer the type of an empty list.
            "class_thresholds": [f"{name}={score:g}" for name, score in recommended.items()] or [""],
        },
        unevaluated_classes=[name for name, class_id in ids_by_name.items() if class_id is None],
        matches=matches,
        counts=count_by_class(matches, class_count),
        default_counts=count_by_class(match_split(detect_with()), class_count),
        curves=curves,
    )


def _select_changed_settings(settings: Any, names: Sequence[str]) -> dict[str, Any]:
    defaults = type(settings)()
    return {name: getattr(settings, name) for name in names if getattr(settings, name) != getattr(defaults, name)}
