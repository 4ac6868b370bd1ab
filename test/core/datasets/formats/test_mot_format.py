import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, write_files
from fixtures.native_formats import IMAGE_WH

ROW = "1,1,11,21,20,20"
PERSON, IGNORED = ("person", 10, 20, 30, 40), ("(person)", 10, 20, 30, 40)


def write_sequence(directory, rows, extra_files=(), names=("000001.jpg",)):
    images = {f"img1/{name}": IMAGE_WH for name in names}
    return write_files(directory, {"gt/gt.txt": rows, **images, **dict(extra_files)})


@pytest.mark.parametrize(
    ("columns", "expected_labels"),
    [
        ("", [PERSON]),
        (",-1", [PERSON]),
        (",1,4.48,5.5,0", [PERSON]),
        (",0,-1,-1,-1", [IGNORED]),
        (",1,1,0.2", [PERSON]),
        (",1,1,0", [IGNORED]),
        (",0,1,1", [IGNORED]),
        *((f",0,{class_number},1", [IGNORED]) for class_number in (2, 6, 7, 8, 12, 13)),
        *((f",0,{class_number},1", []) for class_number in (3, 9)),
    ],
)
def test_challenge_row_is_one_based_person_or_distractor(tmp_path, columns, expected_labels):
    dataset = read_dataset(write_sequence(tmp_path, f"{ROW},1,1,1\n{ROW}{columns}\n"))
    assert collect_labels(dataset) == {"000001.jpg": [PERSON, *expected_labels]}
    assert (dataset.classes, dataset.problems.errors) == (("person",), [])


@pytest.mark.parametrize(
    "row",
    [
        f"{ROW},1,1,0",
        "1 1 11 21 20 20",
        '"1","1","11","21","20","20"',
        "1;1;11;21;20;20;\r\n;;;",
        "1, 1, 11, 21, 20, 20,",
    ],
)
def test_row_variant_gives_same_box(tmp_path, row):
    assert collect_labels(read_dataset(write_sequence(tmp_path, row))) == {"000001.jpg": [PERSON]}


def test_cvat_export_is_zero_based_with_named_classes(tmp_path):
    rows = "0,-1,10,20,20,20,1,2,0.0\n1,-1,10,20,20,20,0,1,1.0"
    write_sequence(tmp_path, rows, {"gt/labels.txt": "zebra\ncat"}, ["000000.jpg", "000001.jpg"])
    assert list(collect_labels(read_dataset(tmp_path)).values()) == [[("cat", *PERSON[1:])], [("(zebra)", *PERSON[1:])]]


@pytest.mark.parametrize("names", [("0.jpg", "1.jpg"), ("f9.jpg", "f10.jpg")])
def test_frame_one_is_first_image_without_one_based_names(tmp_path, names):
    dataset = read_dataset(write_sequence(tmp_path, f"{ROW}\n2,1,1,1,5,5", names=names))
    assert collect_labels(dataset) == {names[0]: [PERSON], names[1]: [("person", 0, 0, 5, 5)]}


def test_boxes_beyond_image_give_one_warning(tmp_path):
    dataset = read_dataset(write_sequence(tmp_path, "1,1,-9,1,20,20\n1,2,91,1,20,20\n1,3,-50,1,20,20"))
    assert collect_labels(dataset) == {"000001.jpg": [("person", 0, 0, 10, 20), ("person", 90, 0, 100, 20)]}
    assert (dataset.problems.errors, len(dataset.problems.warnings)) == ([], 1)


def test_mot17_uses_each_labeled_sequence_once(tmp_path):
    for name in ("train/MOT17-02-DPM", "train/MOT17-02-SDP", "train/MOT17-04-DPM", "val/MOT17-05-DPM"):
        write_sequence(tmp_path / name, ROW, {"det/det.txt": "1,-1,1,1,5,5,0.9"})
    dataset = read_dataset(write_files(tmp_path, {"test/MOT17-01-DPM/img1/000001.jpg": IMAGE_WH}))
    assert {name: len(split) for name, split in dataset.splits.items()} == {"train": 2, "val": 1}


def test_mot17_sequence_with_copy_in_val_is_not_trained_on(tmp_path):
    for name in ("train/MOT17-02-DPM", "train/MOT17-04-DPM", "val/MOT17-02-SDP"):
        write_sequence(tmp_path / name, ROW)
    splits = read_dataset(tmp_path).splits
    assert {name: (len(split), split.get_image_path(0).parts[-3]) for name, split in splits.items()} == {
        "train": (1, "MOT17-04-DPM"),
        "val": (1, "MOT17-02-SDP"),
    }


@pytest.mark.parametrize(
    ("rows", "extra_files", "message"),
    [
        (f"{ROW},1,3,1", {}, "line 1: class 3, but only class 1"),
        (f"{ROW},1,3,1", {"gt/labels.txt": "a\nb"}, "line 1: class 3, but labels.txt names 2 classes"),
        (f"{ROW}\n1,2,3", {}, "line 2: 3 values"),
        (f"{ROW}\n1,2,x,4,5,6", {}, "line 2: 'x' is not a number"),
        (
            ROW,
            {"seqinfo.ini": "[Sequence]\nimDir=rgb\nimWidth=50\nimHeight=40", "rgb/000001.jpg": IMAGE_WH},
            "rgb/000001.jpg is 50x40",
        ),
    ],
)
def test_invalid_sequence_is_reported(tmp_path, rows, extra_files, message):
    (error,) = read_dataset(write_sequence(tmp_path, rows, extra_files)).problems.errors
    assert message in error


def test_invalid_seqinfo_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"seqinfo\.ini is invalid"):
        read_dataset(write_sequence(tmp_path, ROW, {"seqinfo.ini": "imDir"}))


def test_tud_campus_has_its_published_box_count(shared_directory):
    split = read_dataset(shared_directory / "data/tud-campus").splits["train"]
    assert (len(split), (~split.ignored).sum()) == (71, 359)
