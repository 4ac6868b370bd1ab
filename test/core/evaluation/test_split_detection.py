import threading

import cv2
import numpy as np
import pytest

pytest.importorskip("rapidjson")

from edgeyolo_core import BadFrame, Detector
from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation.split_detection import detect_in_split
from edgeyolo_core.streams.sinks import write_image
from fixtures.datasets import write_files
from fixtures.spot_model import create_spot_image

# The two images that share an input size are not the first ones.
IMAGE_WIDTHS = (400, 640, 500, 640)


@pytest.fixture
def split(tmp_path):
    write_files(tmp_path, {"classes.txt": "red", **{f"{index}.txt": "" for index in range(len(IMAGE_WIDTHS))}})
    for index, width in enumerate(IMAGE_WIDTHS):
        write_image(tmp_path / f"{index}.png", np.roll(create_spot_image(), -32 * index, 1)[:, :width])
    return read_dataset(tmp_path).splits["train"]


def test_detect_in_split_returns_sequential_results_in_image_order(spot_model, split):
    with Detector(spot_model, backend="onnxruntime") as detector:
        actual = [detections.xyxy.tolist() for detections in detect_in_split(detector, split, threading.Event())]
        expected = [detector(cv2.imread(str(split.get_image_path(index)))).xyxy.tolist() for index in range(len(split))]
    assert actual == expected
    assert len(set(map(str, expected))) == len(IMAGE_WIDTHS)


def test_detect_in_split_raises_for_image_that_became_unreadable(spot_model, split):
    split.get_image_path(2).unlink()
    with Detector(spot_model, backend="onnxruntime") as detector, pytest.raises(
        BadFrame, match=r"2\.png cannot be read"
    ):
        detect_in_split(detector, split, threading.Event())


def test_detect_in_split_raises_cancelled_when_stop_is_set(spot_model, split):
    stop = threading.Event()
    with Detector(spot_model, stop=stop, backend="onnxruntime") as detector:
        stop.set()
        with pytest.raises(Cancelled):
            detect_in_split(detector, split, stop)
