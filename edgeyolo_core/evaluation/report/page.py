"""Writes the report of an evaluation as one HTML file, which needs neither a network nor scripts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.generated_file import write_generated_file
from edgeyolo_core.common.params_format import format_params_file
from edgeyolo_core.evaluation.coco_metrics import CocoMetrics, format_percentage
from edgeyolo_core.evaluation.deployment import Deployment
from edgeyolo_core.evaluation.matching import compute_confusion_matrix
from edgeyolo_core.evaluation.report import REPORT_FILE
from edgeyolo_core.evaluation.report.worst_images import select_worst_images
from edgeyolo_core.evaluation.summary import abbreviate_names, list_caveats
from edgeyolo_core.evaluation.thresholds import THRESHOLDS

# The lower edge of each bin of the false positives in an image.
_FALSE_POSITIVE_BINS = {"0": 0, "1": 1, "2": 2, "3 to 5": 3, "6 to 10": 6, "11 to 30": 11, "over 30": 31}
# COCO's area ranges, in square pixels.
_AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
_MAX_MATRIX_CLASSES = 100
_MAX_LISTED_CONFUSIONS = 8


def write_report(directory: Path, model_name: str, metrics: CocoMetrics, deployment: Deployment) -> Path:
    """Write the report of `model_name` into `directory`, and return the file's path.

    Raises:
        UserError: The file cannot be written.
        BadFrame: One of the worst images is no longer readable.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=format_percentage, points=_format_points, abbreviate=abbreviate_names)
    matches = deployment.matches
    false_image_indices = matches.detections.image_index[matches.is_false_positive]
    false_counts = np.bincount(false_image_indices, minlength=len(deployment.split))
    class_ids = sorted(deployment.class_ids, key=lambda class_id: -deployment.counts.objects[class_id])
    page = environment.get_template("index.html.jinja").render(
        model_name=model_name,
        metrics=metrics,
        class_metrics=dict(zip(deployment.class_ids, metrics.by_class)),
        deployment=deployment,
        class_ids=class_ids,
        names=deployment.dataset.classes,
        thresholds=THRESHOLDS,
        default_threshold=PostprocessSettings().score_threshold,
        params_file=format_params_file(deployment.parameters),
        caveats=list_caveats(deployment),
        confusion=_summarize_confusion(deployment, class_ids),
        false_positive_histogram=dict(
            zip(_FALSE_POSITIVE_BINS, np.histogram(false_counts, [*_FALSE_POSITIVE_BINS.values(), np.inf])[0])
        ),
        background_false_counts=false_counts[deployment.is_background_image],
        size_counts=_count_objects_by_size(deployment),
        worst_images=select_worst_images(deployment),
    )
    path = directory / REPORT_FILE
    # A path that is not UTF-8 leaves surrogates in a name.
    write_generated_file(path, page.encode(errors="backslashreplace").decode(), "<!-- {} -->")
    return path


def _format_points(x_values: np.ndarray, y_values: np.ndarray) -> str:
    """Return the `points` of an SVG polyline in a 200 x 200 plot, from fractions. A point with a NaN is skipped."""
    points = np.column_stack([x_values, 1 - y_values]) * 200
    points = points[~np.isnan(points).any(1)].round().astype(int).tolist()
    return " ".join(dict.fromkeys(f"{x},{y}" for x, y in points))


def _summarize_confusion(deployment: Deployment, class_ids: list[int]) -> dict[str, Any]:
    """Return the confusion matrix of those `class_ids` with an object or a detection, and its largest confusions."""
    background_id = len(deployment.dataset.classes)
    matrix = compute_confusion_matrix(deployment.matches, background_id)
    active_ids = [class_id for class_id in class_ids if matrix[class_id].any() or matrix[:, class_id].any()]
    shown_ids = [background_id, *active_ids[:_MAX_MATRIX_CLASSES]]
    pairs = [
        (int(matrix[true_id, predicted_id]), true_id, predicted_id)
        for true_id, predicted_id in np.argwhere(matrix[:-1, :-1]).tolist()
        if true_id != predicted_id
    ]
    return {
        "class_ids": shown_ids[1:],
        "omitted_count": len(active_ids) + 1 - len(shown_ids),
        "rows": matrix[np.ix_(shown_ids, shown_ids)].tolist(),
        "column_totals": matrix.sum(0)[shown_ids].tolist(),
        "pairs": sorted(pairs, key=lambda pair: -pair[0])[:_MAX_LISTED_CONFUSIONS],
    }


def _count_objects_by_size(deployment: Deployment) -> dict[str, int]:
    split = deployment.split
    areas = split.area[~split.ignored & np.isin(split.class_id, deployment.class_ids)]
    return {name: int(((low <= areas) & (areas <= high)).sum()) for name, (low, high) in _AREA_RANGES.items()}
