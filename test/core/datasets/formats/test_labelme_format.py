import base64

import cv2
import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.coco_writer import write_coco
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, write_files
from fixtures.native_formats import IMAGE_WH, create_labelme_content

RECTANGLE = ("cat", "rectangle", [[10, 20], [30, 40]])
DIAMOND = [[20, 10], [30, 25], [20, 40], [10, 25]]


def read_shapes(directory, *shapes):
    return read_dataset(write_files(directory, {"a.json": create_labelme_content(*shapes), "a.jpg": IMAGE_WH}))


@pytest.mark.parametrize(
    ("shape_type", "points", "expected_xyxy", "expected_point_count"),
    [
        ("rectangle", [[30, 40], [10, 20]], (10, 20, 30, 40), 0),
        ("rectangle", [[10, 40], [30, 20]], (10, 20, 30, 40), 0),
        ("rectangle", [[10, 20], [30, 20], [30, 40], [10, 40]], (10, 20, 30, 40), 0),
        ("circle", [[50, 40], [53, 44]], (45, 35, 55, 45), 32),
        ("mask", [[10.4, 20], [29.4, 39]], (10, 20, 30, 40), 0),
        *((name, DIAMOND, (10, 10, 30, 40), 4) for name in ("polygon", None, "rotation", "oriented_rectangle")),
    ],
)
def test_shape_gives_enclosing_box(tmp_path, shape_type, points, expected_xyxy, expected_point_count):
    dataset = read_shapes(tmp_path, ("cat", shape_type, points))
    assert collect_labels(dataset) == {"a.jpg": [("cat", *expected_xyxy)]}
    assert np.diff(dataset.splits["train"].polygon_spans).item() == expected_point_count


def test_shapes_of_one_group_and_class_are_one_object(tmp_path):
    parts = [("cat", "polygon", DIAMOND, 0), ("cat", "polygon", [[60, 5], [70, 5], [70, 9]], 0)]
    dataset = read_shapes(tmp_path, *parts, ("bell", *RECTANGLE[1:], 0), RECTANGLE, (*RECTANGLE, 1))
    expected_labels = [("cat", 10, 5, 70, 40), ("bell", 10, 20, 30, 40), *[("cat", 10, 20, 30, 40)] * 2]
    assert (collect_labels(dataset)["a.jpg"], dataset.classes) == (expected_labels, ("bell", "cat"))
    assert dataset.problems.warnings == []


def test_reserved_labels_are_not_classes(tmp_path):
    dataset = read_shapes(tmp_path, ("__ignore__", "polygon", DIAMOND), ("_background_", "polygon", DIAMOND), RECTANGLE)
    assert collect_labels(dataset)["a.jpg"] == [("(any)", 10, 10, 30, 40), ("cat", 10, 20, 30, 40)]


@pytest.mark.parametrize(
    ("shape", "expected_regions"),
    [
        (("nose", "point", [[90, 70]]), []),
        (("cat", "point", [[15, 25]]), []),
        (("cat", "linestrip", [[90, 70], [95, 75]]), [("(cat)", 0, 0, *IMAGE_WH)]),
    ],
)
def test_object_with_only_point_or_line_is_not_background(tmp_path, shape, expected_regions):
    dataset = read_shapes(tmp_path, RECTANGLE, shape, shape)
    assert collect_labels(dataset)["a.jpg"] == [("cat", 10, 20, 30, 40), *expected_regions]
    assert dataset.classes == ("cat",)
    assert dataset.problems.warnings[0].startswith("2 point(s), line(s)")


@pytest.mark.parametrize(
    ("label_file", "image_path", "image"),
    [
        ("out/b.json", "..\\Photos\\A.JPG", "photos/a.jpg"),
        ("b.json", "C:\\Users\\me\\a.jpg", "a.jpg"),
        ("labels/a.json", "D:\\old\\b.jpg", "images/a.jpg"),
        ("a.json", "other.jpg", "a.jpg"),
    ],
)
def test_image_is_found_by_stem_or_image_path(tmp_path, label_file, image_path, image):
    content = create_labelme_content(RECTANGLE, imagePath=image_path)
    dataset = read_dataset(write_files(tmp_path, {label_file: content, image: IMAGE_WH, "other.jpg": IMAGE_WH}))
    assert dataset.splits["train"].get_image_path(0) == tmp_path / image


@pytest.mark.parametrize(
    ("image_path", "expected_image"), [("../right/a.jpg", "right/a.jpg"), ("../../original/a.jpg", "images/a.jpg")]
)
def test_image_path_in_dataset_precedes_image_of_same_name_in_another_directory(tmp_path, image_path, expected_image):
    images = dict.fromkeys(("d/images/a.jpg", "d/right/a.jpg", "original/a.jpg"), IMAGE_WH)
    write_files(tmp_path, {"d/labels/a.json": create_labelme_content(RECTANGLE, imagePath=image_path), **images})
    assert read_dataset(tmp_path / "d").splits["train"].get_image_path(0) == tmp_path / "d" / expected_image


def test_class_names_that_differ_only_in_case_give_warning(tmp_path):
    dataset = read_shapes(tmp_path, *((name, *RECTANGLE[1:]) for name in ("Red cone", "red cone", "red cone ", "cat")))
    (warning,) = dataset.problems.warnings
    assert dataset.classes == ("Red cone", "cat", "red cone")
    assert "--class-map 'Red cone=red cone'" in warning


def test_embedded_image_is_extracted_to_cache_and_refreshed(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEYOLO_CACHE", str(tmp_path / "cache"))
    for level in (10, 200):
        data = base64.b64encode(cv2.imencode(".png", np.full(IMAGE_WH[::-1], level, np.uint8))[1]).decode()
        content = create_labelme_content(RECTANGLE, imageData=data, imagePath="../../elsewhere.png")
        dataset = read_dataset(write_files(tmp_path / "d", {"a.json": content}))
        image_path = dataset.splits["train"].get_image_path(0)
        assert cv2.imread(str(image_path)).mean() == level
    assert tmp_path / "cache" in image_path.parents
    assert [path.name for path in (tmp_path / "d").iterdir()] == ["a.json"]
    write_coco(dataset, tmp_path / "out/all.json")
    assert collect_labels(read_dataset(tmp_path / "out/all.json")) == {"a.png": [("cat", 10, 20, 30, 40)]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_labelme_content(("cat", "blob", DIAMOND)), "shape 1: shape_type is 'blob'"),
        (create_labelme_content(RECTANGLE, ("cat", "rectangle", [[1, 2]])), "shape 2: it needs a label, and points"),
        (create_labelme_content(("", "polygon", DIAMOND)), "shape 1: it needs a label"),
        (create_labelme_content(RECTANGLE, imageWidth=50), "is 50x80, but it is 100x80"),
        ('{"imagePath": "a.jpg", "shapes": [', "a.json, line 1, column"),
    ],
)
def test_invalid_file_is_reported(tmp_path, content, message):
    (error,) = read_dataset(write_files(tmp_path, {"a.json": content, "a.jpg": IMAGE_WH})).problems.errors
    assert message in error


def test_single_file_is_rejected_with_hint(tmp_path):
    read_shapes(tmp_path, RECTANGLE)
    with pytest.raises(UserError, match=r"is a LabelMe file.*Pass its directory"):
        read_dataset(tmp_path / "a.json")
