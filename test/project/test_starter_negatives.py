"""scripts/mine_starter_negatives.py, with fake detectors."""

import json
import runpy
from pathlib import Path

import cv2
import numpy as np

SCRIPT = Path(__file__).parents[2] / "scripts" / "mine_starter_negatives.py"
LABELED, UNLABELED, TRIPOD = [10, 10, 50, 110], [330, 160, 370, 260], [250, 150, 290, 250]


def test_teacher_separates_unlabeled_people_from_hard_negatives(tmp_path):
    image = np.zeros((288, 384, 3), np.uint8)
    image[150:250, 250:290] = 255
    for name in ("train", "annotations"):
        (tmp_path / name).mkdir()
    cv2.imwrite(str(tmp_path / "train" / "a.png"), image)
    annotation_path = tmp_path / "annotations" / "instances_train.json"
    label = {"id": 1, "image_id": 7, "category_id": 1, "bbox": [10, 10, 40, 100], "iscrowd": 0}
    annotation_path.write_text(json.dumps({"images": [{"id": 7, "file_name": "a.png"}], "annotations": [label]}))

    counts = runpy.run_path(str(SCRIPT))["add_hard_negatives"](
        tmp_path, lambda _: np.array([LABELED, UNLABELED, TRIPOD]), lambda _: np.array([LABELED, UNLABELED])
    )

    assert counts == (1, 1)
    # The crop around the tripod starts at (174, 96), and fills all four cells of the new image.
    annotations = json.loads(annotation_path.read_text())["annotations"]
    assert [(item["image_id"], item["bbox"], item["iscrowd"]) for item in annotations] == [
        (7, [10, 10, 40, 100], 0),
        (7, [330, 160, 40, 100], 1),
        *[(8, [156 + left, 64 + top, 36, 100], 1) for top in (0, 192) for left in (0, 192)],
    ]
    grid = cv2.imread(str(tmp_path / "train" / "negatives_8.jpg"))
    assert grid[192 + 60 : 192 + 150, 192 + 80 : 192 + 110].min() > 240
    assert grid[:50].max() < 15
