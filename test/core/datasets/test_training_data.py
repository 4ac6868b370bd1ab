import json
import shutil
import zlib

import cv2
import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.datasets.origin import format_origin, is_trained_on
from edgeyolo_core.datasets.split_leakage import describe_split_leakage
from edgeyolo_core.datasets.training_data import load_training_dataset
from fixtures.datasets import collect_labels, create_coco_content, write_files

BOX = (25, 25, 75, 75)


def encode_png(pixels):
    return cv2.imencode(".png", pixels)[1].tobytes()


def create_unique_image(name):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return encode_png(rng.integers(0, 256, (4, 4, 3), np.uint8).repeat(25, 0).repeat(25, 1))


def write_yolo_dataset(directory, classes, train=("t",), val=("v",), create_image=None):
    """Write images called DIRECTORY-STEM.png, each with one `BOX` of the last class."""
    files = {"data.yaml": f"train: images/train\n{'val: images/val' if val else ''}\nnames: {json.dumps(classes)}"}
    for split, stems in (("train", train), ("val", val)):
        for stem in stems:
            name = f"{directory.name}-{stem}"
            files[f"images/{split}/{name}.png"] = create_image(stem) if create_image else create_unique_image(name)
            files[f"labels/{split}/{name}.txt"] = f"{len(classes) - 1} 0.5 0.5 0.5 0.5"
    return write_files(directory, files)


def write_background_images(directory, image_count=1):
    return write_files(directory, {f"{index}.png": create_unique_image(str(index)) for index in range(image_count)})


def test_datasets_of_different_formats_merge_by_class_name(tmp_path, caplog):
    yolo = write_yolo_dataset(tmp_path / "yolo", ["cube", "cone"])
    write_files(yolo, {"labels/train/yolo-t.txt": "1 0.25 0.25 0.75 0.25 0.5 0.75"})
    polygon = [1, 2, 4, 2, 1, 6]
    labels = [{"bbox": [1, 2, 3, 4], "segmentation": [polygon]}, {"bbox": [5, 5, 5, 5], "category_id": 4}]
    content = create_coco_content(labels, [(1, "cone"), (4, "ball")])
    coco = write_files(tmp_path / "coco", {"l.json": content, "1.jpg": (100, 100)})
    dataset = load_training_dataset([yolo, coco])
    assert (dataset.name, dataset.format, dataset.classes) == ("yolo + coco", "YOLO + COCO", ("cube", "cone", "ball"))
    assert collect_labels(dataset) == {
        "yolo-t.png": [("cone", *BOX), ("(ball)", 0, 0, 100, 100)],
        "1.jpg": [("cone", 1, 2, 4, 6), ("ball", 5, 5, 10, 10), ("(cube)", 0, 0, 100, 100)],
    }
    assert collect_labels(dataset, "val") == {"yolo-v.png": [("cone", *BOX), ("(ball)", 0, 0, 100, 100)]}
    train = dataset.splits["train"]
    assert train.polygon_points[slice(*train.polygon_spans[2])].ravel().tolist() == polygon
    assert "yolo does not define ball, so such detections in its images are ignored" in caplog.text
    assert "coco does not define cube" in caplog.text
    caplog.clear()
    assert load_training_dataset([yolo, coco], classes=["cone"]).classes == ("cone",)
    assert "does not define" not in caplog.text


def test_each_dataset_keeps_its_own_holdout_and_is_named_in_origin(tmp_path):
    first = write_yolo_dataset(tmp_path / "first", ["a"])
    second = write_yolo_dataset(tmp_path / "second", ["x", "b"], train=range(20), val=())
    dataset = load_training_dataset([first, second], ["b=a"], ["a"])
    held_out_names = ["second-17.png", "second-18.png", "second-19.png"]
    assert list(collect_labels(dataset, "val")) == ["first-v.png", *held_out_names]
    assert len(dataset.splits["train"]) == 1 + 16
    origin = format_origin("net", dataset)
    renamed = read_dataset(second.rename(tmp_path / "renamed"))
    assert is_trained_on(origin, renamed)
    assert list(collect_labels(renamed.ensure_validation_split(), "val")) == held_out_names


@pytest.mark.parametrize("spelling", ["Traffic Cone", "traffic_cone", "traffic cones"])
def test_different_spellings_of_class_are_rejected_with_fix(tmp_path, spelling):
    paths = [write_yolo_dataset(tmp_path / "a", ["traffic cone"]), write_yolo_dataset(tmp_path / "b", [spelling])]
    with pytest.raises(UserError, match=f"classes conflict: .* add --class-map '{spelling}=traffic cone'"):
        load_training_dataset(paths)
    assert load_training_dataset(paths, [f"{spelling}=traffic cone"]).classes == ("traffic cone",)


def test_spellings_that_one_dataset_distinguishes_do_not_conflict(tmp_path):
    paths = [write_yolo_dataset(tmp_path / "a", ["A"]), write_yolo_dataset(tmp_path / "b", ["a", "A"])]
    assert load_training_dataset(paths).classes == ("A", "a")


@pytest.mark.parametrize("second_path", ["a", "a/data.yaml", "copy"])
def test_dataset_given_twice_is_used_once(tmp_path, caplog, second_path):
    first = write_yolo_dataset(tmp_path / "a", ["a"])
    shutil.copytree(first, tmp_path / "copy")
    dataset = load_training_dataset([first, tmp_path / second_path])
    assert [len(split) for split in dataset.splits.values()] == [1, 1]
    assert "used once" in caplog.text


def test_val_image_of_one_dataset_is_not_trained_on_through_another(tmp_path):
    first, second = (write_yolo_dataset(tmp_path / name, ["a"]) for name in "ab")
    shutil.copy(second / "images/val/b-v.png", first / "images/train/a-t.png")
    dataset = load_training_dataset([first, second])
    assert list(collect_labels(dataset)) == ["b-t.png"]
    assert list(collect_labels(dataset, "val")) == ["a-v.png", "b-v.png"]


@pytest.mark.parametrize("row", ["1 0.5 0.5 0.4 0.5", "0 0.5 0.5 0.5 0.5", ""])
def test_image_with_different_labels_in_two_datasets_is_rejected(tmp_path, row):
    first = write_yolo_dataset(tmp_path / "a", ["x", "y"])
    second = write_files(shutil.copytree(first, tmp_path / "b"), {"labels/train/a-t.txt": row})
    with pytest.raises(UserError, match=r"a and b label the same image differently: .*a-t.png \(1 in total\). Pass"):
        load_training_dataset([first, second])


def test_background_directory_adds_images_and_removes_warning(tmp_path, caplog):
    labeled = write_yolo_dataset(tmp_path / "labeled", ["a"])
    load_training_dataset([labeled])
    assert "labeled has no background images" in caplog.text
    assert "--data DIR" in caplog.text
    caplog.clear()
    background = write_files(write_background_images(tmp_path / "val", 20), {"README.txt": "Photographs."})
    dataset = load_training_dataset([background, labeled])
    assert dataset.classes == ("a",)
    assert list(collect_labels(dataset).values()).count([]) == 16
    assert list(collect_labels(dataset, "val").values()).count([]) == 3
    assert [record.levelname for record in caplog.records if record.levelname != "INFO"] == []


@pytest.mark.parametrize("label_file", ["b/images/0.txt", "b/images/_annotations.csv", "b/labels/0.txt"])
def test_directory_with_unread_labels_is_not_background(tmp_path, label_file):
    images = write_background_images(tmp_path / "b/images")
    write_files(tmp_path, {label_file: "0 0.5 0.5 0.5 0.5"})
    with pytest.raises(UserError, match=f"not used as background because .*{label_file} may contain labels"):
        load_training_dataset([write_yolo_dataset(tmp_path / "a", ["a"]), images])


def test_dataset_with_only_unlabeled_images_adds_no_image_or_class(tmp_path, caplog):
    image = {"id": 1, "file_name": "1.jpg", "width": 100, "height": 100, "unlabeled": True}
    content = {"images": [image], "annotations": [], "categories": [{"id": 1, "name": "b"}]}
    extracted = write_files(tmp_path / "extracted", {"l.json": json.dumps(content), "1.jpg": (100, 100)})
    dataset = load_training_dataset([write_yolo_dataset(tmp_path / "a", ["a"]), extracted])
    assert (dataset.classes, list(collect_labels(dataset))) == (("a",), ["a-t.png"])
    assert "extracted has no labels yet, and is not used" in caplog.text


@pytest.mark.parametrize(("file_name", "has_hint"), [("1.jpg", True), ("drive.mcap", False)])
def test_unknown_format_error_mentions_background_only_for_images(tmp_path, file_name, has_hint):
    with pytest.raises(UserError, match="no labels in a supported format") as error:
        read_dataset(write_files(tmp_path / "d", {file_name: "x"}))
    assert ("background images" in str(error.value).lower()) == has_hint


def test_datasets_without_boxes_are_rejected(tmp_path):
    with pytest.raises(UserError, match="has no boxes"):
        load_training_dataset([write_background_images(tmp_path / name) for name in "ab"])


def create_panning_frame(index):
    scene = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 12, 3), np.uint8), (300, 100))
    return encode_png(scene[:, 2 * index : 2 * index + 100])


@pytest.mark.parametrize(
    ("val", "create_image", "is_reported"),
    [
        (range(0, 64, 4), create_panning_frame, True),
        (range(48, 64), create_panning_frame, False),
        (range(0, 64, 4), None, False),
    ],
    ids=["interleaved frames", "block of frames", "interleaved photographs"],
)
def test_describe_split_leakage_reports_only_interleaved_frames(tmp_path, val, create_image, is_reported):
    train = [index for index in range(64) if index not in val]
    warning = describe_split_leakage(read_dataset(write_yolo_dataset(tmp_path / "d", ["a"], train, val, create_image)))
    assert bool(warning) == is_reported
    assert not warning or "16 of the 16 val images of d are video frames adjacent to a training frame" in warning
