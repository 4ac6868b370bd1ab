"""Accuracy and speed of tiling on VisDrone's people and cars: tiles.py MODEL DIRECTORY [--split val] [--tile 416].

MODEL has COCO's classes. Pedestrians and people count as person, and cars and vans as car. The subjects alternate on
each image. "nominal tiles" sets `input_size`, so that neither the tiles nor the full frame are adapted to the image.
mAP is measured on --split. Recall and precision are measured in a second pass, at the default thresholds on all splits.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeyolo_core import Detector
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.datasets.dataset import ANY_CLASS
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation.coco_metrics import compute_coco_metrics
from edgeyolo_core.structures.boxes import compute_pairwise_iou

CLASSES = ("person", "car")
VISDRONE_CLASS_INDICES = {"pedestrian": 0, "people": 0, "car": 1, "van": 1}
DETECTOR_SETTINGS = {"score_threshold": 0.01, "nms_iou": 0.5, "max_detections": 500, "classes": CLASSES}
MIN_IOU = 0.5
BOOTSTRAP_SAMPLE_COUNT = 2000


def load_people_and_cars(directory, split_name):
    dataset = read_dataset(Path(directory))
    split = dataset.splits[split_name]
    class_id_map = {dataset.classes.index(name): index for name, index in VISDRONE_CLASS_INDICES.items()}
    class_id_map[ANY_CLASS] = ANY_CLASS
    split = split.select_subset(np.ones(len(split), bool), np.isin(split.class_id, list(class_id_map)))
    split = replace(split, class_id=np.array([class_id_map[class_id] for class_id in split.class_id.tolist()]))
    return replace(dataset, classes=CLASSES, category_ids=(1, 2)), split


def run_detectors(detectors, split):
    """Return the detections in each image of `split`, and the total seconds, of each of the named `detectors`."""
    detections = {name: [] for name in detectors}
    durations_s = dict.fromkeys(detectors, 0.0)
    for index in range(len(split)):
        image = read_split_image(split, index)
        for name, detector in detectors.items():
            if index == 0:
                detector(image)
            start_time = time.perf_counter()
            detections[name].append(detector(image))
            durations_s[name] += time.perf_counter() - start_time
    return detections, durations_s


def evaluate_detectors(detectors, directory, split_name="val"):
    """Return the COCO metrics, and the mean "ms" per image, of each of the named `detectors`."""
    dataset, split = load_people_and_cars(directory, split_name)
    detections, durations_s = run_detectors(detectors, split)
    return {
        name: {
            **compute_coco_metrics(dataset, split, detections[name], CLASSES).overall,
            "ms": 1000 * durations_s[name] / len(split),
        }
        for name in detectors
    }


def evaluate_model(model, directory, split_name="val", **settings):
    with Detector(model, **DETECTOR_SETTINGS, **settings) as detector:
        return evaluate_detectors({"model": detector}, directory, split_name)["model"]


def match_detections(detections, xyxy, class_ids):
    """Return the index in `xyxy` of the object that each detection matches, or -1. An object has at most one match."""
    is_same_class = np.array(detections.names, str)[:, None] == np.array(CLASSES)[class_ids]
    ious = compute_pairwise_iou(detections.xyxy, xyxy) * is_same_class
    object_indices = np.full(len(detections), -1)
    for index, row in enumerate(ious):
        if row.max(initial=0) >= MIN_IOU:
            object_indices[index] = row.argmax()
            ious[:, object_indices[index]] = 0
    return object_indices


def count_matches(detections, split, index):
    """Return the counts of true positives, objects and detections for the image at `index`.

    An unmatched detection does not count if at least half of it lies in an ignored region.
    """
    rows = split.get_box_slice(index)
    xyxy, is_ignored = split.xyxy[rows], split.ignored[rows]
    is_matched = match_detections(detections, xyxy[~is_ignored], split.class_id[rows][~is_ignored]) >= 0
    boxes, regions = detections.xyxy[:, None], xyxy[is_ignored]
    intersection_wh = np.minimum(boxes[..., 2:], regions[:, 2:]) - np.maximum(boxes[..., :2], regions[:, :2])
    is_in_region = (2 * intersection_wh.clip(0).prod(2) >= (boxes[..., 2:] - boxes[..., :2]).prod(2)).any(1)
    return is_matched.sum(), (~is_ignored).sum(), (is_matched | ~is_in_region).sum()


def compare_recall(detectors, directory):
    """Print each detector's recall, its difference from the first's with a paired bootstrap interval, and precision."""
    counts = {name: [] for name in detectors}
    for split_name in read_dataset(Path(directory)).splits:
        _, split = load_people_and_cars(directory, split_name)
        for name, detections in run_detectors(detectors, split)[0].items():
            counts[name] += [count_matches(boxes, split, index) for index, boxes in enumerate(detections)]
    baseline = np.array(next(iter(counts.values())))
    samples = np.random.default_rng(0).integers(len(baseline), size=(BOOTSTRAP_SAMPLE_COUNT, len(baseline)))
    for name, image_counts in counts.items():
        match_count, object_count, detection_count = np.sum(image_counts, 0)
        differences = 100 * (image_counts - baseline)[samples, 0].sum(1) / baseline[samples, 1].sum(1)
        print(
            f"{name}, default thresholds, {len(baseline)} images: precision {match_count / detection_count:.2%}, "
            f"recall {match_count / object_count:.2%}, 95% interval of the recall difference "
            "{:+.2f} to {:+.2f}".format(*np.percentile(differences, (2.5, 97.5)))
        )


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("directory")
    parser.add_argument("--split", default="val")
    parser.add_argument("--tile", type=int, default=416)
    parser.add_argument("--backend", default="auto")
    return parser


def create_tiled_detectors(arguments, **settings):
    """Return a detector with nominal tiles, and one with adapted tiles."""
    settings = {"tile": arguments.tile, "backend": arguments.backend, **settings}
    adapted = Detector(arguments.model, **settings)
    return Detector(arguments.model, input_size="{}x{}".format(*adapted.model.info.default_wh), **settings), adapted


if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    nominal, adapted = create_tiled_detectors(arguments, **DETECTOR_SETTINGS)
    untiled = Detector(arguments.model, backend=arguments.backend, **DETECTOR_SETTINGS)
    detectors = {"no tiles": untiled, "nominal tiles": nominal, "adapted tiles": adapted}
    for name, metrics in evaluate_detectors(detectors, arguments.directory, arguments.split).items():
        print("{}: AP {AP:.2f}, AP50 {AP50:.2f}, {ms:.1f} ms".format(name, **metrics))
    for detector in (nominal, adapted):
        detector.postprocess_settings = PostprocessSettings(classes=CLASSES)
    compare_recall({"nominal tiles": nominal, "adapted tiles": adapted}, arguments.directory)
