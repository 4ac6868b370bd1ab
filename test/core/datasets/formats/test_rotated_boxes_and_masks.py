"""Rotated boxes and masks, in the layouts that CVAT, Encord, roLabelImg and YOLO OBB exports use."""

import numpy as np
import pytest

from edgeyolo_core.datasets.coco_writer import write_coco
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, create_coco_content, write_files

# A 50x10 box centered on (50, 40). The angle of a 3-4-5 triangle, with cosine 0.8 and sine 0.6, rotates its
# half-sides (25, 0) and (0, 5) to (20, 15) and (-3, 4).
BAR_XYWH = [25, 35, 50, 10]
ANGLE_DEGREES, ANGLE_RADIANS = 36.869898, 0.643501
ROTATED_CORNERS = [[33, 21], [73, 51], [67, 59], [27, 29]]
ROTATED_XYXY = (27, 21, 73, 59)
BNDBOX = "<bndbox><xmin>25</xmin><ymin>35</ymin><xmax>75</xmax><ymax>45</ymax></bndbox>"
MASK = {"bbox": BAR_XYWH, "iscrowd": 1, "segmentation": {"counts": [2535, 10, 7455], "size": [100, 100]}}


def create_coco_files(*annotations):
    return {"labels.json": create_coco_content(annotations)}


def create_voc_files(shape):
    return {"1.xml": f"<annotation><object><name>a</name>{shape}</object></annotation>"}


def create_cvat_coco_files(rotation, bbox=BAR_XYWH):
    attributes = {"occluded": False, "rotation": rotation}
    return create_coco_files({"bbox": bbox, "segmentation": [], "iscrowd": 0, "attributes": attributes})


def create_cvat_voc_files(rotation):
    pairs = (("track_id", 7), ("rotation", rotation))
    elements = "".join(f"<attribute><name>{name}</name><value>{value}</value></attribute>" for name, value in pairs)
    return create_voc_files(f"{BNDBOX}<attributes>{elements}</attributes>")


def format_robndbox(angle):
    return f"<robndbox><cx>50</cx><cy>40</cy><w>50</w><h>10</h><angle>{angle}</angle></robndbox>"


@pytest.fixture
def read_files(tmp_path):
    return lambda files: read_dataset(write_files(tmp_path / "dataset", {"1.jpg": (100, 100), **files}))


@pytest.mark.parametrize("create_files", [create_cvat_coco_files, create_cvat_voc_files])
@pytest.mark.parametrize(
    ("rotation", "expected_xyxy"),
    [(90.0, (45, 15, 55, 65)), ("270", (45, 15, 55, 65)), (-ANGLE_DEGREES, ROTATED_XYXY), ("", (25, 35, 75, 45))],
)
def test_cvat_rotation_gives_enclosing_box(read_files, create_files, rotation, expected_xyxy):
    dataset = read_files(create_files(rotation))
    assert collect_labels(dataset) == {"1.jpg": [("a", *expected_xyxy)]}
    assert dataset.problems.errors == dataset.problems.warnings == []


@pytest.mark.parametrize(
    "files",
    [
        create_cvat_coco_files(ANGLE_DEGREES),
        create_cvat_voc_files(ANGLE_DEGREES),
        create_coco_files(
            {"bbox": BAR_XYWH, "segmentation": [[25, 35, 75, 35, 75, 45, 25, 45]], "rotation": ANGLE_DEGREES}
        ),
        create_voc_files(format_robndbox(ANGLE_RADIANS)),
        {"classes.txt": "a", "1.txt": "0 0.33 0.21 0.73 0.51 0.67 0.59 0.27 0.29"},
    ],
    ids=["CVAT COCO", "CVAT VOC", "Encord", "roLabelImg", "YOLO OBB"],
)
def test_rotated_box_keeps_clockwise_corners_through_coco_export(read_files, tmp_path, files):
    write_coco(dataset := read_files(files), tmp_path / "all.json")
    for actual in (dataset, read_dataset(tmp_path / "all.json")):
        assert collect_labels(actual) == {"1.jpg": [("a", *ROTATED_XYXY)]}
        np.testing.assert_allclose(actual.splits["train"].polygon_points, ROTATED_CORNERS, atol=0.001)


@pytest.mark.parametrize("rotation", [0.0, 180.0, 360.0])
def test_identity_rotation_keeps_exact_coordinates_for_the_fingerprint(read_files, rotation):
    split = read_files(create_cvat_coco_files(rotation, [0.1, 0.2, 30.3, 40.7])).splits["train"]
    assert (split.xyxy.tolist(), len(split.polygon_points)) == ([[0.1, 0.2, 0.1 + 30.3, 0.2 + 40.7]], 0)


def test_box_is_clipped_after_rotation(read_files):
    dataset = read_files(create_cvat_coco_files(90, [-15, 35, 50, 10]))
    assert (collect_labels(dataset), dataset.problems.warnings) == ({"1.jpg": [("a", 5, 15, 15, 65)]}, [])


@pytest.mark.parametrize(
    "files",
    [
        create_coco_files(
            {"bbox": BAR_XYWH, "segmentation": [[25, 35, 75, 35, 75, 45]], "attributes": {"rotation": 90}}
        ),
        create_voc_files(BNDBOX + format_robndbox(1)),
    ],
)
def test_enclosing_box_is_not_rotated_again(read_files, files):
    assert collect_labels(read_files(files)) == {"1.jpg": [("a", 25, 35, 75, 45)]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (create_cvat_coco_files("left"), "annotation 1: rotation is 'left', but must be a number of degrees"),
        (create_cvat_coco_files(float("inf")), "rotation is 'inf'"),
        (create_cvat_voc_files("12,5"), "1.xml, line 1: rotation is '12,5'"),
        (create_cvat_coco_files(30, [50, 50, -20, 10]), "has a negative or undefined size"),
        (create_coco_files({"bbox": [*BAR_XYWH, 0.5]}), "its bbox has a fifth number"),
        (create_coco_files({"bbox": BAR_XYWH, "rotation": 30}), "does not state its unit or pivot"),
        (create_voc_files(format_robndbox(45)), "angle is 45, but must be in radians"),
        (create_voc_files("<robndbox><cx>1</cx></robndbox>"), "needs a robndbox with cx, cy, w, h, angle"),
        ({"classes.txt": "a", "1.txt": "0 0.5 0.4 0.5 0.1 45"}, "could be an angle, a score or a track id"),
    ],
)
def test_invalid_or_ambiguous_rotation_is_reported(read_files, files, message):
    (error,) = read_files(files).problems.errors
    assert message in error


@pytest.mark.parametrize(
    ("fields", "is_object"),
    [
        ({"attributes": {"occluded": False}}, True),
        ({"attributes": {"occluded": True, "iscrowd": False, "rotation": 90}}, True),
        ({"attributes": {"occluded": False, "iscrowd": True}}, False),
        ({"attributes": {"occluded": False, "is_crowd": "true"}}, False),
        ({"attributes": {"occluded": False}, "ignore": 1}, False),
        ({"attributes": {"occluded": False}, "segmentation": []}, False),
        ({"attributes": {"color": "red"}}, False),
        ({}, False),
    ],
)
def test_cvat_mask_is_an_object_and_a_crowd_is_ignored(read_files, fields, is_object):
    dataset = read_files(create_coco_files({**MASK, **fields}, {"bbox": [1, 2, 3, 4]}))
    assert collect_labels(dataset) == {"1.jpg": [("a" if is_object else "(a)", 25, 35, 75, 45), ("a", 1, 2, 4, 6)]}
    assert ["1 CVAT mask(s)" in warning for warning in dataset.problems.warnings] == ([True] if is_object else [])


def test_coco_reader_reports_file_with_only_crowd_annotations(read_files):
    (warning,) = read_files(create_coco_files(MASK, MASK)).problems.warnings
    assert "every annotation has iscrowd: 1" in warning
