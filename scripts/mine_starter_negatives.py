"""Copy a COCO dataset, and add the starter's hard negatives: mine_starter_negatives.py COCO_DIRECTORY OUTPUT_DIRECTORY.

DETR reviews each training image in which the starter has a false positive. A person that it finds and the labels lack
becomes an ignored region. The remaining false positives are cropped into new training images, four in each.
DETR needs the `prompts` extra and `timm`.
"""

from __future__ import annotations

import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, Callable, NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from edgeyolo_core import Detector
from edgeyolo_core.datasets.coco_writer import convert_xyxy_to_xywh
from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes, compute_pairwise_intersection

PERSON_CATEGORY_ID = 1
CROP_SIDE = 192
_STARTER_THRESHOLD = 0.2
_DETR_THRESHOLD = 0.5
_DETR_LONG_SIDE = 512
# A box that overlaps a person by more than this fraction of its area is a localization error, not a false positive.
_MAX_COVERAGE = 0.4
# A person with a smaller fraction inside a crop is an ignored region there.
_MIN_VISIBLE_FRACTION = 0.3

BoxDetector = Callable[[np.ndarray], np.ndarray]


class LabeledImage(NamedTuple):
    """BGR pixels, with the boxes of their people and a mask of those that are ignored regions."""

    pixels: np.ndarray
    xyxy: np.ndarray
    is_ignored: np.ndarray


def load_detr() -> BoxDetector:
    """Return a function that maps a BGR image to the boxes of the people that DETR detects in it."""
    import torch
    import transformers

    name = "facebook/detr-resnet-50"
    model = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
    size = {"max_height": _DETR_LONG_SIDE, "max_width": _DETR_LONG_SIDE}
    processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)

    @torch.inference_mode()
    def detect_people(image: np.ndarray) -> np.ndarray:
        outputs = model(**processor(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, _DETR_THRESHOLD, [image.shape[:2]])
        return result["boxes"][result["labels"] == PERSON_CATEGORY_ID].numpy().clip(0, image.shape[1::-1] * 2)

    return detect_people


def select_unlabeled_boxes(xyxy: np.ndarray, people_xyxy: np.ndarray) -> np.ndarray:
    """Return the rows of `xyxy` of which no box in `people_xyxy` covers more than `_MAX_COVERAGE`."""
    covered_areas = compute_pairwise_intersection(xyxy, people_xyxy).max(1, initial=0)
    return xyxy[covered_areas < _MAX_COVERAGE * compute_box_sizes(xyxy).prod(1)]


def crop_around_box(image: LabeledImage, box_xyxy: np.ndarray) -> LabeledImage:
    """Return a square of `CROP_SIDE` pixels around `box_xyxy`, which is scaled only if it or `image` does not fit."""
    image_wh = np.array(image.pixels.shape[1::-1])
    side = int(min(max(CROP_SIDE, 1.2 * compute_box_sizes(box_xyxy[None]).max()), *image_wh))
    left, top = (compute_box_centers(box_xyxy[None])[0] - side / 2).clip(0, image_wh - side).astype(int)
    pixels = cv2.resize(image.pixels[top : top + side, left : left + side], (CROP_SIDE, CROP_SIDE))
    xyxy = (image.xyxy - (left, top, left, top)).clip(0, side)
    visible_areas = compute_box_sizes(xyxy).prod(1)
    is_ignored = image.is_ignored | (visible_areas < _MIN_VISIBLE_FRACTION * compute_box_sizes(image.xyxy).prod(1))
    is_visible = compute_box_sizes(xyxy).min(1) >= 1
    return LabeledImage(pixels, xyxy[is_visible] * CROP_SIDE / side, is_ignored[is_visible])


def compose_grid(crops: list[LabeledImage]) -> LabeledImage:
    """Return one image with the four `crops` in two rows."""
    pixels = np.block([[[crop.pixels] for crop in row] for row in (crops[:2], crops[2:])])
    offsets = CROP_SIDE * np.array([(0, 0), (1, 0), (0, 1), (1, 1)])
    xyxy = np.concatenate([crop.xyxy + np.tile(offset, 2) for crop, offset in zip(crops, offsets)])
    return LabeledImage(pixels, xyxy, np.concatenate([crop.is_ignored for crop in crops]))


def add_hard_negatives(directory: Path, run_starter: BoxDetector, run_teacher: BoxDetector) -> tuple[int, int]:
    """Extend the train split in `directory`. Return the numbers of unlabeled people and of false positives."""
    annotation_path = directory / "annotations" / "instances_train.json"
    coco = json.loads(annotation_path.read_text())
    people_by_image = defaultdict(list)
    for annotation in coco["annotations"]:
        if annotation["category_id"] == PERSON_CATEGORY_ID:
            people_by_image[annotation["image_id"]].append([*annotation["bbox"], annotation["iscrowd"]])

    crops = []
    unlabeled_count = 0
    for record in tqdm(coco["images"], disable=None):
        pixels = cv2.imread(str(directory / "train" / record["file_name"]))
        assert pixels is not None, record["file_name"]
        people = np.reshape(people_by_image[record["id"]], (-1, 5))
        people_xyxy = np.concatenate([people[:, :2], people[:, :2] + people[:, 2:4]], 1)
        suspect_xyxy = select_unlabeled_boxes(run_starter(pixels), people_xyxy)
        if len(suspect_xyxy):
            unlabeled_xyxy = select_unlabeled_boxes(run_teacher(pixels), people_xyxy)
            unlabeled = LabeledImage(pixels, unlabeled_xyxy, np.ones(len(unlabeled_xyxy), bool))
            _add_annotations(coco, record["id"], unlabeled)
            unlabeled_count += len(unlabeled_xyxy)
            is_ignored = np.concatenate([people[:, 4] > 0, unlabeled.is_ignored])
            image = LabeledImage(pixels, np.concatenate([people_xyxy, unlabeled_xyxy]), is_ignored)
            crops += [crop_around_box(image, box) for box in select_unlabeled_boxes(suspect_xyxy, unlabeled_xyxy)]

    order = np.random.default_rng(0).permutation(len(crops))
    first_id = max(record["id"] for record in coco["images"]) + 1
    for image_id, indices in enumerate(np.resize(order, (-(-len(crops) // 4), 4)), first_id):
        grid = compose_grid([crops[index] for index in indices])
        file_name = f"negatives_{image_id}.jpg"
        cv2.imwrite(str(directory / "train" / file_name), grid.pixels)
        coco["images"].append({"id": image_id, "file_name": file_name, "width": 2 * CROP_SIDE, "height": 2 * CROP_SIDE})
        _add_annotations(coco, image_id, grid)
    for annotation_id, annotation in enumerate(coco["annotations"], 1):
        annotation["id"] = annotation_id
    annotation_path.write_text(json.dumps(coco))
    return unlabeled_count, len(crops)


def _add_annotations(coco: dict[str, Any], image_id: int, image: LabeledImage) -> None:
    for bbox, is_ignored in zip(convert_xyxy_to_xywh(image.xyxy).tolist(), image.is_ignored):
        annotation = {"image_id": image_id, "category_id": PERSON_CATEGORY_ID, "bbox": bbox, "iscrowd": int(is_ignored)}
        coco["annotations"].append(annotation)


if __name__ == "__main__":
    source_directory, output_directory = map(Path, sys.argv[1:])
    detr = load_detr()
    shutil.copytree(source_directory, output_directory, copy_function=shutil.copyfile)
    with Detector("starter", score_threshold=_STARTER_THRESHOLD) as starter:
        counts = add_hard_negatives(output_directory, lambda image: starter(image).xyxy, detr)
    print("DETR found {} unlabeled people, and confirmed {} false positives.".format(*counts))
