import pytest

from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, write_files
from fixtures.native_formats import IMAGE_WH, create_dota_row, create_kitti_row

BOX = (10, 20, 30, 40)
KITTI_ROW, DOTA_ROW = create_kitti_row("Car", BOX), create_dota_row("ship", BOX)


def read_rows(directory, rows):
    return read_dataset(write_files(directory, {"labels/1.txt": rows, "images/1.jpg": IMAGE_WH}))


def test_kitti_dont_care_is_ignored_region_and_score_is_accepted(tmp_path):
    rows = "DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1000 -1000 -1000 -10\n" + KITTI_ROW.replace("\n", " 0.9")
    dataset = read_rows(tmp_path, rows)
    assert (collect_labels(dataset), dataset.classes) == ({"1.jpg": [("(any)", 1, 2, 3, 4), ("Car", *BOX)]}, ("Car",))


def test_kitti_image_sets_select_val_and_testing_is_unused(tmp_path):
    files = {"ImageSets/val.txt": "000001\n", "ImageSets/test.txt": "000000\n", "testing/image_2/000000.png": IMAGE_WH}
    for stem in ("000000", "000001"):
        files.update({f"training/label_2/{stem}.txt": KITTI_ROW, f"training/calib/{stem}.txt": "P0:" + " 0" * 12})
        files.update({f"training/image_{camera}/{stem}.png": IMAGE_WH for camera in (2, 3)})
    dataset = read_dataset(write_files(tmp_path, files))
    assert {name: [split.get_image_path(0), len(split)] for name, split in dataset.splits.items()} == {
        "train": [tmp_path / "training/image_2/000000.png", 1],
        "val": [tmp_path / "training/image_2/000001.png", 1],
    }


def test_dota_header_is_skipped_and_only_truncated_objects_are_ignored(tmp_path):
    rows = "imagesource:GoogleEarth\r\ngsd:null\r\n20 10 30 25 20 40 10 25 plane\n"
    dataset = read_rows(tmp_path, rows + "".join(create_dota_row("ship", BOX, difficulty) for difficulty in (1, 2)))
    assert collect_labels(dataset) == {"1.jpg": [("plane", 10, 10, 30, 40), ("ship", *BOX), ("(ship)", *BOX)]}
    assert dataset.splits["train"].polygon_points[:4].ravel().tolist() == [20, 10, 30, 25, 20, 40, 10, 25]


@pytest.mark.parametrize(
    ("label_file", "image"),
    [
        ("1.txt", "1.jpg"),
        ("labels/1.txt", "1.jpg"),
        ("labels/a/1.txt", "images/a/1.jpg"),
        ("data_object_label_2/training/label_2/1.txt", "data_object_image_2/training/image_2/1.jpg"),
        ("train/labelTxt-v1.0/labelTxt/1.txt", "train/images/part1/1.jpg"),
    ],
)
def test_label_file_is_paired_with_image(tmp_path, label_file, image):
    files = {label_file: DOTA_ROW, label_file.replace("1.txt", "readme.txt"): "Ships", image: IMAGE_WH}
    dataset = read_dataset(write_files(tmp_path, files))
    assert (collect_labels(dataset), dataset.problems.errors) == ({"1.jpg": [("ship", *BOX)]}, [])


@pytest.mark.parametrize(
    ("label_directory", "image_directory", "other_directory"),
    [
        ("annotations_val", "images_val", "images_train"),
        ("annotations_val", "imgs", "images_train"),
        ("cam2_annotations", "cam2_images", "cam1_images"),
    ],
)
def test_label_directory_is_paired_with_image_directory_of_similar_name(
    tmp_path, label_directory, image_directory, other_directory
):
    images = {f"{directory}/1.jpg": IMAGE_WH for directory in (image_directory, other_directory)}
    (split,) = read_dataset(write_files(tmp_path, {f"{label_directory}/1.txt": KITTI_ROW, **images})).splits.values()
    assert split.get_image_path(0) == tmp_path / image_directory / "1.jpg"


@pytest.mark.parametrize(
    ("images", "message"),
    [(["images/train/1.jpg"], "has no image"), (["images/val/1.jpg", "images/val/1.png"], "matches both")],
)
def test_label_file_without_unique_image_in_its_split_is_an_error(tmp_path, images, message):
    write_files(tmp_path, {"labels/val/1.txt": KITTI_ROW, **dict.fromkeys(images, IMAGE_WH)})
    (error,) = read_dataset(tmp_path).problems.errors
    assert message in error


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (KITTI_ROW + "Car 0 0 0 1 2 3 4", "line 2: 7 values after the class name"),
        (KITTI_ROW + create_kitti_row("Type 3", BOX), "line 2: truncation is 3"),
        (create_kitti_row("Car", ("1,5", 2, 3, 4)), "line 1: '1,5' is not a number"),
        (DOTA_ROW + "1 2 3 4 ship", "line 2: 5 values"),
        (create_dota_row("ship", BOX, 0.9), "line 1: difficulty is '0.9'"),
    ],
)
def test_invalid_row_is_reported_with_line(tmp_path, rows, message):
    (error,) = read_rows(tmp_path, rows).problems.errors
    assert message in error
