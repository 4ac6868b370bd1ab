"""F1 of thresholds selected on one random half of a split, on the other half: thresholds.py MODEL DATA [SPLIT]."""

import argparse
import threading
from pathlib import Path

import numpy as np

from edgeyolo_core import Detector
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation.coco_metrics import match_dataset_classes
from edgeyolo_core.evaluation.matching import match_detections
from edgeyolo_core.evaluation.split_detection import detect_in_split
from edgeyolo_core.evaluation.thresholds import THRESHOLDS, count_by_threshold, select_thresholds

PARTITION_COUNT = 50
DEFAULT_THRESHOLD = PostprocessSettings().score_threshold


def measure_held_out_f1(model, dataset, split):
    """Return the mean F1 in percent, over all objects and over classes, for each selection rule."""
    with Detector(model, score_threshold=THRESHOLDS[0], max_detections=100_000) as detector:
        detections = detect_in_split(detector, split, threading.Event())
    class_ids = match_dataset_classes(detector.classes, dataset)
    class_count = len(dataset.classes)

    def count_images(mask):
        subset = [detections[index] for index in np.flatnonzero(mask)]
        return count_by_threshold(match_detections(split.select_subset(mask), subset, class_ids), class_count)

    rules = {
        "Default": lambda curves: np.full(class_count, DEFAULT_THRESHOLD),
        "F1 maximum": lambda curves: np.where(
            curves.true_positives.any(1), THRESHOLDS[np.nan_to_num(curves.f1).argmax(1)], DEFAULT_THRESHOLD
        ),
        "Recommended": lambda curves: select_thresholds(curves, DEFAULT_THRESHOLD),
    }
    scores = {name: [] for name in rules}
    random = np.random.default_rng(1)
    for _ in range(PARTITION_COUNT):
        mask = random.permutation(len(split)) < len(split) // 2
        halves = [count_images(mask), count_images(~mask)]
        for selection_half, held_out_half in (halves, halves[::-1]):
            for name, rule in rules.items():
                counts = held_out_half[np.arange(class_count), THRESHOLDS.searchsorted(rule(selection_half))]
                scores[name].append((counts.sum_classes().f1, counts.f1[counts.objects > 0].mean()))
    return {name: 100 * np.mean(values, 0) for name, values in scores.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("split", nargs="?", default="val")
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.data, only_split=arguments.split)
    print("| Threshold | F1 | Mean F1 of the classes |\n|---|---|---|")
    for name, (f1, mean_f1) in measure_held_out_f1(arguments.model, dataset, dataset.splits[arguments.split]).items():
        print(f"| {name} | {f1:.1f} | {mean_f1:.1f} |")
