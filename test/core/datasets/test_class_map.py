import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_valid_dataset
from fixtures.datasets import collect_labels, create_coco_content, write_files

CATEGORIES = [(3, "pedestrian"), (5, "person"), (7, "traffic light"), (9, "x=1")]


@pytest.fixture
def dataset_path(tmp_path):
    labels = [{"bbox": [category_id, 0, 10, 10], "category_id": category_id} for category_id, _ in CATEGORIES]
    return write_files(tmp_path, {"l.json": create_coco_content(labels, CATEGORIES), "1.jpg": (100, 100)})


@pytest.mark.parametrize(
    ("class_map", "expected_names"),
    [
        (["pedestrian=person"], ["person", "person", "traffic light", "x=1"]),
        (["pedestrian=person", " pedestrian = person"], ["person", "person", "traffic light", "x=1"]),
        (["pedestrian=person", "person=pedestrian"], ["person", "pedestrian", "traffic light", "x=1"]),
        (["pedestrian=person", "person=rider"], ["person", "rider", "traffic light", "x=1"]),
        (["traffic  light=red light", "x=1=y=2"], ["pedestrian", "person", "red light", "y=2"]),
        (["person=x=1"], ["pedestrian", "x=1", "traffic light", "x=1"]),
    ],
    ids=["merge", "repeated", "swap", "simultaneous", "spaces and equals signs", "merge into equals sign"],
)
def test_class_map_renames_boxes(dataset_path, class_map, expected_names):
    dataset = read_valid_dataset(dataset_path, class_map=class_map)
    assert [box[0] for box in collect_labels(dataset)["1.jpg"]] == expected_names
    assert dataset.classes == tuple(dict.fromkeys(expected_names))


def test_merged_class_keeps_category_id_of_its_name(dataset_path):
    dataset = read_valid_dataset(dataset_path, class_map=["pedestrian=person", "x=1=y"])
    assert dataset.category_ids == (5, 7, 9)
    assert dataset.splits["train"].category_ids == {"person": 5, "traffic light": 7, "y": 9}


def test_class_map_keeps_one_of_identical_boxes_and_any_class_regions(tmp_path):
    rows = "0,0,5,5,0,0,0,0\n1,1,5,5,1,1,0,0\n1,1,5,5,1,2,0,0\n1,1,5,5,1,4,0,0"
    files = {"annotations/1.txt": rows, "annotations/2.txt": "1,1,5,5,1,2,0,0"}
    write_files(tmp_path, {**files, "images/1.jpg": (9, 9), "images/2.jpg": (9, 9)})
    assert collect_labels(read_valid_dataset(tmp_path, class_map=["pedestrian=person", "people=person"])) == {
        "1.jpg": [("(any)", 0, 0, 5, 5), ("person", 1, 1, 6, 6), ("car", 1, 1, 6, 6)],
        "2.jpg": [("person", 1, 1, 6, 6)],
    }


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        (["person"], "'person' is not OLD=NEW"),
        (["pedestrain=person"], "'pedestrain' is not a class of .* Did you mean 'pedestrian'"),
        (["=person"], "The classes are: pedestrian, person, traffic light, x=1"),
        (["person=human", "human=agent"], "'human' is not a class"),
        (["person= "], "has no new name. To drop a class"),
        (["person=a", "person=b"], "renames 'person' to both 'a' and 'b'"),
        (["person=a,pedestrian=a"], "Repeat --class-map for each"),
        (["person=a\x1b"], "without control characters"),
    ],
)
def test_class_map_rejects_invalid_assignment(dataset_path, class_map, message):
    with pytest.raises(UserError, match=message):
        read_valid_dataset(dataset_path, class_map=class_map)
