import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.streams.sinks import write_image
from fixtures.datasets import collect_labels, create_coco_content, write_files

WINDOWS_CAMERA_PATHS = [rf"D:\robot\images\{camera}\{index}.jpg" for camera in ("front", "rear") for index in (1, 2)]


@pytest.fixture
def resolve_images(tmp_path):
    """A function that returns each split's image paths and the errors. Only the images in `copies` are identical."""

    def write_and_resolve(names_by_file, *distinct_images, copies=()):
        files = {file: create_coco_content([], names=names) for file, names in names_by_file.items()}
        directory = write_files(tmp_path / "set", files)
        for index, name in enumerate(distinct_images, 1):
            write_image(directory / name, np.full((100, 100, 3), 20 * index, np.uint8))
        for name in copies:
            write_image(directory / name, np.zeros((100, 100, 3), np.uint8))
        dataset = read_dataset(directory)
        images = {
            name: [str(split.get_image_path(index).relative_to(directory)) for index in range(len(split))]
            for name, split in dataset.splits.items()
        }
        return images, dataset.problems.errors

    return write_and_resolve


@pytest.mark.parametrize("name", ["1.jpg", r"images\1.jpg", "/data/upload/3/1.jpg"])
def test_coco_images_resolve_from_bare_windows_and_absolute_names(tmp_path, name):
    files = {"result.json": create_coco_content([{"bbox": [10, 20, 30, 40]}], names=[name]), "images/1.jpg": (100, 100)}
    dataset = read_dataset(write_files(tmp_path, files))
    assert (collect_labels(dataset), dataset.problems.errors) == ({"1.jpg": [("a", 10, 20, 40, 60)]}, [])


def test_coco_images_resolve_from_mixed_relative_and_absolute_names(resolve_images):
    image_paths = ["images/1.jpg", "images/2.jpg", "images/3.jpg"]
    assert resolve_images({"result.json": [*image_paths[:2], "/data/upload/3.jpg"]}, *image_paths) == (
        {"train": image_paths},
        [],
    )


def test_coco_reader_rejects_ambiguous_image_directory(resolve_images):
    with pytest.raises(UserError, match=r"could be those in .*left or in .*right"):
        resolve_images({"result.json": ["1.jpg"]}, "left/1.jpg", "right/1.jpg")


def test_coco_images_with_equal_names_resolve_by_parent_directory(resolve_images):
    image_paths = ["images/front/1.jpg", "images/front/2.jpg", "images/rear/1.jpg", "images/rear/2.jpg"]
    assert resolve_images({"result.json": WINDOWS_CAMERA_PATHS}, *image_paths) == ({"train": image_paths}, [])


def test_coco_reader_rejects_two_names_for_one_image(resolve_images):
    with pytest.raises(UserError, match=r"front/1.jpg and .*rear/1.jpg, but both resolve to .*images/1.jpg"):
        resolve_images({"result.json": WINDOWS_CAMERA_PATHS}, "images/1.jpg", "images/2.jpg")


@pytest.mark.parametrize("other_subset", ["Train", "Validation"])
def test_cvat_subsets_resolve_to_their_own_directories(resolve_images, other_subset):
    files = {f"annotations/instances_{subset}.json": ["frame_0.jpg"] for subset in ("default", other_subset)}
    image_paths = [f"images/{subset}/frame_0.jpg" for subset in ("default", other_subset)]
    images, errors = resolve_images(files, *image_paths)
    assert (sorted(image for paths in images.values() for image in paths), errors) == (sorted(image_paths), [])


@pytest.mark.parametrize(
    ("file", "prefix", "expected_directory"), [("val.json", "", "val"), ("result.json", "/home/me/front/", "front")]
)
def test_missing_image_does_not_select_another_image_directory(resolve_images, file, prefix, expected_directory):
    unrelated_images = [f"rear/{index}.jpg" for index in (1, 2, 3)]
    names = [f"{prefix}{index}.jpg" for index in (1, 2, 3)]
    images, (error,) = resolve_images(
        {file: names}, f"{expected_directory}/1.jpg", f"{expected_directory}/2.jpg", *unrelated_images
    )
    assert list(images.values()) == [[f"{expected_directory}/1.jpg", f"{expected_directory}/2.jpg"]]
    assert f"{expected_directory}/3.jpg" in error


def test_exported_copies_are_used_if_originals_are_disallowed(resolve_images, tmp_path):
    write_files(tmp_path, {"tool/media/upload/1.jpg": (100, 100)})
    original = f"{tmp_path}/tool/media/upload/1.jpg"
    assert resolve_images({"result.json": [original]}, "images/1.jpg") == ({"train": ["images/1.jpg"]}, [])


def test_complete_directory_is_preferred_if_images_are_identical(resolve_images):
    copies = ["images/1.jpg", "images/2.jpg", "train/1.jpg"]
    assert resolve_images({"train.json": ["1.jpg", "2.jpg"]}, copies=copies) == ({"train": copies[:2]}, [])


def test_renamed_export_does_not_resolve_into_sibling_dataset(resolve_images):
    names = {"result.json": ["/home/me/export/images/1.jpg"]}
    assert resolve_images(names, "images/1.jpg", "../export/images/1.jpg") == ({"train": ["images/1.jpg"]}, [])


def test_split_directory_name_outranks_stale_absolute_path(resolve_images):
    names = {"val.json": ["/home/me/images/1.jpg"]}
    assert resolve_images(names, "images/1.jpg", "val_images/1.jpg") == ({"val": ["val_images/1.jpg"]}, [])
