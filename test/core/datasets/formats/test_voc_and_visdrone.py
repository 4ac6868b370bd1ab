import pytest

from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, create_voc_xml, write_files


def test_voc100_xml_and_coco_export_give_equal_labels(shared_directory):
    voc = read_dataset(shared_directory / "data/voc100")
    coco = read_dataset(shared_directory / "data/voc100/cvat_coco/instances_default.json")
    assert (voc.format, coco.format) == ("Pascal VOC", "COCO")
    voc_labels = {name: sorted(boxes) for name, boxes in collect_labels(voc).items()}
    assert voc_labels == {name: sorted(boxes) for name, boxes in collect_labels(coco).items()}
    assert (len(voc_labels), sum(map(len, voc_labels.values()))) == (100, 273)
    voc_holdout = set(collect_labels(voc.ensure_validation_split(), "val"))
    assert voc_holdout == set(collect_labels(coco.ensure_validation_split(), "val"))


def test_voc_reader_accepts_xml_next_to_images_in_split_directories(tmp_path):
    files = {"train/1.xml": create_voc_xml("R&amp;D", width=0), "valid/2.xml": create_voc_xml(prologue="\ufeff")}
    images = dict.fromkeys(["train/1.jpg", "train/empty.jpg", "valid/2.png"], (100, 100))
    dataset = read_dataset(write_files(tmp_path, {**files, **images}))
    assert collect_labels(dataset) == {"1.jpg": [("R&D", 10, 20.5, 30, 40)], "empty.jpg": []}
    assert collect_labels(dataset, "val") == {"2.png": [("cat", 10, 20.5, 30, 40)]}


def test_voc_image_sets_assign_splits(tmp_path):
    files = {"ImageSets/Main/trainval.txt": "a/1\na/2\na/4", "ImageSets/Main/Validation.txt": "a/2\r\n"}
    for index in (1, 2, 3):
        files.update({f"Annotations/a/{index}.xml": create_voc_xml(), f"JPEGImages/a/{index}.jpg": (100, 100)})
    dataset = read_dataset(write_files(tmp_path, files))
    assert [list(collect_labels(dataset, split)) for split in dataset.splits] == [["1.jpg"], ["2.jpg"]]
    assert "1 images are in no list" in dataset.problems.warnings[0]
    assert "1 images that do not exist, such as a/4" in dataset.problems.warnings[1]


@pytest.mark.parametrize(("train", "val"), [("default", "Validation"), ("train2024", "val_list")])
def test_voc_image_sets_accept_alternative_list_names(tmp_path, train, val):
    lists = {train: "1", val: "2", "cat_test": "1 -1\n2  1"}
    files = {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    for index in (1, 2):
        files.update({f"Annotations/{index}.xml": create_voc_xml(), f"JPEGImages/{index}.jpg": (100, 100)})
    dataset = read_dataset(write_files(tmp_path, files))
    assert {split: list(collect_labels(dataset, split)) for split in dataset.splits} == {
        "train": ["1.jpg"],
        "val": ["2.jpg"],
    }
    assert dataset.problems.warnings == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_voc_xml(xmax="wide"), "1.xml, line 3: 'wide' is not a number"),
        (create_voc_xml(xmax="5"), "1.xml, line 3: the box (10, 20.5, 5, 40) has a negative"),
        (create_voc_xml(name=""), "1.xml, line 3: an object needs a name"),
        (create_voc_xml(name="R&D"), "1.xml, line 3: not well-formed"),
        (create_voc_xml(width=200), "is 200x200, but it is 100x100"),
    ],
)
def test_voc_reader_reports_invalid_xml_by_file_and_line(tmp_path, content, message):
    (error,) = read_dataset(write_files(tmp_path, {"1.xml": content, "1.jpg": (100, 100)})).problems.errors
    assert message in error


@pytest.mark.parametrize(
    "definitions",
    ['[<!ENTITY x SYSTEM "{}/private">]', '[<!ENTITY % p SYSTEM "{}/private"> %p;]', 'SYSTEM "{}/private"'],
)
def test_voc_reader_rejects_external_entities(tmp_path, definitions):
    prologue = f"<!DOCTYPE annotation {definitions.format(tmp_path)}>"
    files = {
        "private": '<!ENTITY x "words">',
        "1.xml": create_voc_xml("cat&x;", prologue=prologue),
        "1.jpg": (100, 100),
    }
    dataset = read_dataset(write_files(tmp_path, files))
    (error,) = dataset.problems.errors
    assert "1.xml: its DOCTYPE has entities" in error
    assert dataset.classes == ()


def test_visdrone_reader_keeps_ignored_regions_and_reports_invalid_rows(tmp_path):
    rows = "0,0,50,50,0,0,0,0\n10,20,5,8,1,4,0,1,\n60,60,9,9,1,11,0,0\n1,1,5,5,1,12,0,0\n1,1,5,5\n"
    dataset = read_dataset(write_files(tmp_path, {"x-val/annotations/1.txt": rows, "x-val/images/1.jpg": (100, 100)}))
    expected = [("(any)", 0, 0, 50, 50), ("car", 10, 20, 15, 28), ("(any)", 60, 60, 69, 69)]
    assert collect_labels(dataset, "val") == {"1.jpg": expected}
    category_error, length_error = dataset.problems.errors
    assert "1.txt, line 4: category 12" in category_error
    assert "1.txt, line 5: 4 values" in length_error


@pytest.mark.parametrize("separator", [";", "\t"])
def test_visdrone_reader_accepts_spreadsheet_separators(tmp_path, separator):
    rows = "10,20,5,8,1,4,0,1,\r\n,,,,,,,,\r\n".replace(",", separator)
    dataset = read_dataset(write_files(tmp_path, {"x-val/annotations/1.txt": rows, "x-val/images/1.jpg": (100, 100)}))
    assert (collect_labels(dataset, "val"), dataset.problems.errors) == ({"1.jpg": [("car", 10, 20, 15, 28)]}, [])


def test_visdrone_reader_loads_every_row_of_real_dataset(shared_directory):
    dataset = read_dataset(shared_directory / "data/visdrone")
    row_count = sum(
        len(file.read_text().split()) for file in (shared_directory / "data/visdrone").glob("*/annotations/*.txt")
    )
    assert [len(split) for split in dataset.splits.values()] == [16, 50]
    assert sum(len(split.xyxy) for split in dataset.splits.values()) == row_count
