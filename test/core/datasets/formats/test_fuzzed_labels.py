"""Property tests: any label file content results in a valid dataset or a `UserError`."""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeyolo_core import UserError
from edgeyolo_core.datasets.coco_writer import write_coco
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.datasets.summary import format_dataset_summary
from fixtures.datasets import create_coco_content, create_voc_xml, write_files
from fixtures.native_formats import IMAGE_WH, create_label_files
from fixtures.text_mutations import generate_corrupt_bytes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

JPEG_BYTES = cv2.imencode(".jpg", np.zeros((100, 100, 3), np.uint8))[1].tobytes()
YOLO_FILES = {
    "data.yaml": "path: set\ntrain: [images, l.txt]\nval: x\nnc: 2\nnames:\n  0: a\n  1: 'b'\n",
    "l.txt": "images/1.jpg\nimages/1.jpg\n",
    "labels/1.txt": "0 0.5 0.5 0.2 0.2\n1 0.1 0.2 0.5 0.2 0.3 0.6\n",
    "images/1.jpg": JPEG_BYTES,
}
LABEL = {"bbox": [10, 20, 30, 40], "segmentation": [[10, 20, 40, 20, 40, 60]], "area": 600, "iscrowd": 0}
COCO_CONTENT = create_coco_content([LABEL], [(0, "a")])
COCO_CONTENT["images"][0]["split"] = "val"
COCO_CONTENT["categories"][0]["supercategory"] = "things"
COCO_FILES = {"l.json": json.dumps(COCO_CONTENT), "1.jpg": JPEG_BYTES}
VOC_FILES = {"Annotations/1.xml": create_voc_xml(), "JPEGImages/1.jpg": JPEG_BYTES, "ImageSets/Main/val.txt": "1\n"}
DATASETS_BY_FUZZED_FILE = {
    "data.yaml": YOLO_FILES,
    "l.txt": YOLO_FILES,
    "labels/1.txt": YOLO_FILES,
    "classes.txt": {"classes.txt": "a\nb\n", "1.jpg": JPEG_BYTES, "1.txt": YOLO_FILES["labels/1.txt"]},
    "l.json": COCO_FILES,
    "Annotations/1.xml": VOC_FILES,
    "ImageSets/Main/val.txt": VOC_FILES,
    "annotations/1.txt": {"annotations/1.txt": "10,20,5,8,1,4,0,1\n0,0,50,50,0,0,0,0\n", "images/1.jpg": JPEG_BYTES},
}
NATIVE_JPEG_BYTES = cv2.imencode(".jpg", np.zeros(IMAGE_WH[::-1], np.uint8))[1].tobytes()
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["id", "bbox", "name"]), inner),
    max_leaves=8,
)


def assert_valid_or_rejected(files):
    with tempfile.TemporaryDirectory() as directory:
        try:
            dataset = read_dataset(write_files(Path(directory, "sets/d"), files))
        except UserError:
            return
        output_text = "".join(
            [
                *dataset.problems.errors,
                *dataset.problems.warnings,
                *dataset.classes,
                format_dataset_summary(dataset, (64, 64)),
            ]
        )
        assert not set(output_text) & set("\0\x1b\r\x9b")
        for split in dataset.splits.values():
            assert ((split.xyxy >= 0) & (split.xyxy <= 100)).all()
            assert (split.xyxy[:, 2:] > split.xyxy[:, :2]).all()
            assert (np.isfinite(split.area) & (split.class_id < len(dataset.classes))).all()
        if not dataset.problems.errors:
            write_coco(dataset, Path(directory, "sets/all.json"))
            assert read_dataset(Path(directory, "sets/all.json")).problems.errors == []


@pytest.mark.parametrize("name", DATASETS_BY_FUZZED_FILE)
@given(data=st.data())
def test_read_dataset_validates_or_rejects_corrupt_file(name, data):
    assert_valid_or_rejected(
        {**DATASETS_BY_FUZZED_FILE[name], name: data.draw(generate_corrupt_bytes(DATASETS_BY_FUZZED_FILE[name][name]))}
    )


@given(st.sampled_from(["LabelMe", "CVAT for images", "CVAT for video", "MOT", "KITTI", "DOTA"]), st.data())
def test_read_dataset_validates_or_rejects_corrupt_native_file(format_name, data):
    files, images = create_label_files(format_name, [[("a", (10, 20, 30, 40)), ("b", (1, 2, 3, 4))]] * 2)
    name, content = next(iter(files.items()))
    files[name] = data.draw(generate_corrupt_bytes(content if isinstance(content, str) else json.dumps(content)))
    assert_valid_or_rejected({**files, **dict.fromkeys(images, NATIVE_JPEG_BYTES)})


@given(data=st.data())
def test_read_dataset_validates_or_rejects_arbitrary_coco_value(data):
    parent = content = json.loads(COCO_FILES["l.json"])
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not isinstance(parent[key], (dict, list)) or data.draw(st.integers(0, 5)) == 5:
            break
        parent = parent[key]
    parent[key] = data.draw(JSON_VALUES)
    assert_valid_or_rejected({**COCO_FILES, "l.json": content})
