import json
import os

import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.coco_writer import write_coco
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, create_coco_content, create_voc_xml, write_files

SECRET = "canary-7f3a"
IMAGE_WH = (100, 100)
ROW = "0 0.5 0.5 0.2 0.2"
EXPECTED_LABELS = [("a", 40, 40, 60, 60)]
YOLO_FILES = {"data.yaml": "train: images\nnames: [a]", "images/1.jpg": IMAGE_WH, "labels/1.txt": ROW}
YOLO_LIST_FILES = {**YOLO_FILES, "data.yaml": "train: l.txt\nnames: [a]"}
CLASS_LIST_FILES = {"classes.txt": "a", "1.jpg": IMAGE_WH, "1.txt": ROW}
COCO_FILES = {"l.json": create_coco_content([]), "1.jpg": IMAGE_WH}
VOC_FILES = {"1.xml": create_voc_xml(), "1.jpg": IMAGE_WH, "ImageSets/Main/train.txt": "1"}
VISDRONE_FILES = {"annotations/1.txt": "1,1,5,5,1,1,0,0", "annotations/2.txt": "", "images/1.jpg": IMAGE_WH}
REPLACEABLE_FILES = [
    (YOLO_FILES, "data.yaml"),
    (YOLO_FILES, "labels/1.txt"),
    (YOLO_FILES, "images/1.jpg"),
    (CLASS_LIST_FILES, "classes.txt"),
    (COCO_FILES, "1.jpg"),
    (VOC_FILES, "2.xml"),
    (VOC_FILES, "ImageSets/Main/train.txt"),
    (VISDRONE_FILES, "annotations/2.txt"),
    (VISDRONE_FILES, "images/1.jpg"),
]


@pytest.fixture
def private_directory(tmp_path):
    """A personal directory next to the dataset."""
    return write_files(tmp_path / "Pictures", {"me.jpg": IMAGE_WH, "notes.txt": SECRET})


def get_rejection_message(directory):
    with pytest.raises(UserError) as caught:
        read_dataset(directory)
    assert SECRET not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("files", "name"), REPLACEABLE_FILES)
def test_path_policy_rejects_symlink_to_private_file(tmp_path, private_directory, files, name):
    directory = write_files(tmp_path / "d", files)
    (directory / name).unlink(missing_ok=True)
    (directory / name).symlink_to(private_directory / ("me.jpg" if name.endswith(".jpg") else "notes.txt"))
    assert f"{name} resolves to {private_directory}" in get_rejection_message(directory)


@pytest.mark.parametrize(("files", "name"), [case for case in REPLACEABLE_FILES if case != (COCO_FILES, "1.jpg")])
def test_path_policy_rejects_pipe_without_blocking(tmp_path, files, name):
    directory = write_files(tmp_path / "d", files)
    (directory / name).unlink(missing_ok=True)
    os.mkfifo(directory / name)
    assert f"{name} is a directory, a pipe or a device" in get_rejection_message(directory)


@pytest.mark.parametrize("path_prefix", ["../Pictures", "..\\Pictures", "images/../../Pictures", "{}", "link"])
@pytest.mark.parametrize("reference_type", ["COCO", "list", "directory", "label"])
def test_path_policy_rejects_path_to_private_file(tmp_path, private_directory, reference_type, path_prefix):
    path_prefix = path_prefix.format(private_directory)
    files = {
        "COCO": {**COCO_FILES, "l.json": create_coco_content([], names=["1.jpg", f"{path_prefix}/me.jpg"])},
        "list": {**YOLO_LIST_FILES, "l.txt": f"images/1.jpg\n{path_prefix}/me.jpg"},
        "directory": {**YOLO_FILES, "data.yaml": f"path: {path_prefix}\ntrain: .\nnames: [a]"},
        "label": {**YOLO_LIST_FILES, "l.txt": f"images/1.jpg\n{path_prefix}/notes.jpg"},
    }[reference_type]
    (write_files(tmp_path / "d", files) / "link").symlink_to(private_directory)
    assert "so it is not opened" in get_rejection_message(tmp_path / "d")


def test_path_policy_rejects_coco_images_in_personal_directory(tmp_path, private_directory):
    assert "not opened" in get_rejection_message(
        write_files(tmp_path / "d", {"l.json": create_coco_content([], names=["me.jpg"])})
    )


def test_invalid_image_list_error_omits_file_content(tmp_path, private_directory):
    directory = write_files(tmp_path / "d", {"data.yaml": f"train: {private_directory}/notes.txt\nnames: [a]"})
    assert "notes.txt is not an image list" in get_rejection_message(directory)


def test_voc_reader_ignores_directory_in_filename(tmp_path, private_directory):
    files = {"1.xml": create_voc_xml().replace("old name.jpg", f"{private_directory}/me.jpg"), "2.jpg": IMAGE_WH}
    assert "1.xml has no image" in read_dataset(write_files(tmp_path / "d", files)).problems.errors[0]


def test_path_policy_allows_directory_from_environment_variable(tmp_path, private_directory, monkeypatch):
    directory = write_files(tmp_path / "d", {"data.yaml": YOLO_FILES["data.yaml"], "labels/me.txt": ROW})
    (directory / "images").symlink_to(private_directory)
    monkeypatch.setenv("EDGEYOLO_DATA_FOLDERS", f"{tmp_path}/Pict")
    assert f"set EDGEYOLO_DATA_FOLDERS to {private_directory}" in get_rejection_message(directory)
    monkeypatch.setenv("EDGEYOLO_DATA_FOLDERS", f"/nowhere:{private_directory}")
    assert collect_labels(read_dataset(directory)) == {"me.jpg": EXPECTED_LABELS}


@pytest.mark.parametrize(
    "config",
    [
        "path: ../sets/a\ntrain: images",
        "train: {}/a/images",
        "path: {}/a\ntrain: l.txt",
        "train: {}/b",
        "train: images",
    ],
)
def test_path_policy_allows_reference_to_another_dataset(tmp_path, config):
    write_files(tmp_path / "sets/a", {**YOLO_FILES, "l.txt": "./images/1.jpg"})
    write_files(tmp_path / "sets/b", CLASS_LIST_FILES)
    directory = write_files(tmp_path / "d", {"data.yaml": f"{config.format(tmp_path / 'sets')}\nnames: [a]"})
    if config == "train: images":
        for name in ("images", "labels"):
            (directory / name).symlink_to(tmp_path / "sets/a" / name)
    assert collect_labels(read_dataset(directory / "data.yaml")) == {"1.jpg": EXPECTED_LABELS}


@pytest.mark.parametrize(
    ("json_path", "image_path"),
    [("annotations/l.json", "photos/1.jpg"), ("annotations/l.json", "1.jpg"), ("export/l.json", "images/1.jpg")],
)
def test_path_policy_allows_images_adjacent_to_coco_file(tmp_path, json_path, image_path):
    write_files(tmp_path, {json_path: create_coco_content([{"bbox": [40, 40, 20, 20]}]), image_path: IMAGE_WH})
    assert collect_labels(read_dataset(tmp_path / json_path)) == {"1.jpg": EXPECTED_LABELS}


@pytest.mark.parametrize(
    "files",
    [
        YOLO_FILES,
        CLASS_LIST_FILES,
        COCO_FILES,
        VOC_FILES,
        {"l.json": create_coco_content([]), "images/1.jpg": IMAGE_WH},
    ],
)
def test_coco_export_outside_dataset_reloads(tmp_path, files):
    write_coco(read_dataset(write_files(tmp_path / "d", files)), tmp_path / "out/all.json")
    assert list(collect_labels(read_dataset(tmp_path / "out/all.json"))) == ["1.jpg"]


@pytest.mark.parametrize(
    ("json_path", "image_path"), [("l.json", "photos/1.jpg"), ("annotations/l.json", "cam0/1.jpg")]
)
def test_coco_export_reloads_with_arbitrary_image_directory_name(tmp_path, json_path, image_path):
    directory = write_files(
        tmp_path / "d", {json_path: create_coco_content([], names=[image_path]), image_path: IMAGE_WH}
    )
    write_coco(read_dataset(directory), tmp_path / "out/all.json")
    assert list(collect_labels(read_dataset(tmp_path / "out/all.json"))) == ["1.jpg"]


@pytest.mark.parametrize("name", ["train2017", "Images"])
def test_path_policy_allows_linked_image_directory_except_in_home(tmp_path, monkeypatch, name):
    image_directory = write_files(tmp_path / "ssd" / name, {"1.jpg": IMAGE_WH})
    directory = write_files(tmp_path / "sets/d", {"data.yaml": YOLO_FILES["data.yaml"], "labels/1.txt": ROW})
    (directory / "images").symlink_to(image_directory)
    assert collect_labels(read_dataset(directory)) == {"1.jpg": EXPECTED_LABELS}
    monkeypatch.setenv("HOME", str(image_directory.parent))
    assert "so it is not opened" in get_rejection_message(directory)


def test_data_yaml_download_key_and_tags_are_not_executed(tmp_path):
    marker_path = tmp_path / "executed"
    commands = f"download: touch {marker_path}\nx: !!python/object/apply:os.mkdir [{marker_path}]"
    files = {**YOLO_FILES, "data.yaml": f"{YOLO_FILES['data.yaml']}\nval: absent\n{commands}"}
    assert collect_labels(read_dataset(write_files(tmp_path / "d", files))) == {"1.jpg": EXPECTED_LABELS}
    assert not marker_path.exists()


def test_coco_split_field_is_normalized_to_known_name(tmp_path):
    content = create_coco_content([])
    content["images"][0]["split"] = "../../val"
    write_coco(read_dataset(write_files(tmp_path / "d", {**COCO_FILES, "l.json": content})), tmp_path / "all.json")
    assert json.loads((tmp_path / "all.json").read_text())["images"][0]["split"] == "val"


@pytest.mark.parametrize(
    ("character", "escaped"), [("\x1b", r"\x1b"), ("\x9b", r"\x9b"), ("\0", r"\x00"), ("\n", r"\n")]
)
def test_control_character_in_image_name_is_rejected_and_escaped(tmp_path, character, escaped):
    directory = write_files(
        tmp_path, {**COCO_FILES, "l.json": create_coco_content([], names=["1.jpg", f"{character}[2J.jpg"])}
    )
    assert f"{escaped}[2J.jpg has a control character" in get_rejection_message(directory)


def test_dataset_name_and_messages_escape_control_characters(tmp_path):
    dataset = read_dataset(write_files(tmp_path / "\x1b[2J", {"x/1.xml": "<annotation><", "x/2.xml": "<a/>"}))
    texts = [dataset.name, *dataset.problems.warnings, *dataset.problems.errors]
    assert [r"\x1b[2J" in text for text in texts] == [True] * 3


def test_file_discovery_skips_symlink_cycles_and_ancestor_links(tmp_path, private_directory):
    for name, target in (("again", "."), ("and again", "."), ("up", "..")):
        (write_files(tmp_path / "d", CLASS_LIST_FILES) / name).symlink_to(target)
    assert collect_labels(read_dataset(tmp_path / "d")) == {"1.jpg": EXPECTED_LABELS}


def test_data_yaml_rejects_distant_ancestor_as_image_directory(tmp_path):
    directory = write_files(tmp_path / "downloads/d", {"data.yaml": f"train: {tmp_path}\nnames: [a]"})
    assert "contains more than the dataset" in get_rejection_message(directory)
