"""Generates the datasets and checkpoints of verb_rows.py. Each is written once per work directory."""

from __future__ import annotations

import json
import os
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from comparison import Inputs, run_python, run_verb


def write_dataset(inputs: Inputs, dataset_format: str, image_count: int) -> Path:
    """Return a "COCO" or "YOLO" dataset whose val split repeats the images of coco/val up to `image_count`."""
    directory = inputs.work_directory / f"{dataset_format}_{image_count}"
    if directory.exists():
        return directory
    content = json.loads((inputs.data_directory / "coco/annotations/instances_val.json").read_text())
    annotations_by_image = defaultdict(list)
    for annotation in content["annotations"]:
        annotations_by_image[annotation["image_id"]].append(annotation)
    image_directory = directory / "val/images"
    image_directory.mkdir(parents=True)
    images, annotations = [], []
    source_count = len(content["images"])
    for index in range(image_count):
        image = content["images"][index % source_count]
        image_path = image_directory / f"{index}.jpg"
        if index < source_count:
            shutil.copyfile(inputs.data_directory / "coco/val" / image["file_name"], image_path)
        else:
            os.link(image_directory / f"{index % source_count}.jpg", image_path)
        images.append({**image, "id": index, "file_name": image_path.name})
        for annotation in annotations_by_image[image["id"]]:
            annotations.append({**annotation, "id": len(annotations) + 1, "image_id": index})
    content.update(images=images, annotations=annotations)
    if dataset_format == "COCO":
        (directory / "val/labels.json").write_text(json.dumps(content))
    else:
        _write_yolo_labels(content, directory)
    return directory


def _write_yolo_labels(content: dict[str, Any], directory: Path) -> None:
    class_ids = {category["id"]: index for index, category in enumerate(content["categories"])}
    rows: list[list[str]] = [[] for _ in content["images"]]
    for annotation in content["annotations"]:
        if not annotation["iscrowd"]:
            image = content["images"][annotation["image_id"]]
            left, top, width, height = annotation["bbox"]
            values = (left + width / 2, top + height / 2, width, height)
            sides = (image["width"], image["height"]) * 2
            coordinates = " ".join(f"{value / side:.6f}" for value, side in zip(values, sides))
            rows[image["id"]].append(f"{class_ids[annotation['category_id']]} {coordinates}\n")
    (directory / "val/labels").mkdir()
    for index, image_rows in enumerate(rows):
        (directory / f"val/labels/{index}.txt").write_text("".join(image_rows))
    names = [category["name"] for category in content["categories"]]
    # Ultralytics requires the key `train`.
    (directory / "data.yaml").write_text(json.dumps({"train": None, "val": "val/images", "names": names}))


def write_official_checkpoint(inputs: Inputs, network_name: str) -> tuple[Path, Path]:
    """Return an untrained checkpoint of `network_name` in the official format, and its model file."""
    checkpoint_path = inputs.work_directory / f"{network_name}.pth"
    model_path = checkpoint_path.with_suffix(".onnx")
    if not model_path.exists():
        run_python(Path(__file__).parents[1] / "nodes/random_checkpoint.py", network_name, checkpoint_path)
        run_verb("export", checkpoint_path, "-o", model_path)
    return checkpoint_path, model_path


def write_native_checkpoint(inputs: Inputs, network_name: str) -> Path:
    """Return an untrained checkpoint of the official network `network_name`, as `train` writes one."""
    checkpoint_path = inputs.work_directory / f"{network_name}.pt"
    if not checkpoint_path.exists():
        from edgeyolo_core.models.checkpoints.native import load_checkpoint, save_checkpoint

        save_checkpoint(checkpoint_path, load_checkpoint(write_official_checkpoint(inputs, network_name)[0]))
    return checkpoint_path
