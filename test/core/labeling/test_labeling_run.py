import threading

import cv2
import numpy as np
import pytest

from edgeyolo_core.datasets.frame_names import parse_frame_name
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.labeling.contact_sheet import render_contact_sheet
from edgeyolo_core.labeling.existing_dataset import DatasetLayout
from edgeyolo_core.labeling.labeler import FrameLabels, LabelingResult
from edgeyolo_core.labeling.recordings import open_recordings
from edgeyolo_core.labeling.run import label_recordings
from edgeyolo_core.structures.detections import Detections
from fixtures.class_names import EDGE_CASE_NAMES
from fixtures.datasets import collect_labels

LEVELS = (60, 110, 160, 210)
XYXY = (800, 100, 1200, 500)


def create_detections(*scores, name="cone"):
    return Detections(
        np.array([XYXY] * len(scores)).reshape(-1, 4), np.array(scores), np.zeros(len(scores), int), (name,)
    )


class FakeLabeler:
    """Gives four frames a confident, a doubtful, an ignored and a rejected box."""

    classes = ("cone",)

    def label_frames(self, images):
        assert [image[300, 1000, 0] for image in images] == list(LEVELS)
        frames = [
            FrameLabels(create_detections(0.9)),
            FrameLabels(create_detections(0.3)),
            FrameLabels(create_detections(), ignored=create_detections(0.2)),
            FrameLabels(create_detections(), rejected=create_detections(0.1)),
        ]
        return LabelingResult(frames, "Model-labelled by a fake")


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labeling")
    (directory / "in").mkdir()
    for level in LEVELS:
        image = np.zeros((720, 1280, 3), np.uint8)
        cv2.rectangle(image, XYXY[:2], XYXY[2:], (level,) * 3, cv2.FILLED)
        cv2.imwrite(str(directory / f"in/{level}.png"), image)
    layout = DatasetLayout.create_default(directory / "data")
    label_recordings(open_recordings([str(directory / "in")], None), FakeLabeler(), layout, 9, threading.Event())
    return layout.directory


def test_dataset_has_boxes_and_ignored_regions_but_no_rejected_box_or_contact_sheet(dataset_directory):
    dataset = read_dataset(dataset_directory)
    assert list(collect_labels(dataset).values()) == [[("cone", *XYXY)], [("cone", *XYXY)], [("(cone)", *XYXY)], []]
    assert dataset.problems.warnings == []


def test_contact_sheet_shows_confident_doubtful_and_missed_objects_from_left_to_right(dataset_directory):
    sheet = cv2.imread(str(dataset_directory / "contact_sheet.jpg"), cv2.IMREAD_GRAYSCALE)
    regions = []
    for level in LEVELS:
        mask = (np.abs(sheet.astype(int) - level) <= 3).astype(np.uint8)
        regions.append(cv2.boundingRect(cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((9, 9)))))
    assert [3 * left // sheet.shape[1] for left, *_ in regions] == [0, 1, 1, 2]
    # The missed object is shown in its whole frame, and the others are cropped.
    assert [width > 80 for _, _, width, _ in regions] == [True, True, True, False]


def test_contact_sheet_accepts_any_class_name_and_has_bounded_size(dataset_directory):
    classes = [*EDGE_CASE_NAMES, *map(str, range(500))]
    result = LabelingResult([FrameLabels(create_detections(0.5, name=classes[0]))], "Model-labelled by 模型.onnx")
    sheet = render_contact_sheet(result, classes, [next(dataset_directory.glob("images/*/*.jpg"))])
    assert max(sheet.shape) < 3000


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("VID_20260108_123456_000020.jpg", ("VID_20260108_123456", 20)),
        ("IMG_0001.photos-2_000007.jpg", ("photos-2", 7)),
        ("90fbb0c7-drive_1000000.jpg", ("drive", 1_000_000)),
        ("90fbb0c7__drive_000001.jpg", ("drive", 1)),
        ("20260108-drive_000001.jpg", ("20260108-drive", 1)),
        ("drive_12.jpg", None),
    ],
)
def test_parse_frame_name_returns_recording_and_index(file_name, expected):
    assert parse_frame_name(file_name) == expected
