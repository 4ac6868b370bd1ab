"""mAP of the subjects of detector_rows.py, with each image of coco/val letterboxed into a 720p frame."""

import argparse
import re
from pathlib import Path

import cv2
import numpy as np

from comparison import Inputs
from detector_rows import prepare_model_files, prepare_peer_models
from edgeyolo_core import Detector
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation.coco_metrics import compute_coco_metrics
from edgeyolo_core.imaging.letterbox import apply_letterbox
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.structures.detections import Detections
from ultralytics_predictor import open_predictor

SCORE_THRESHOLD, NMS_IOU, MAX_DETECTIONS = 0.001, 0.65, 100


def run_detector(model_path, frame_paths):
    with Detector(
        model_path, score_threshold=SCORE_THRESHOLD, nms_iou=NMS_IOU, max_detections=MAX_DETECTIONS
    ) as detector:
        results = [detector(cv2.imread(str(path))) for path in frame_paths]
    return [np.column_stack([result.xyxy, result.score, result.class_id]) for result in results]


def run_predict(model_path, frame_paths):
    options = {"conf": SCORE_THRESHOLD, "iou": NMS_IOU, "max_det": MAX_DETECTIONS}
    with open_predictor(model_path, frame_paths[0].parent, **options) as predict:
        return predict(frame_paths)


def print_accuracies(inputs, pattern):
    dataset = read_dataset(inputs.data_directory / "coco")
    split = dataset.splits["val"]
    frame = np.empty((720, 1280, 3), np.uint8)
    frame_paths = [inputs.work_directory / f"coco_720p_{index}.bmp" for index in range(len(split))]
    letterboxes = []
    for index, path in enumerate(frame_paths):
        letterboxes.append(apply_letterbox(cv2.imread(str(split.get_image_path(index))), frame))
        cv2.imwrite(str(path), frame)
    model_paths = prepare_model_files(inputs)
    classes = ModelFile.read(model_paths["FP32"]).info.classes
    subjects = [(f"Detector, {name}", run_detector, path) for name, path in model_paths.items()]
    subjects += [(f"predict, {name}", run_predict, path) for name, path in prepare_peer_models(inputs).items()]
    for name, run_subject, model_path in subjects:
        if re.search(pattern, name):
            detections = [
                Detections(letterbox.unscale_boxes(rows[:, :4]), rows[:, 4], rows[:, 5].astype(np.intp), classes)
                for letterbox, rows in zip(letterboxes, run_subject(model_path, frame_paths))
            ]
            metrics = compute_coco_metrics(dataset, split, detections, classes).overall
            print(f"{name}: mAP {metrics['AP']:.2f}, mAP50 {metrics['AP50']:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path, help="Keeps the generated models and frames, as for compare.py.")
    parser.add_argument("--match", default="", help="Evaluate only the subjects that match this regular expression.")
    arguments = parser.parse_args()
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    print_accuracies(Inputs(arguments.data_directory.resolve(), arguments.work_directory.resolve()), arguments.match)
