"""Runs the code blocks of docs/python.md. test/ros/nodes/test_person_follower.py runs the rclpy one."""

import shutil

import cv2
import numpy as np
import pytest

from edgeyolo_core import Detections
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_zoo.registry import resolve_model_path
from fixtures.manual import read_python_blocks
from fixtures.paths import ROOT
from fixtures.scenes import create_optical_rotation, create_standing_object, project_to_box, write_calibration

PHOTO = cv2.imread(str(SAMPLE_IMAGE_PATH))
# The first box is a person 5 m ahead and 1 m to the left of a camera at a height of 1.2 m and a pitch of 15 degrees.
PERSON_BOX = project_to_box((create_standing_object((5, 1, 0)) - (0, 0, 1.2)) @ create_optical_rotation(0, 15, 0))
DETECTIONS = Detections(
    np.float32([PERSON_BOX, [400, 200, 500, 300]]), np.float32([0.9, 0.3]), np.array([1, 0]), ("car", "person")
)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Return a function that runs a block of a section beside its input files, and returns its variables and output."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(resolve_model_path("starter"), "m.onnx")

    def run_block(section, index=0, **variables):
        exec(read_python_blocks("python.md", section)[index], variables)
        return variables, capsys.readouterr().out.splitlines()

    return run_block


def test_every_block_has_a_test():
    # One for each call of `run_example` below, and the rclpy node.
    assert (ROOT / "docs/python.md").read_text().count("```python") == 10


def test_detector_example_prints_and_draws_person(run_example):
    shutil.copy(SAMPLE_IMAGE_PATH, "photo.jpg")
    variables, (line,) = run_example("`Detector`")
    assert line.startswith("person 0.")
    assert variables["detections"].image_wh == PHOTO.shape[1::-1]
    assert (cv2.absdiff(cv2.imread("annotated.jpg"), PHOTO).max(2) > 60).sum() > 1000


def test_indexing_example_selects_rows(run_example):
    _, lines = run_example("`Detections`", detections=DETECTIONS)
    assert (lines[0], len(lines)) == ("person 1 1 Detections([", 3)


@pytest.mark.parametrize("row_count", [0, 2])
def test_supervision_example_gives_detections_that_it_filters_and_draws(run_example, row_count):
    supervision = pytest.importorskip("supervision")
    converted = run_example("Converting to supervision", detections=DETECTIONS[:row_count])[0]["converted"]
    assert converted[converted["class_name"] == "car"].xyxy.tolist() == [[400, 200, 500, 300]][:row_count]
    assert supervision.LabelAnnotator().annotate(np.zeros((480, 640, 3), np.uint8), converted).any() == bool(row_count)


def test_source_example_tracks_person_in_video(run_example):
    writer = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, PHOTO.shape[1::-1])
    for _ in range(4):
        writer.write(PHOTO)
    writer.release()
    assert run_example("Frame sources")[1][-2:] == ["2 person 1", "3 person 1"]


def test_source_example_tracks_images_without_capture_times(run_example, tmp_path):
    # A directory with the example's source name.
    (tmp_path / "clip.mp4").mkdir()
    for index in range(3):
        shutil.copy(SAMPLE_IMAGE_PATH, f"clip.mp4/{index}.jpg")
    assert run_example("Frame sources")[1][-1] == "None person 1"


def test_depth_example_prints_objects_with_depth(run_example):
    depth_mm = np.zeros((480, 640), np.uint16)
    depth_mm[:, :320] = 4800
    cv2.imwrite("depth.png", depth_mm)
    assert run_example("3D positions", detections=DETECTIONS)[1] == ["person at 4.8 m"]


def test_ground_example_locates_person_in_both_frames(run_example, tmp_path):
    write_calibration(tmp_path / "camera.yaml")
    variables, _ = run_example("3D positions", 1, detections=DETECTIONS)
    assert variables["in_body_frame"][0].position == pytest.approx([5, 1, 0], abs=0.15)
    assert variables["in_world_frame"][0].position == pytest.approx([15, 6, 0], abs=0.15)


def test_pipeline_and_tracker_examples_print_each_frame(run_example):
    frames = [(index / 25, PHOTO) for index in range(6)]
    assert run_example("`Pipeline`", images=[PHOTO] * 2)[1] == ["['person']"] * 2
    _, lines = run_example("`Pipeline`", 1, frames=frames)
    assert [line.split()[:2] for line in lines[3:]] == [["False", "[1]"], ["True", "[1]"], ["True", "[1]"]]
    assert run_example("`Tracker`", frames=frames)[1][-1] == "['person'] [1]"
