"""`label` with several sources, `none` and `--append`, on datasets as users and labeling tools leave them."""

import fcntl
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.labeling.model_labeler import ModelLabeler
from edgeyolo_ros.cli import main
from fixtures.datasets import collect_labels
from fixtures.interruptions import kill_at_audit_event, limit_file_size
from fixtures.spot_model import BLUE, RED, create_spot_image
from fixtures.waiting import wait_until

ANNOTATION_FILE = Path("data/annotations/instances_default.json")
APPEND_FLAGS = ("--out", "data", "--append")
BACKEND_FLAGS = ("--backend", "onnxruntime")


def write_frames(directory, columns, color=RED):
    """Write one frame for each of `columns`, whose box starts at x = 8 x column - 50."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for column in columns:
        cv2.imwrite(f"{directory}/f{column}.png", create_spot_image((640, 96), [(column, 5, color)]))


def write_video(path, levels):
    Path(path).parent.mkdir(exist_ok=True)
    video = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 48))
    for level in levels:
        video.write(np.full((48, 64, 3), level, np.uint8))
    video.release()


def read_content(path=ANNOTATION_FILE):
    return json.loads(Path(path).read_text())


def read_files():
    return {path: path.read_bytes() for path in Path("data").rglob("*") if path.is_file()}


def list_image_names():
    return [image["file_name"] for image in read_content()["images"]]


def read_labels():
    dataset = read_dataset(Path("data"))
    assert (dataset.problems.errors, dataset.problems.warnings) == ([], [])
    return collect_labels(dataset)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_label(spot_model):
    return lambda *arguments: main(["label", str(spot_model), *arguments, *BACKEND_FLAGS])


@pytest.fixture
def red_dataset(run_label):
    """The dataset `data` from the recording `one`, and the unused recording `two`."""
    write_frames("one", [10, 20])
    write_frames("two", [30, 40])
    assert run_label("one", "--out", "data") == 0


def test_label_none_names_recordings_of_equal_name_apart_and_skips_their_common_frames():
    write_video("a/clip.avi", [0, 50])
    write_video("b/clip.avi", [50, 100])
    write_video("b/видео.avi", [200])
    assert (
        main(["label", "none", "a/clip.avi", "b/clip.avi", "b/видео.avi", "--out", "data", "--classes", "b", "a"]) == 0
    )
    assert list_image_names() == ["clip_000000.jpg", "clip_000001.jpg", "clip-2_000001.jpg", "recording_000000.jpg"]
    assert (read_content()["annotations"], read_content()["info"]) == ([], {"description": "Extracted without labels"})
    dataset = read_dataset(Path("data"))
    assert (dataset.classes, dataset.problems.errors) == (("b", "a"), [])
    assert list(collect_labels(dataset).values()) == [[("(any)", 0, 0, 64, 48)]] * 4
    assert not Path("data/contact_sheet.jpg").exists()


@pytest.mark.parametrize("names", [("varied", "uniform", "static"), ("static", "uniform", "varied")])
def test_label_gives_sources_equal_shares_and_reassigns_unused_share(names):
    write_video("varied.avi", range(100, 256, 30))
    write_video("uniform.avi", range(0, 60, 15))
    write_video("static.avi", [75] * 5)
    sources = [f"{name}.avi" for name in names]
    assert main(["label", "none", *sources, "--out", "data", "--classes", "a", "--frames", "7"]) == 0
    assert sorted(image["recording"] for image in read_content()["images"]) == [
        "static",
        *["uniform"] * 3,
        *["varied"] * 3,
    ]


def test_label_treats_image_files_of_one_directory_as_one_recording(run_label):
    write_frames("one", [10, 20])
    assert run_label("one/f10.png", "one/f20.png", "--out", "data") == 0
    assert list_image_names() == ["f10.one_000000.jpg", "f20.one_000001.jpg"]


@pytest.mark.usefixtures("red_dataset")
def test_append_keeps_corrections_ids_and_unknown_fields(run_label):
    corrected = {
        "tool": {"name": "größe"},
        "info": {"year": 2026, "description": ""},
        "categories": [{"id": 7, "name": "green", "color": "#0f0"}, {"id": 3, "name": "red"}],
        "images": [
            {"id": "41", "file_name": "f20.one_000001.jpg", "width": 640, "height": 96, "license": 0},
            {"id": 5, "file_name": "f10.one_000000.jpg", "width": 640, "height": 96},
        ],
        "annotations": [
            {"id": 9, "image_id": 5, "category_id": 7, "bbox": [0.123456789, 2, 3, 4], "attributes": {"occluded": True}}
        ],
    }
    ANNOTATION_FILE.write_text(json.dumps(corrected))
    write_frames("two", [50], BLUE)
    assert run_label("two", *APPEND_FLAGS) == 0
    content = read_content()
    assert (content["tool"], content["categories"]) == (corrected["tool"], corrected["categories"])
    assert (content["images"][:2], content["annotations"][:1]) == (corrected["images"], corrected["annotations"])
    assert [(box["id"], box["image_id"], box["category_id"]) for box in content["annotations"][1:]] == [
        (10, 42, 3),
        (11, 43, 3),
    ]
    assert content["info"] == {"year": 2026, "description": "two: Model-labelled by spot.onnx"}
    assert read_labels()["f30.two_000000.jpg"] == [("red", 190, 19, 290, 69)]


@pytest.mark.parametrize("prefix", ["images/", "images\\", "../../label-studio/media/upload/4/"])
@pytest.mark.usefixtures("red_dataset")
def test_append_extends_label_studio_export_once_stale_annotations_are_removed(run_label, capsys, prefix):
    content = read_content()
    for image in content["images"]:
        shutil.copy(f"data/images/default/{image['file_name']}", f"data/images/0a1b2c3d-{image['file_name']}")
        image["file_name"] = f"{prefix}0a1b2c3d-{image['file_name']}"
    Path("data/result.json").write_text(json.dumps(content))
    assert "Keep only one of them" in read_dataset(Path("data")).problems.errors[0]
    assert run_label("two", *APPEND_FLAGS) == 1
    assert "result.json. Keep the corrected one" in capsys.readouterr().err
    shutil.rmtree("data/annotations")
    shutil.rmtree("data/images/default")
    write_frames("one", [30])
    assert run_label("one", *APPEND_FLAGS) == 0
    assert list(read_labels()) == ["0a1b2c3d-f10.one_000000.jpg", "0a1b2c3d-f20.one_000001.jpg", "f30.one_000002.jpg"]


def test_append_recognizes_renamed_recording_in_released_dataset_and_adds_only_other_frames(capsys):
    write_video("renamed.avi", [0, 20, 60, 120, 180, 240])
    Path("data/images/default").mkdir(parents=True)
    images = []
    for frame_index, level in ((0, 0), (3, 120), (5, 240)):
        images.append({"id": len(images) + 1, "file_name": f"clip_{frame_index:06d}.jpg", "width": 64, "height": 48})
        cv2.imwrite(f"data/images/default/{images[-1]['file_name']}", np.full((48, 64, 3), level, np.uint8))
    content = {"info": {"description": "Model-labelled by m.onnx"}, "images": images, "annotations": []}
    ANNOTATION_FILE.parent.mkdir()
    ANNOTATION_FILE.write_text(json.dumps({**content, "categories": [{"id": 1, "name": "red"}]}))
    command = ["label", "none", "renamed.avi", *APPEND_FLAGS, "--frames", "2"]
    assert main(command) == 0
    # Level 20 is the closest to an existing image.
    assert list_image_names()[3:] == ["clip_000002.jpg", "clip_000004.jpg"]
    assert read_content()["info"]["description"] == "Model-labelled by m.onnx; clip: Extracted without labels"
    assert main(command) == 0
    files = read_files()
    assert main(command) == 0
    assert "Added no frames: all 6 are near-duplicates" in capsys.readouterr().out
    assert (read_files(), len(list_image_names())) == (files, 6)


@pytest.mark.usefixtures("red_dataset")
def test_append_renames_other_recording_of_same_name_and_records_provenance(run_label):
    write_frames("later/one", [50, 60])
    assert run_label("later/one", *APPEND_FLAGS, "--score", "0.5") == 0
    assert list_image_names()[2:] == ["f50.one-2_000000.jpg", "f60.one-2_000001.jpg"]
    assert [(item["name"], item["description"], item["parameters"]) for item in read_content()["recordings"]] == [
        ("one", "Model-labelled by spot.onnx", {"score_threshold": 0.25}),
        ("one-2", "Model-labelled by spot.onnx", {"score_threshold": 0.5}),
    ]


@pytest.mark.usefixtures("red_dataset")
def test_append_does_not_overwrite_unlisted_image(run_label):
    user_file = Path(shutil.copy("data/images/default/f10.one_000000.jpg", "data/images/default/f30.two_000000.jpg"))
    user_bytes = user_file.read_bytes()
    assert run_label("two", *APPEND_FLAGS) == 0
    assert (list_image_names()[2], user_file.read_bytes()) == ("f30.two-2_000000.jpg", user_bytes)


@pytest.mark.usefixtures("red_dataset")
def test_append_prefers_frames_with_scores_near_threshold(run_label):
    write_frames("two", [50, 60])
    # The model's logit is 32 x intensity / 255 - 28, so the scores are 0.40 and, below the threshold, 0.18.
    write_frames("two", [35], (0, 0, 220))
    write_frames("two", [55], (0, 0, 211))
    assert run_label("two", *APPEND_FLAGS, "--frames", "2") == 0
    new_labels = list(read_labels().items())[2:]
    assert new_labels == [("f35.two_000001.jpg", [("red", 230, 19, 330, 69)]), ("f55.two_000004.jpg", [])]


@pytest.mark.usefixtures("red_dataset")
def test_append_ranks_by_class_threshold_and_records_it(run_label):
    # The scores are 0.27, which is nearest the default threshold, and 0.74, which is below the class's.
    write_frames("two", [35], (0, 0, 215))
    write_frames("two", [55], (0, 0, 231))
    assert run_label("two", *APPEND_FLAGS, "--frames", "1", "--class-thresholds", "red=0.8") == 0
    assert list(read_labels().items())[2:] == [("f55.two_000003.jpg", [])]
    assert read_content()["recordings"][1]["parameters"] == {"score_threshold": 0.25, "class_thresholds": {"red": 0.8}}


@pytest.mark.parametrize(("classes", "expected"), [(["bed"], ["red", "bed"]), (["Red", "red"], ["red", "Red"])])
@pytest.mark.usefixtures("red_dataset")
def test_append_adds_similar_class_that_is_no_other_spelling(classes, expected):
    assert main(["label", "none", "two", *APPEND_FLAGS, "--classes", *classes]) == 0
    assert [category["name"] for category in read_content()["categories"]] == expected


@pytest.mark.usefixtures("red_dataset")
def test_appended_none_frames_are_unused_until_labeled_and_background_frames_are_used():
    write_frames("empty", [70])
    assert main(["label", "none", "two", *APPEND_FLAGS]) == 0
    assert main(["label", "none", "empty", *APPEND_FLAGS, "--background"]) == 0
    content = read_content()
    content["annotations"].append({"id": 99, "image_id": 4, "category_id": 1, "bbox": [1, 2, 3, 4]})
    ANNOTATION_FILE.write_text(json.dumps(content))
    dataset = read_dataset(Path("data"))
    new_labels = list(collect_labels(dataset).items())[2:]
    assert new_labels == [("f40.two_000001.jpg", [("red", 1, 2, 4, 6)]), ("f70.empty_000000.jpg", [])]
    (warning,) = dataset.problems.warnings
    assert "1 image(s) from `label none` have no boxes yet" in warning


@pytest.mark.usefixtures("red_dataset")
def test_append_adds_requested_class_and_warns_that_existing_images_lack_it(run_label, caplog):
    write_frames("two", [50], BLUE)
    assert run_label("two", *APPEND_FLAGS, "--classes", "blue", "red") == 0
    assert "The existing images have no boxes of 'blue'" in caplog.text
    assert [(item["id"], item["name"]) for item in read_content()["categories"]] == [(1, "red"), (2, "blue")]
    assert read_labels()["f50.two_000002.jpg"] == [("blue", 350, 19, 450, 69)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["MODEL", *APPEND_FLAGS, "--classes", "blue"], "has 'red', but the new frames would have 'blue'"),
        (["none", *APPEND_FLAGS, "--classes", "R_E_D"], "'R_E_D' conflicts with 'red'"),
        (["none", *APPEND_FLAGS, "--classes", "Red"], "'Red' conflicts with 'red'"),
        (["none", *APPEND_FLAGS, "--classes", "reds"], "To add it as another class, name both"),
        (["none", "--out", "data", "--classes", "red"], "Add to it with --append"),
        (["none", "--out", "missing", "--append"], "missing is not a directory"),
        (["none", "--out", "new"], "needs the dataset's class names"),
        (["MODEL", *APPEND_FLAGS, "--background"], "MODEL must be none"),
    ],
)
@pytest.mark.usefixtures("red_dataset")
def test_label_rejects_conflicting_arguments_and_changes_nothing(spot_model, capsys, arguments, message):
    files = read_files()
    assert main(["label", arguments[0].replace("MODEL", str(spot_model)), "two", *arguments[1:], *BACKEND_FLAGS]) == 1
    assert message in capsys.readouterr().err
    assert (read_files(), sorted(os.listdir())) == (files, ["data", "one", "two"])


@pytest.mark.usefixtures("red_dataset")
def test_append_rejects_directory_that_is_read_as_yolo(run_label, capsys):
    Path("data/data.yaml").write_text("train: images/default\nnames: [red]\n")
    assert run_label("two", *APPEND_FLAGS) == 1
    assert "is a YOLO dataset, but --append needs COCO" in capsys.readouterr().err


@pytest.mark.usefixtures("red_dataset")
def test_append_after_sigkill_reports_and_reuses_unlisted_images(caplog):
    annotations = ANNOTATION_FILE.read_bytes()
    command = ["label", "none", "two", *APPEND_FLAGS, "--background"]
    kill_at_audit_event("os.rename", ANNOTATION_FILE.name, *command)
    assert ANNOTATION_FILE.read_bytes() == annotations
    assert main(command) == 0
    assert "2 image(s), such as" in caplog.text
    assert list(read_labels())[2:] == ["f30.two_000000.jpg", "f40.two_000001.jpg"]
    assert not list(Path("data").rglob(".*"))


@pytest.mark.parametrize("max_file_bytes", [100, 500_000], ids=["image", "annotations"])
@pytest.mark.usefixtures("red_dataset")
def test_append_changes_nothing_when_disk_is_full(run_label, capsys, max_file_bytes):
    ANNOTATION_FILE.write_text(json.dumps({**read_content(), "notes": "x" * 500_000}))
    files = read_files()
    with limit_file_size(max_file_bytes):
        assert run_label("two", *APPEND_FLAGS) == 1
    assert "File too large. Free disk space" in capsys.readouterr().err
    assert read_files() == files


def call_after_labeling(monkeypatch, callback):
    label_frames = ModelLabeler.label_frames

    def label_and_call(self, images):
        result = label_frames(self, images)
        callback()
        return result

    monkeypatch.setattr(ModelLabeler, "label_frames", label_and_call)


@pytest.mark.usefixtures("red_dataset")
def test_append_changes_nothing_after_sigint(run_label, monkeypatch, caplog):
    files = read_files()
    call_after_labeling(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    assert run_label("two", *APPEND_FLAGS) == 130
    assert "No frame was added to data" in caplog.text
    assert read_files() == files


@pytest.mark.usefixtures("red_dataset")
def test_append_keeps_correction_saved_during_labeling(run_label, monkeypatch):
    corrected = json.dumps({**read_content(), "annotations": []})
    call_after_labeling(monkeypatch, lambda: ANNOTATION_FILE.write_text(corrected))
    assert run_label("two", *APPEND_FLAGS) == 0
    assert [len(boxes) for boxes in read_labels().values()] == [0, 0, 1, 1]


@pytest.mark.usefixtures("red_dataset")
def test_append_waits_for_concurrent_append_and_adds_no_duplicates(run_label, caplog):
    shutil.copytree("data", "other")
    assert run_label("two", "--out", "other", "--append") == 0
    descriptor = os.open("data", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)

    def finish_other_append():
        try:
            wait_until(lambda: "Waiting for another" in caplog.text)
            shutil.copytree("other", "data", dirs_exist_ok=True)
        finally:
            os.close(descriptor)

    thread = threading.Thread(target=finish_other_append)
    thread.start()
    assert main(["label", "none", "two", *APPEND_FLAGS]) == 0
    thread.join()
    assert read_content() == read_content("other/annotations/instances_default.json")
