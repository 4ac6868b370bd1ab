"""Writes all splits of a dataset as one COCO JSON file."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from edgeyolo_core.common.atomic_write import replace_atomically
from edgeyolo_core.datasets.dataset import ANY_CLASS, Dataset, Split


def convert_xyxy_to_xywh(xyxy: np.ndarray) -> np.ndarray:
    """Convert the (n, 4) boxes `xyxy` to COCO's left, top, width and height."""
    return np.concatenate([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]], 1)


def create_box_records(split: Split, class_ids: range | list[int]) -> list[tuple[int, dict[str, Any]]]:
    """Return a (box index, COCO annotation) pair for each box of `split`.

    `image_id` and `category_id` are indices into the dataset. COCO has no ignored region for all classes, so such a box
    becomes one crowd annotation for each of `class_ids`.
    """
    xywh = convert_xyxy_to_xywh(split.xyxy).round(4)
    columns = (split.box_image_indices, split.class_id, xywh, split.area.round(4), split.ignored)
    rows = zip(*(column.tolist() for column in columns))
    records = []
    for box_index, (image_index, box_class_id, bbox, area, ignored) in enumerate(rows):
        for class_id in class_ids if box_class_id == ANY_CLASS else [box_class_id]:
            record = {"image_id": image_index, "category_id": class_id, "bbox": bbox, "area": area}
            record["iscrowd"] = int(ignored)
            records.append((box_index, record))
    return records


def write_coco(dataset: Dataset, path: Path) -> None:
    """Write `dataset` atomically to the COCO JSON file `path`.

    Each `file_name` is relative to the directory of `path`. Images are renumbered only if their ids are not unique.
    """
    image_ids = [json.loads(text) for split in dataset.splits.values() for text in split.image_ids]
    if len(set(map(str, image_ids))) < len(image_ids):
        image_ids = list(range(1, len(image_ids) + 1))
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    output_directory = path.resolve().parent
    for name, split in dataset.splits.items():
        split_image_ids = image_ids[len(images) : len(images) + len(split)]
        for image_index, (image_id, (width, height)) in enumerate(zip(split_image_ids, split.sizes_wh.tolist())):
            file_name = os.path.relpath(split.get_image_path(image_index), output_directory)
            images.append({"id": image_id, "file_name": file_name, "width": width, "height": height, "split": name})
        for box_index, record in create_box_records(split, range(len(dataset.classes))):
            points = split.polygon_points[slice(*split.polygon_spans[box_index])]
            polygon = points.astype(float).round(2).ravel().tolist()
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    **record,
                    "image_id": split_image_ids[record["image_id"]],
                    "category_id": dataset.category_ids[record["category_id"]],
                    "segmentation": [polygon] if polygon else [],
                }
            )
    categories = [{"id": category_id, "name": name} for category_id, name in zip(dataset.category_ids, dataset.classes)]
    content = {
        "info": {"description": dataset.model_labeling or dataset.name},
        "categories": categories,
        "images": images,
        "annotations": annotations,
    }
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content))
