import cv2
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.coco_writer import write_coco
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, create_coco_content, write_files

BOX = {"bbox": [10, 20, 30, 40]}


@pytest.fixture
def read_coco(tmp_path):
    return lambda content: read_dataset(write_files(tmp_path, {"labels.json": content, "1.jpg": (100, 100)}))


def test_coco_reader_maps_sparse_reordered_ids_to_names(tmp_path):
    categories = [(1, "a"), (7, "b"), (90, "c")]
    files = {
        "annotations/instances_train2017.json": create_coco_content([{**BOX, "category_id": 90}], categories),
        "annotations/val_fixed.json": create_coco_content([{**BOX, "category_id": 7}], categories[::-1]),
        "annotations/captions_val2017.json": {"images": []},
        "stats.json": {"images": 3},
        "train2017/1.jpg": (100, 100),
        "val2017/1.jpg": (100, 100),
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert (dataset.classes, dataset.category_ids) == (("a", "b", "c"), (1, 7, 90))
    assert [collect_labels(dataset, split)["1.jpg"][0][0] for split in ("train", "val")] == ["c", "b"]
    assert [split.get_image_path(0).parent.name for split in dataset.splits.values()] == ["train2017", "val2017"]


def test_coco_reader_accepts_crowd_mask_and_multipart_polygon(read_coco):
    squares = [[left, 0, left + 10, 0, left + 10, 10, left, 10] for left in (0, 30, 60)]
    squares[1] = [value + 20 for value in squares[1]]
    crowd = {**BOX, "iscrowd": 1, "segmentation": {"counts": "abc", "size": [100, 100]}}
    dataset = read_coco(create_coco_content([crowd, {"segmentation": squares}]))
    assert collect_labels(dataset) == {"1.jpg": [("(a)", 10, 20, 40, 60), ("a", 0, 0, 70, 30)]}
    assert cv2.contourArea(dataset.splits["train"].polygon_points) == 300


def test_validation_drops_polygon_that_mismatches_its_box(read_coco):
    dataset = read_coco(create_coco_content([{**BOX, "segmentation": [[0.1, 0.2, 0.4, 0.2, 0.4, 0.6]]}]))
    assert dataset.splits["train"].polygon_spans.tolist() == [[0, 0]]
    assert "only the box is used" in dataset.problems.warnings[0]


def test_coco_reader_drops_roboflow_supercategory(tmp_path):
    content = create_coco_content([{**BOX, "category_id": 1}], [(0, "pieces"), (1, "cone")])
    content["categories"][1]["supercategory"] = "pieces"
    files = {"valid/_annotations.coco.json": content, "valid/1.jpg": (100, 100)}
    dataset = read_dataset(write_files(tmp_path, files))
    assert (dataset.classes, list(dataset.splits)) == (("cone",), ["val"])


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ({**BOX, "category_id": 5}, "its category_id, 5, is not among"),
        ({**BOX, "image_id": 5}, "its image_id, 5, is not among"),
        ({"bbox": [1, 2, 3]}, "it needs"),
        ({"bbox": [1, 2, None, 4]}, "it needs"),
        ({"bbox": "1234"}, "it needs"),
        ({**BOX, "category_id": 1.5}, "it needs"),
        ({**BOX, "segmentation": [[1, 2, 3]]}, "it needs"),
        ({"bbox": [1, 2, float("nan"), 4]}, "the box (1, 2, nan, 6) has a negative or undefined size"),
    ],
)
def test_coco_reader_reports_invalid_annotation_by_id(read_coco, label, message):
    (error,) = read_coco(create_coco_content([BOX, label])).problems.errors
    assert f"labels.json, annotation 2: {message}" in error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"images": [\n{"id": 1,', "line 2, column 10"),
        ('{"images": [\n"éé" 1]}', "line 2, column 6: Missing a comma"),
        ('{"images": [' + "[" * 2000, "labels.json: its JSON exceeds the maximum nesting depth"),
        ({"images": []}, "no list of categories"),
        (create_coco_content([], [(1, "a"), (1, "b")]), "same id"),
        ({**create_coco_content([]), "annotations": {"1": BOX}}, "annotations is not a list"),
        (create_coco_content([], [(float("inf"), "a")]), "every category needs"),
        (create_coco_content([], [(1, None)]), "every category needs"),
        (create_coco_content([], [(1, "\x1b[32mcone")]), "without control characters"),
        (create_coco_content([], names=["elsewhere.jpg"]), "lists elsewhere.jpg, which is not in any nearby directory"),
    ],
)
def test_coco_reader_rejects_invalid_file(read_coco, content, message):
    with pytest.raises(UserError, match=message):
        read_coco(content)


@pytest.mark.parametrize("name", ["coco/annotations/instances_val.json", "visdrone"])
def test_write_coco_round_trips_real_dataset(shared_directory, tmp_path, name):
    def expand_any_class(class_name):
        return [f"({name})" for name in dataset.classes] if class_name == "(any)" else [class_name]

    def count_images_and_points(splits):
        return {split_name: (len(split), len(split.polygon_points)) for split_name, split in splits.items()}

    dataset = read_dataset(shared_directory / "data" / name)
    write_coco(dataset, tmp_path / "all.json")
    reloaded = read_dataset(tmp_path / "all.json")
    assert (reloaded.classes, reloaded.category_ids) == (dataset.classes, dataset.category_ids)
    assert reloaded.problems.warnings == []
    expected = {
        image: [(expanded, *xyxy) for class_name, *xyxy in boxes for expanded in expand_any_class(class_name)]
        for split in dataset.splits
        for image, boxes in collect_labels(dataset, split).items()
    }
    actual = {image: boxes for split in reloaded.splits for image, boxes in collect_labels(reloaded, split).items()}
    assert actual == expected
    assert count_images_and_points(reloaded.splits) == count_images_and_points(dataset.splits)
