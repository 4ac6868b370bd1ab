"""`label` never lets adjacent frames of one recording end up in different splits."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgeyolo_core.datasets.frame_names import parse_frame_name
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_ros.cli import main

ANNOTATION_FILE = Path("data/annotations/instances_train.json")


def write_frame(path, scene_index):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.full((48, 64, 3), (30 * (scene_index % 8), 30 * (scene_index // 8), 0), np.uint8))


def write_recording(scene_indices, directory="drive"):
    for index, scene_index in enumerate(scene_indices):
        write_frame(Path(directory, f"{index}.png"), scene_index)


def write_split(split_name, scene_indices, pattern="drive_{0:06d}.jpg"):
    images = [{"id": index, "file_name": pattern.format(index, index + 1)} for index in scene_indices]
    for image in images:
        write_frame(Path("data/images", image["file_name"]), image["id"])
    path = ANNOTATION_FILE.with_name(f"instances_{split_name}.json")
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": [], "categories": [{"id": 1, "name": "a"}]}))


def append_frames(*arguments):
    return main(["label", "none", *arguments, "--out", "data", "--append"])


def list_added_frames():
    images = json.loads(ANNOTATION_FILE.read_text())["images"]
    return [parse_frame_name(image["file_name"]) for image in images if image.get("unlabeled")]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("pattern", ["drive_{0:06d}.jpg", "clip_mp4-{0}_jpg.rf.x.jpg"])
def test_append_skips_frames_adjacent_to_val_images(pattern, caplog):
    write_recording(range(12))
    write_split("train", [0, 2, 8, 10], pattern)
    write_split("val", [4, 6], pattern)
    assert append_frames("drive") == 0
    assert [frame.frame_index for frame in list_added_frames()] == [1, 9, 11]
    assert "3 candidate frame(s) are not added" in caplog.text


@pytest.mark.parametrize("split_name", ["val", "test"])
def test_append_rejects_recording_that_is_reserved_for_evaluation(split_name, capsys):
    write_recording(range(9), "renamed")
    write_recording([20, 21], "night")
    write_split("train", [30, 31], "yard_{0:06d}.jpg")
    write_split(split_name, [1, 4, 7])
    assert append_frames("renamed") == 1
    assert "6 candidate frame(s) are not added" in capsys.readouterr().err
    assert append_frames("renamed", "night") == 0
    assert list_added_frames() == [("night", 0), ("night", 1)]


@pytest.mark.parametrize("pattern", ["out{1}.png", "{0}.drive_{1:06d}.jpg"])
def test_append_skips_frames_that_holdout_cannot_relate_to_existing_ones(pattern, caplog):
    write_recording([*range(7), *range(20, 24)])
    write_split("train", [0, 2, 4, 6], pattern)
    assert append_frames("drive") == 0
    assert [frame.frame_index for frame in list_added_frames()] == [9, 10]
    assert "numbered differently" in caplog.text


def test_append_extends_image_directory_of_released_dataset_as_one_recording():
    write_recording(range(20))
    write_split("train", [0, 2, 4, 6, 8, 10, 12, 14], "{0}_{0:06d}.jpg")
    assert append_frames("drive", "--background") == 0
    splits = read_dataset(Path("data")).ensure_validation_split().splits
    assert sorted(splits["val"].get_file_names()) == [b"17_000017.jpg", b"18_000018.jpg", b"19_000019.jpg"]
    assert splits["gap"].get_file_names() == [b"16_000016.jpg"]


def test_append_keeps_frames_of_other_recording_that_shares_some_scenes_with_val():
    write_recording([0, 20, 1, 21, 2], "night")
    write_split("train", [30, 31], "yard_{0:06d}.jpg")
    write_split("val", range(8))
    assert append_frames("night") == 0
    assert list_added_frames() == [("night", 1), ("night", 3)]


def test_label_reads_source_once_if_it_is_given_under_two_paths():
    write_recording(range(8))
    assert main(["label", "none", "drive", "./drive/", "--out", "data", "--classes", "a", "--frames", "4"]) == 0
    assert [parse_frame_name(path.name).recording for path in Path("data/images/default").iterdir()] == ["drive"] * 4
