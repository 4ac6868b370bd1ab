import re

import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, write_files

BOX_ROW = "0 0.5 0.5 0.2 0.2\n"
EXPECTED_BOX = ("a", 40, 40, 60, 60)


@pytest.fixture
def read_yolo(tmp_path):
    def read_yolo(label=BOX_ROW, config="train: images\nnames: [a, b, c]\n", **extra_files):
        files = {"data.yaml": config, "images/1.jpg": (100, 100), "labels/1.txt": label}
        return read_dataset(write_files(tmp_path, {**files, **extra_files}))

    return read_yolo


def test_yolo_reader_accepts_boxes_and_polygons_in_one_file(read_yolo):
    dataset = read_yolo("1 0.5 0.5 0.2 0.2\n0 0.1 0.2 0.5 0.2 0.3 0.6\n")
    assert collect_labels(dataset) == {"1.jpg": [("b", 40, 40, 60, 60), ("a", 10, 20, 50, 60)]}
    assert dataset.splits["train"].polygon_points.round().tolist() == [[10, 20], [50, 20], [30, 60]]


def test_empty_blank_or_missing_label_file_is_background(read_yolo):
    images = {f"images/{index}.jpg": (100, 100) for index in (2, 3, 4)}
    dataset = read_yolo(**images, **{"labels/2.txt": "", "labels/3.txt": "\n \r\n"})
    assert collect_labels(dataset) == {"1.jpg": [EXPECTED_BOX], "2.jpg": [], "3.jpg": [], "4.jpg": []}
    (warning,) = dataset.problems.warnings
    assert re.fullmatch(r"Images without a label file are used as background: .*/4\.jpg\.", warning)


@pytest.mark.parametrize(
    "label", ["\ufeff0 0.5 0.5 0.2 0.2\r\n\r\n", " 0.0\t.5  5e-1 0.2 0.2 ", "\r0 0.5 0.5 0.2 0.2\r"]
)
def test_yolo_reader_accepts_bom_and_whitespace_variants(read_yolo, label):
    assert collect_labels(read_yolo(label)) == {"1.jpg": [EXPECTED_BOX]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3 0.5 0.5 0.2 0.2", "class 3, but data.yaml names 3 classes (0 to 2)"),
        ("-1 0.5 0.5 0.2 0.2", "class -1"),
        ("0.5 0.5 0.5 0.2 0.2", "class 0.5"),
        ("cone 0.5 0.5 0.2 0.2", "'cone' is not a number"),
        ("0 0,5 0,5 0,2 0,2", "'0,5' is not a number. Write decimals with a point"),
        ("0 nan 0.5 0.2 0.2", "'nan' is not a number"),
        ("0 0.5 0.5 0.2", "4 numbers"),
        ("0 0.5 0.5 0.2 0.2 0.97", "6 numbers"),
        ("0 50 50 20 20", "50 is not a normalized coordinate"),
        ("0 0.5 0.5 -0.2 0.2", "the box (60, 40, 40, 60) has a negative"),
        ("0 1.3 0.5 0.2 0.2", "the box (120, 40, 140, 60) is outside its 100x100 image"),
    ],
)
def test_yolo_reader_reports_invalid_row_by_file_and_line(read_yolo, row, message):
    (error,) = read_yolo(f"{BOX_ROW}\n{row}\n").problems.errors
    assert f"labels/1.txt, line 3: {message}" in error


def test_yolo_reader_warns_about_skipped_and_clipped_labels(read_yolo):
    dataset = read_yolo("0 0.5 0.5 0 0.2\n0 0.95 0.5 0.2 0.2\n", **{"labels/lost.txt": BOX_ROW})
    assert collect_labels(dataset) == {"1.jpg": [("a", 85, 40, 100, 60)]}
    orphan, empty, clipped = dataset.problems.warnings
    assert "lost.txt matches no image" in orphan
    assert "line 1: the box (50, 40, 50, 60) has zero area" in empty
    assert "line 2: the box (85, 40, 105, 60) extends beyond" in clipped


def test_data_yaml_class_names_stay_strings(read_yolo):
    assert read_yolo(config="train: images\nnames:\n  1: no\n  0: 007\n  2: 锥桶\n").classes == ("007", "no", "锥桶")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("train: images\nnc: 3\nnames: [a, b]", "nc is 3, but names has 2"),
        ("train: images\nnames: {0: a, 2: b}", "without gaps"),
        ("train: images\nnames: [a, a]", "two classes 'a'"),
        ("train: images\nnames: [a]\nnames: [b]", "line 3: 'names' is given twice"),
        ("train: images\nnames: [a", "line 2"),
        ("train: images", "must list the classes"),
        ("train: absent\nnames: [a]", "train is absent, which does not exist"),
        ("train: images\nnames: [cône]".encode("cp1252"), "not UTF-8"),
    ],
)
def test_yolo_reader_rejects_invalid_data_yaml(read_yolo, config, message):
    with pytest.raises(UserError, match=message):
        read_yolo(config=config)


def test_kpt_shape_prevents_parsing_keypoints_as_polygon(read_yolo):
    dataset = read_yolo("0 0.5 0.5 0.2 0.2 0.1 0.1 2 0.9 0.9 2", "train: images\nnames: [a]\nkpt_shape: [2, 3]")
    assert collect_labels(dataset) == {"1.jpg": [EXPECTED_BOX]}


def test_yolo_reader_reports_label_file_matching_two_images(read_yolo):
    assert "matches both" in read_yolo(**{"images/1.png": (100, 100)}).problems.errors[0]


def test_yolo_reader_reports_split_without_label_files(tmp_path):
    files = {"data.yaml": "train: images\nnames: [a]", "images/1.jpg": (9, 9), "txt/1.txt": BOX_ROW}
    assert "No image in train has a label file" in read_dataset(write_files(tmp_path, files)).problems.errors[0]


def test_yolo_reader_accepts_labelimg_class_list(tmp_path):
    dataset = read_dataset(write_files(tmp_path, {"classes.txt": "a\nb\n", "1.jpg": (100, 100), "1.txt": BOX_ROW}))
    assert (collect_labels(dataset), dataset.problems.warnings) == ({"1.jpg": [EXPECTED_BOX]}, [])


def test_yolo_reader_loads_real_roboflow_export(shared_directory):
    dataset = read_dataset(shared_directory / "data/cones")
    counts = {name: (len(split), len(split.xyxy)) for name, split in dataset.splits.items()}
    assert (counts, dataset.classes) == ({"train": (435, 1017), "val": (124, 300)}, ("cone", "cube"))
    assert dataset.problems.errors == []


@pytest.mark.parametrize(
    "files",
    [
        {"images/1.jpg": (100, 100), "labels/1.txt": BOX_ROW, "notes.json": {"categories": [{"id": 0, "name": "a"}]}},
        {"images/1.jpg": (100, 100), "annotations/1.txt": BOX_ROW, "params.yaml": "namespace: robot"},
        {
            "Images/1.jpg": (100, 100),
            "Labels/1.txt": BOX_ROW,
            "run/last.pt": "",
            "run/recipe.yaml": "",
            "run/predictions.jpg": (9, 9),
        },
    ],
    ids=["Label Studio", "not VisDrone", "with a run inside"],
)
def test_yolo_reader_accepts_other_class_list_layouts(tmp_path, files):
    dataset = read_dataset(write_files(tmp_path, {"classes.txt": "a", **files}))
    assert (collect_labels(dataset), dataset.problems.warnings) == ({"1.jpg": [EXPECTED_BOX]}, [])


def test_unlabeled_image_with_unread_label_file_is_an_error(read_yolo):
    (error,) = read_yolo(**{"images/2.jpg": (9, 9), "txt/2.txt": BOX_ROW}).problems.errors
    assert re.search(r"2\.jpg has no YOLO label file, but .*txt/2\.txt may contain", error)


def test_unreferenced_images_produce_a_warning(read_yolo):
    (warning,) = read_yolo(**{"day2/1.jpg": (9, 9), "day2/2.jpg": (9, 9)}).problems.warnings
    assert re.fullmatch(r"Images that .* are not used: .*day2/1\.jpg and 1 more\.", warning)
