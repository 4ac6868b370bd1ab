"""Writes the evaluation report of a finished training run."""

from __future__ import annotations

import logging
import threading
from dataclasses import asdict, replace
from pathlib import Path

from edgeyolo_core.common.reference_backend import select_reference_backend
from edgeyolo_core.datasets.dataset import Dataset
from edgeyolo_core.evaluation.coco_metrics import EVALUATION_SETTINGS, compute_coco_metrics
from edgeyolo_core.evaluation.deployment import evaluate_deployment
from edgeyolo_core.evaluation.replay_detector import ReplayDetector
from edgeyolo_core.evaluation.split_detection import detect_in_split
from edgeyolo_core.evaluation.split_selection import subsample_split
from edgeyolo_core.inference.tile_runner import list_input_sizes
from edgeyolo_core.training import run_directory
from edgeyolo_core.training.recipe import Recipe

log = logging.getLogger(__name__)

_MAX_IMAGE_COUNT = 500
# Tiles and full frames together. It bounds the time, since the report runs on a CPU.
_MAX_INPUT_COUNT = 2000


def write_run_report(directory: Path, dataset: Dataset, recipe: Recipe) -> None:
    """Evaluate the model file of the run in `directory` on the val split of `dataset`, and write its report.

    The run is complete by then, so a failure is only logged.
    """
    model_path = directory / run_directory.MODEL_FILE
    try:
        log.info("Wrote %s, with the thresholds to deploy.", _evaluate_model(model_path, dataset, recipe))
    except Exception as error:  # noqa: BLE001 - the exit status must report the training
        log.warning(
            "Warning: %s is complete, but its report failed: %s\nWrite it with `edgeyolo eval --report`.",
            model_path,
            error,
        )


def _evaluate_model(model_path: Path, dataset: Dataset, recipe: Recipe) -> Path:
    # Imported here, so that a missing Jinja2 does not prevent training.
    from edgeyolo_core.evaluation.report.page import write_report

    report_directory = model_path.with_name(run_directory.REPORT_DIRECTORY)
    run_directory.check_no_symlinks(report_directory, ["*"])
    settings = asdict(replace(EVALUATION_SETTINGS, max_detections=recipe.max_detections))
    # "auto" could build a TensorRT engine, which takes minutes.
    with ReplayDetector(model_path, backend=select_reference_backend(), threads=recipe.threads, **settings) as detector:
        split = dataset.splits["val"]
        inputs_per_image = len(list_input_sizes(detector.model, detector.backend_settings, split.get_size_wh(0)))
        split = subsample_split(split, min(_MAX_IMAGE_COUNT, _MAX_INPUT_COUNT // inputs_per_image))
        detections = detect_in_split(detector, split, threading.Event())
    metrics = compute_coco_metrics(dataset, split, detections, detector.classes)
    deployment = evaluate_deployment(detector, detections, dataset, "val", split, nms_iou=None)
    return write_report(report_directory, model_path.name, metrics, deployment)
