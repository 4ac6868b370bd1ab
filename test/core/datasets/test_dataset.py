import io
import os
import time

import numpy as np
import pytest
from PIL import Image

from edgeyolo_core import UserError
from edgeyolo_core.datasets import image_validation
from edgeyolo_core.datasets.formats.split_names import parse_split_name
from edgeyolo_core.datasets.image_cache import ResizedImageCache, read_split_image
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, create_coco_content, write_files


def create_yolo_dataset(directory, images, config="train: images"):
    files = {f"labels/{name.rpartition('.')[0]}.txt": "0 0.5 0.5 0.5 0.5" for name in images}
    files.update({f"images/{name}": content for name, content in images.items()})
    return read_dataset(write_files(directory, {**files, "data.yaml": f"{config}\nnames: [a]"}))


def encode_image(image_format, orientation=1):
    """Return a noise image with a stored size of 80x40 and the EXIF `orientation`."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 80, 3), np.uint8))
    exif = image.getexif()
    exif[0x0112] = orientation
    file = io.BytesIO()
    image.save(file, image_format, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize(
    "content", [b"", b"<html>", encode_image("JPEG")[:-900], encode_image("PNG")[:-900]], ids=range(4)
)
def test_raise_on_errors_names_corrupt_image(tmp_path, content):
    dataset = create_yolo_dataset(
        tmp_path, {"good.jpg": encode_image("JPEG") + b"a phone's trailer", "bad.jpg": content}
    )
    with pytest.raises(UserError, match=r"has 1 invalid label or image:\n.*bad.jpg is truncated, corrupt"):
        dataset.raise_on_errors()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_labels_match_pixels_of_exif_rotated_image(tmp_path, image_format):
    images = {f"1.{image_format}": encode_image(image_format, orientation=6)}
    split = create_yolo_dataset(tmp_path, images).splits["train"]
    height, width = read_split_image(split, 0).shape[:2]
    assert split.xyxy.tolist() == [[width / 4, height / 4, width * 3 / 4, height * 3 / 4]]
    assert image_format != "JPEG" or (width, height) == (40, 80)


def test_read_dataset_reports_labels_made_without_exif_orientation(tmp_path):
    content = create_coco_content([])
    content["images"][0].update(width=80, height=40)
    dataset = read_dataset(write_files(tmp_path, {"l.json": content, "1.jpg": encode_image("JPEG", orientation=6)}))
    assert "labeled without its EXIF orientation" in dataset.problems.errors[0]


def test_holdout_fingerprint_and_identifier_match_stored_values(tmp_path):
    # Checkpoints, search.json and model files store these values, so a change breaks resuming existing runs.
    dataset = create_yolo_dataset(tmp_path, {f"{index}.jpg": (8, 8) for index in range(20)})
    dataset = dataset.ensure_validation_split(holdout_version=1)
    assert list(collect_labels(dataset, "val")) == ["19.jpg"]
    assert dataset.compute_fingerprint() == "22d4108a383d1f983c94be85faab079abf9cf14e6d33b056e7cc09a3f4af924d"
    assert dataset.compute_identifier() == "2bd317099be9"


def test_ensure_validation_split_rejects_single_image(tmp_path):
    with pytest.raises(UserError, match="too few images"):
        create_yolo_dataset(tmp_path, {"1.jpg": (8, 8)}).ensure_validation_split()


def test_read_dataset_removes_train_val_overlap(tmp_path):
    images = {"1.jpg": (8, 8), "val/2.jpg": (8, 8)}
    nested = create_yolo_dataset(tmp_path, images, "train: images\nval: images/val")
    assert [list(collect_labels(nested, split)) for split in nested.splits] == [["1.jpg"], ["2.jpg"]]
    assert list(create_yolo_dataset(tmp_path, images, "train: images\nval: images").splits) == ["train"]


def test_select_classes_keeps_images_and_any_class_regions(tmp_path):
    rows = "0,0,5,5,0,0,0,0\n1,1,5,5,1,1,0,0\n2,2,5,5,1,4,0,0"
    files = {"annotations/1.txt": rows, "annotations/2.txt": "1,1,5,5,1,1,0,0"}
    dataset = read_dataset(write_files(tmp_path, {**files, "images/1.jpg": (9, 9), "images/2.jpg": (9, 9)}))
    cars = dataset.select_classes(["car"])
    assert collect_labels(cars) == {"1.jpg": [("(any)", 0, 0, 5, 5), ("car", 2, 2, 7, 7)], "2.jpg": []}
    assert cars.category_ids == (4,)
    with pytest.raises(UserError, match="Did you mean 'car'"):
        dataset.select_classes(["cars"])


def test_partial_image_cache_returns_same_pixels_as_no_cache(tmp_path):
    images = {"1.png": encode_image("PNG"), "2.jpg": encode_image("JPEG", 6)}
    split = create_yolo_dataset(tmp_path, images).splits["train"]
    partial_cache, empty_cache = (ResizedImageCache(split, (64, 64), cache_mb) for cache_mb in (0.007, 0))
    assert [partial_cache[index].shape for index in (0, 1)] == [(32, 64, 3), (64, 32, 3)]
    assert all(np.array_equal(partial_cache[index], empty_cache[index]) for index in (0, 1))
    assert [partial_cache[index].flags.writeable for index in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("name", "message"),
    [("nowhere", "does not exist"), ("d.zip", "Extract it"), ("images", "has no labels in a supported format")],
)
def test_read_dataset_rejects_path_that_is_not_a_dataset(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_files(tmp_path, {"d.zip": b"PK", "images/1.jpg": (8, 8)}) / name)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("instances_val2017", "val"),
        ("Validation_images", "val"),
        ("VisDrone2019-DET-test-dev", "test"),
        ("obj_train_data", "train"),
        ("test_track", None),
        ("valves", None),
    ],
)
def test_parse_split_name_uses_last_significant_word(name, split):
    assert parse_split_name(name) == split


def test_process_pool_validates_images_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("edgeyolo_core.datasets.image_validation._MIN_FILES_FOR_PROCESSES", 2)
    dataset = create_yolo_dataset(tmp_path, {"1.jpg": (8, 9), "2.jpg": b"", "3.jpg": (10, 11)})
    assert dataset.splits["train"].sizes_wh.tolist() == [[8, 9], [10, 11]]
    assert "2.jpg is truncated" in dataset.problems.errors[0]


def test_large_images_are_validated_one_at_a_time(tmp_path, monkeypatch):
    events = []

    def record_decoding(_):
        events.append("start")
        time.sleep(0.02)
        events.append("end")
        return np.zeros((9, 8, 3), np.uint8)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(image_validation, "_MAX_PARALLEL_PIXELS", 8 * 9 - 1)
    monkeypatch.setattr(image_validation, "read_image_file", record_decoding)
    create_yolo_dataset(tmp_path, {f"{index}.png": (8, 9) for index in range(4)})
    assert events == ["start", "end"] * 4
