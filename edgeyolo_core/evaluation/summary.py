"""The results of an evaluation as terminal text and as JSON, and the caveats that apply to them."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from edgeyolo_core.common.params_format import format_params_file
from edgeyolo_core.common.text_io import escape_control_characters
from edgeyolo_core.datasets.summary import format_table
from edgeyolo_core.evaluation.coco_metrics import CocoMetrics, format_percentage
from edgeyolo_core.evaluation.deployment import Deployment
from edgeyolo_core.evaluation.replay_detector import MIN_REPLAY_SCORE

# With this many objects, the standard error of a recall of 50% is 9 points.
_MIN_RELIABLE_OBJECT_COUNT = 30
_MIN_USEFUL_F1 = 0.3
_MAX_LISTED_NAMES = 8


def format_summary(metrics: CocoMetrics, deployment: Deployment) -> str:
    """Return the tables of `metrics`, and the thresholds, node parameters and caveats of `deployment`."""
    by_class: list[list[object]] = [["Class", "Objects", "AP", "AP50", "Threshold", "Precision", "Recall"]]
    for class_id, item in zip(deployment.class_ids, metrics.by_class):
        counts = deployment.counts[class_id]
        by_class.append(
            [
                item.name,
                item.objects,
                *map(format_percentage, (item.ap, item.ap50)),
                f"{deployment.class_thresholds[class_id]:.2f}",
                *map(format_percentage, (100 * counts.precision, 100 * counts.recall)),
            ]
        )
    total = deployment.counts.sum_classes()
    paragraphs = [
        format_table(by_class),
        format_table([[name, format_percentage(value)] for name, value in metrics.overall.items()]),
        f"With these parameters, the node has precision {format_percentage(100 * total.precision)}, recall "
        f"{format_percentage(100 * total.recall)} and {total.false_positives / len(deployment.split):.2f} false "
        "positives per image:",
        format_params_file(deployment.parameters).rstrip(),
    ]
    for message, names in list_caveats(deployment):
        paragraphs.append(escape_control_characters(f"{message} {', '.join(abbreviate_names(names))}".rstrip()))
    return "\n" + "\n\n".join(paragraphs)


def create_json_summary(metrics: CocoMetrics, deployment: Deployment) -> dict[str, Any]:
    """Return `metrics` with the recommended thresholds of `deployment`, and each class's counts at its threshold."""
    summary = asdict(metrics)
    for class_id, item in zip(deployment.class_ids, summary["by_class"]):
        counts = deployment.counts[class_id]
        item.update(true_positives=int(counts.true_positives), false_positives=int(counts.false_positives))
    return {**summary, "recommended_thresholds": deployment.recommended_thresholds}


def abbreviate_names(names: list[str]) -> list[str]:
    """Return `names`, or if there are many, the first ones and the count of the others."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return [*names[:_MAX_LISTED_NAMES], f"and {omitted_count} more"] if omitted_count > 1 else names


def list_caveats(deployment: Deployment) -> list[tuple[str, list[str]]]:
    """Return the reasons to doubt the results of `deployment`, each as a message and the names that it applies to."""
    dataset, counts = deployment.dataset, deployment.counts
    object_counts = {dataset.classes[class_id]: counts.objects[class_id] for class_id in deployment.class_ids}
    rare_classes = [name for name, count in object_counts.items() if 0 < count < _MIN_RELIABLE_OBJECT_COUNT]
    absent_classes = [name for name, count in object_counts.items() if not count]
    weak_classes = [
        dataset.classes[class_id]
        for class_id in deployment.class_ids
        if counts.objects[class_id] >= _MIN_RELIABLE_OBJECT_COUNT and counts[class_id].f1 < _MIN_USEFUL_F1
    ]
    has_true_positives = deployment.curves.true_positives.any()
    caveats: list[tuple[object, str, list[str]]] = [
        (
            counts.objects.any() and not has_true_positives,
            f"The model finds none of the objects, even at a threshold of {MIN_REPLAY_SCORE}. Do not deploy it.",
            [],
        ),
        (
            has_true_positives and weak_classes,
            f"F1 is under {_MIN_USEFUL_F1:.0%} even at the recommended threshold. Train further, or for small objects "
            "try --tile. This applies to:",
            weak_classes,
        ),
        (
            deployment.is_training_data,
            "The model was trained on these images, so the metrics are optimistic and the thresholds may be too high.",
            [],
        ),
        (
            dataset.model_labeling,
            "The ground truth is model-labelled. Unless it was corrected, the metrics measure agreement with that "
            "model, not accuracy. The dataset says:",
            [dataset.model_labeling],
        ),
        (
            not deployment.is_background_image.any(),
            "No background images were evaluated, so the false positive rate in scenes without these classes is "
            "unknown. Add some images without objects to each split.",
            [],
        ),
        (
            rare_classes,
            f"Fewer than {_MIN_RELIABLE_OBJECT_COUNT} objects are too few for a reliable threshold. Label more of:",
            rare_classes,
        ),
        (absent_classes, "No ground truth, so the default threshold applies to:", absent_classes),
    ]
    return [(message, names) for applies, message, names in caveats if applies]
