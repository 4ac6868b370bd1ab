"""COCO detection metrics (mAP and recall), identical to pycocotools', and matching of class names to a dataset's."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.garbage_collection import suspend_garbage_collection
from edgeyolo_core.common.text_io import normalize_name
from edgeyolo_core.datasets.coco_writer import convert_xyxy_to_xywh, create_box_records
from edgeyolo_core.datasets.dataset import Dataset, Split
from edgeyolo_core.structures.detections import Detections

# The EdgeYOLO paper's settings. AP integrates over the low-confidence detections too.
EVALUATION_SETTINGS = PostprocessSettings(score_threshold=0.001, nms_iou=0.65, max_detections=100)
# Indices into COCO's IoU thresholds, 0.5:0.05:0.95.
_IOU_50_INDEX = 0
_IOU_75_INDEX = 5


@dataclass(frozen=True)
class ClassMetrics:
    """One class's count of ground-truth objects, and its AP in percent at IoU 0.5:0.95 and at IoU 0.5."""

    name: str
    objects: int
    ap: float | None
    ap50: float | None


@dataclass(frozen=True)
class CocoMetrics:
    """Overall and per-class metrics, in percent. A metric is None if it has no ground-truth object."""

    overall: dict[str, float | None]
    by_class: list[ClassMetrics]


def format_percentage(value: float | None) -> str:
    """Return the percentage `value` with one decimal, or a dash if it is None or NaN."""
    return "-" if value is None or np.isnan(value) else f"{value:.1f}"


def match_class_names(names: Sequence[str], target_names: Sequence[str]) -> list[int | None]:
    """Return the index of each of `names` in `target_names`, or None.

    A name without an exact match is compared after normalization and case folding, to the targets that have no exact
    match either.
    """
    exact_indices = {name: index for index, name in enumerate(target_names)}
    name_set = set(names)
    folded_indices = {
        normalize_name(name).casefold(): index for name, index in exact_indices.items() if name not in name_set
    }
    return [exact_indices.get(name, folded_indices.get(normalize_name(name).casefold())) for name in names]


def match_dataset_classes(model_classes: Sequence[str], dataset: Dataset) -> list[int | None]:
    """Return the class id in `dataset` of each of `model_classes`, or None. Raise `UserError` if none matches."""
    class_ids = match_class_names(model_classes, dataset.classes)
    if all(class_id is None for class_id in class_ids):
        raise UserError(
            f"The model and {dataset.name} share no class name. The model has: {', '.join(model_classes)}. The dataset "
            f"has: {', '.join(dataset.classes)}. `--class-map OLD=NEW` renames a dataset's class, and `edgeyolo export "
            "--classes` a model's."
        )
    return class_ids


@suspend_garbage_collection()
def compute_coco_metrics(
    dataset: Dataset, split: Split, detections: Sequence[Detections], model_classes: Sequence[str]
) -> CocoMetrics:
    """Evaluate `detections`, one entry per image of `split`, on those of `model_classes` that `dataset` has.

    Raises:
        UserError: `dataset` has none of `model_classes`.
    """
    class_ids = sorted({index for index in match_dataset_classes(model_classes, dataset) if index is not None})
    ground_truth = [record for _, record in create_box_records(split, class_ids)]
    predictions = _build_result_records(detections, dataset, range(len(split)), range(len(dataset.classes)))
    for record in predictions:
        record["area"] = record["bbox"][2] * record["bbox"][3]
    evaluator = COCOeval_faster(
        _create_coco_index(ground_truth, len(split), class_ids),
        _create_coco_index(predictions, len(split), class_ids),
        "bbox",
    )
    evaluator.params.maxDets = [max(1, *map(len, detections))]
    evaluator.evaluate()
    evaluator.accumulate()
    # Axes: IoU threshold, recall threshold (in precision only), class, and area range, of which 0 is all areas.
    precision = evaluator.eval["precision"][..., 0]
    recall = evaluator.eval["recall"][..., 0]
    overall = {
        "AP": _compute_mean_percent(precision[..., 0]),
        "AP50": _compute_mean_percent(precision[_IOU_50_INDEX, ..., 0]),
        "AP75": _compute_mean_percent(precision[_IOU_75_INDEX, ..., 0]),
        "AP small": _compute_mean_percent(precision[..., 1]),
        "AP medium": _compute_mean_percent(precision[..., 2]),
        "AP large": _compute_mean_percent(precision[..., 3]),
        "recall": _compute_mean_percent(recall[..., 0]),
    }
    object_counts = np.bincount(split.class_id[~split.ignored], minlength=len(dataset.classes)).tolist()
    by_class = [
        ClassMetrics(
            name=dataset.classes[class_id],
            objects=object_counts[class_id],
            ap=_compute_mean_percent(precision[:, :, index, 0]),
            ap50=_compute_mean_percent(precision[_IOU_50_INDEX, :, index, 0]),
        )
        for index, class_id in enumerate(class_ids)
    ]
    return CocoMetrics(overall, by_class)


def build_coco_results(dataset: Dataset, split: Split, detections: Sequence[Detections]) -> list[dict[str, Any]]:
    """Convert `detections` to the COCO results format, with the image ids and category ids of `split`.

    `split` belongs to `dataset`. Detections of a class without a category id are omitted.
    """
    image_ids = [json.loads(text) for text in split.image_ids]
    category_ids = split.category_ids or dict(zip(dataset.classes, dataset.category_ids))
    return _build_result_records(detections, dataset, image_ids, [category_ids.get(name) for name in dataset.classes])


def _build_result_records(
    detections: Sequence[Detections], dataset: Dataset, image_ids: Sequence[Any], category_ids: Sequence[int | None]
) -> list[dict[str, Any]]:
    """Return COCO result records. `category_ids` is indexed by the class ids of `dataset`."""
    model_category_ids = [
        None if index is None else category_ids[index]
        for index in match_class_names(detections[0].classes, dataset.classes)
    ]
    records = []
    for image_id, boxes in zip(image_ids, detections):
        rows = zip(boxes.class_id.tolist(), convert_xyxy_to_xywh(boxes.xyxy).tolist(), boxes.score.tolist())
        records += [
            {"image_id": image_id, "category_id": model_category_ids[class_id], "bbox": xywh, "score": confidence}
            for class_id, xywh, confidence in rows
            if model_category_ids[class_id] is not None
        ]
    return records


def _create_coco_index(annotations: list[dict[str, Any]], image_count: int, class_ids: Sequence[int]) -> COCO:
    """Return the index of `annotations`, which it numbers in place."""
    # Ids start at 1, since the evaluator treats a match with annotation 0 as no match.
    for annotation_id, annotation in enumerate(annotations, 1):
        annotation["id"] = annotation_id
    images = [{"id": image_id} for image_id in range(image_count)]
    categories = [{"id": class_id} for class_id in class_ids]
    return COCO({"images": images, "categories": categories, "annotations": annotations})


def _compute_mean_percent(values: np.ndarray) -> float | None:
    # The evaluator stores -1 for a class or area range without ground truth.
    valid_values = values[values > -1]
    return float(valid_values.mean() * 100) if valid_values.size else None
