import json
import subprocess
import sys
import zlib

import cv2
import numpy as np
import psutil
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from edgeyolo_core import UserError
from edgeyolo_core.imaging.encodings import decode_image_message
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_ros.nodes.common.camera_info_publisher import read_calibration
from fixtures.ros import unpack_detection
from fixtures.waiting import wait_until

CALIBRATION_YAML = """image_width: 64
image_height: 48
camera_matrix: {rows: 3, cols: 3, data: [50, 0, 32, 0, 51.5, 24, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [0.1, 1e-3, 0, 0, 0]}
rectification_matrix: {rows: 3, cols: 3, data: [1, 0, 0, 0, 1, 0, 0, 0, 1]}
projection_matrix: {rows: 3, cols: 4, data: [50, 0, 32, 0, 0, 51.5, 24, 0, 0, 0, 1, 0]}
"""


def get_stamp(message):
    return message.header.stamp.sec, message.header.stamp.nanosec


@pytest.fixture
def calibration_path(tmp_path):
    path = tmp_path / "calibration.yaml"
    path.write_text(CALIBRATION_YAML)
    return path


@pytest.mark.exclusive
def test_camera_and_detector_nodes_match_detect_verb_on_real_images(harness, shared_directory, yolox_nano):
    image_directory = shared_directory / "data/tud-campus/img1"
    command = [sys.executable, "-m", "edgeyolo_ros", "detect", yolox_nano, image_directory, "--json", "-"]
    lines = subprocess.check_output([*command, "--backend", "onnxruntime"]).splitlines()
    expected_by_name = {record["source"]: record["detections"] for record in map(json.loads, lines)}
    names_by_checksum = {zlib.crc32(cv2.imread(str(path)).tobytes()): path.name for path in image_directory.iterdir()}
    assert len(expected_by_name) == len(names_by_checksum) == 71

    names_by_stamp = {}

    def on_image(message):
        names_by_stamp[get_stamp(message)] = names_by_checksum[zlib.crc32(message.data)]

    def get_results_by_name():
        results = [result for result in list(harness.results) if get_stamp(result) in names_by_stamp]
        return {names_by_stamp[get_stamp(result)]: result for result in results}

    harness.node.create_subscription(Image, "image", on_image, 10)
    detector = harness.start_detector(model=yolox_nano)
    harness.start_node("camera", source=image_directory)
    # The camera loops, so a dropped frame is published again.
    wait_until(lambda: len(get_results_by_name()) == 71, 200)
    for name, result in get_results_by_name().items():
        assert len(result.detections) >= 3
        assert [unpack_detection(detection) for detection in result.detections] == [
            (expected["class"], pytest.approx(expected["score"], abs=1e-4), pytest.approx(expected["xyxy"], abs=0.011))
            for expected in expected_by_name[name]
        ]
    assert not any("torch" in region.path for region in psutil.Process(detector.pid).memory_maps())


def test_camera_publishes_raw_image_jpeg_and_camera_info(harness, tmp_path, calibration_path):
    image = np.full((48, 64, 3), (200, 100, 0), np.uint8)
    write_image(tmp_path / "a.png", image)
    raw_images = harness.collect_messages(Image, "front/raw")
    camera_infos = harness.collect_messages(CameraInfo, "front/camera_info")
    jpegs = harness.collect_messages(CompressedImage, "front/raw/compressed")
    harness.start_node("camera", "-r", "image:=front/raw", source=tmp_path / "a.png", calibration=calibration_path)
    wait_until(lambda: jpegs and camera_infos and any(raw.header == camera_infos[-1].header for raw in raw_images))
    assert np.array_equal(decode_image_message(raw_images[0]), image)
    assert np.abs(decode_image_message(jpegs[0]).astype(int) - image).max() <= 2
    camera_info = camera_infos[0]
    assert (camera_info.k[4], camera_info.d[1], camera_info.header.frame_id) == (51.5, 0.001, "camera_optical_frame")


def test_camera_exits_at_end_of_video_without_loop(harness, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 2, (64, 48))
    for gray_level in range(0, 250, 25):
        writer.write(np.full((48, 64, 3), gray_level, np.uint8))
    writer.release()
    images = harness.collect_messages(Image, "image")
    assert harness.start_node("camera", source=tmp_path / "v.avi", loop="false").wait(60) == 0
    assert [round(decode_image_message(image).mean() / 25) for image in images][-3:] == [7, 8, 9]


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [("absent.png", "does not exist"), ("wide.png", "is for 64x48, but the frames are 99x48")],
)
def test_camera_exits_with_error_for_unusable_source(harness, tmp_path, calibration_path, source, expected_message):
    write_image(tmp_path / "wide.png", np.zeros((48, 99, 3), np.uint8))
    harness.collect_messages(Image, "image")
    process = harness.start_node("camera", source=tmp_path / source, calibration=calibration_path)
    assert process.wait(60) == 1
    assert expected_message in process.read_output()


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("camera_matrix", "K", "camera_matrix is missing"),
        ("0, 0, 1, 0]", "1]", "projection_matrix"),
        ("}", "", "line 4: .* Fix the YAML"),
    ],
)
def test_read_calibration_error_names_key_or_line(calibration_path, old_text, new_text, expected_message):
    calibration_path.write_text(CALIBRATION_YAML.replace(old_text, new_text))
    with pytest.raises(UserError, match=expected_message):
        read_calibration(f"file://{calibration_path}")


def test_camera_plays_selected_bag_topic(harness, tmp_path):
    bags = pytest.importorskip("fixtures.bags", exc_type=ImportError)
    messages_by_topic = {
        f"/gray{level}": bags.create_image_message(np.full((8, 8, 3), level, np.uint8), 0) for level in (50, 90)
    }
    images = harness.collect_messages(Image, "image")
    harness.start_node("camera", source=bags.write_bag(tmp_path / "bag", [messages_by_topic]), bag_topic="gray90")
    assert (decode_image_message(wait_until(lambda: images)[0]) == 90).all()
