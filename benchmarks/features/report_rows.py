"""The rows for `eval`'s recommended thresholds and `--report`."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Iterator

import numpy as np

from comparison import Comparison, Inputs, run_verb
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation.coco_metrics import EVALUATION_SETTINGS, compute_coco_metrics
from edgeyolo_core.evaluation.deployment import evaluate_deployment
from edgeyolo_core.evaluation.replay_detector import ReplayDetector
from edgeyolo_core.evaluation.report.page import write_report
from edgeyolo_core.imaging.letterbox import Letterbox
from verb_inputs import write_dataset

_SMALL_IMAGE_COUNT = 300
_LARGE_IMAGE_COUNT = 5000
_CANDIDATE_COUNT = 400


def generate_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    model_path = inputs.import_model("yolox_nano", "yolox")
    report_directory = inputs.work_directory / "report"
    evaluate = partial(run_verb, "eval", model_path, "--data", write_dataset(inputs, "COCO", _SMALL_IMAGE_COUNT))
    yield Comparison(
        f"`eval --report`, YOLOX-Nano, {_SMALL_IMAGE_COUNT} images",
        partial(evaluate, "--report", report_directory),
        "`eval`",
        evaluate,
        "floor",
        min_rounds=2,
    )

    dataset = read_dataset(write_dataset(inputs, "COCO", _LARGE_IMAGE_COUNT))
    split = dataset.splits["val"]
    random = np.random.default_rng(0)
    with ReplayDetector(model_path, **asdict(EVALUATION_SETTINGS)) as detector:
        detections = [
            detector.postprocess(_create_candidates(split, index, random), [Letterbox(*[split.get_size_wh(index)] * 2)])
            for index in range(len(split))
        ]
    compute_metrics = partial(compute_coco_metrics, dataset, split, detections, detector.classes)
    metrics = compute_metrics()

    def write_full_report() -> None:
        deployment = evaluate_deployment(detector, detections, dataset, "val", split, None)
        write_report(report_directory, model_path.name, metrics, deployment)

    feature = f"Thresholds and report, {_LARGE_IMAGE_COUNT:,} images, 80 classes, synthetic detections"
    yield Comparison(feature, write_full_report, "Their COCO metrics", compute_metrics, "floor", min_rounds=2)


def _create_candidates(split: Split, image_index: int, random: np.random.Generator) -> np.ndarray:
    """Return a network output of perturbed labels, in which the less exact boxes score lower."""
    rows = split.get_box_slice(image_index)
    picks = random.integers(rows.start, max(rows.stop, rows.start + 1), _CANDIDATE_COUNT).clip(0, len(split.xyxy) - 1)
    error = random.random(_CANDIDATE_COUNT)
    sizes = np.tile(split.xyxy[picks, 2:] - split.xyxy[picks, :2], 2)
    xyxy = split.xyxy[picks] + random.normal(0, 0.1 + 0.3 * error[:, None], sizes.shape) * sizes
    class_id = np.where(random.random(_CANDIDATE_COUNT) < error / 4, random.integers(80), split.class_id[picks])
    score = np.maximum(np.exp(-30 * error), 0.03 * (1 - error))
    return np.column_stack([xyxy, score, class_id])[None].astype(np.float32)
