import time
from typing import NamedTuple

import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CompressedImage
from vision_msgs.msg import Detection2DArray

from edgeyolo_core import UserError
from edgeyolo_core.imaging.encodings import decode_image_message
from edgeyolo_ros.common.camera_names import CameraNamespaceSettings
from fixtures.paths import ROOT
from fixtures.ros import create_frame, create_header, publish_until, unpack_detection
from fixtures.spot_model import BLUE, GREEN, RED, create_spot_image
from fixtures.waiting import wait_until


class CameraSpec(NamedTuple):
    class_name: str
    color: tuple
    cell_size: int
    row_count: int


CAMERAS = {
    "a": CameraSpec("red", RED, 8, 12),
    "b": CameraSpec("green", GREEN, 8, 12),
    "c": CameraSpec("blue", BLUE, 16, 12),
    "d": CameraSpec("red", RED, 4, 20),
}
FRAME_RATE_HZ = 25
FRAME_PERIOD_NS = 10**9 // FRAME_RATE_HZ
FIRST_STAMP_SEC = 100


def get_spot_column(frame_index):
    """The position tells adjacent frames apart. It stays within the box, so dropped frames cannot end the track."""
    return 20 + frame_index % 3


def create_camera_frame(camera_name, frame_index):
    spec = CAMERAS[camera_name]
    size_wh = (80 * spec.cell_size, spec.row_count * spec.cell_size)
    image = create_spot_image(size_wh, [(get_spot_column(frame_index), 5, spec.color)], spec.cell_size)
    message = create_frame(0, image)
    message.header = create_header(*divmod(FIRST_STAMP_SEC * 10**9 + frame_index * FRAME_PERIOD_NS, 10**9))
    message.header.frame_id = camera_name
    return message


def get_frame_index(result):
    stamp = result.header.stamp
    return (stamp.sec - FIRST_STAMP_SEC) * FRAME_RATE_HZ + stamp.nanosec // FRAME_PERIOD_NS


def test_four_cameras_keep_own_header_scale_and_tracks_when_one_stops(harness):
    options = {"model": harness.model, "backend": "onnxruntime", "track": "true", "stale_after_s": 0.5}
    process = harness.start_node("detector", cameras="[a, b, c, d]", image_topic="image_raw", **options)
    harness.wait_until_running(process, "detector: a")
    publishers = {name: harness.create_publisher(topic=f"{name}/image_raw") for name in CAMERAS}
    results = {name: harness.collect_messages(Detection2DArray, f"{name}/detections") for name in CAMERAS}
    for name, publisher in publishers.items():
        publish_until(lambda name=name: results[name], publisher, create_camera_frame(name, 0), period_s=0.1)
    for frame_index in range(1, 80):
        active_names = "abcd" if frame_index < 40 else "acd"
        for name in active_names:
            publishers[name].publish(create_camera_frame(name, frame_index))
        time.sleep(0.025)
    assert harness.wait_for_status("detector: b", state="stale input")["topic"] == f"{harness.namespace}/b/image_raw"

    for name, spec in CAMERAS.items():
        frame_indices = [get_frame_index(result) for result in results[name]]
        assert frame_indices == sorted(frame_indices)
        assert (frame_indices[-1] > 60) == (name != "b")
        for frame_index, result in zip(frame_indices, results[name]):
            (detection,) = result.detections
            assert (detection.header.frame_id, detection.id) == (name, "1")
            class_name, _, xyxy = unpack_detection(detection)
            expected_left = (8 * get_spot_column(frame_index) - 50) * spec.cell_size / 8
            assert (class_name, xyxy[0]) == (spec.class_name, pytest.approx(expected_left, abs=0.1))


def test_drone_config_enables_tiling_tracking_and_rate_limited_jpegs(harness):
    harness.start_detector("--params-file", str(ROOT / "config/drone_detector.yaml"))
    assert harness.set_parameter("jpeg_rate_hz", 0.001).successful
    jpegs = harness.collect_messages(CompressedImage, "detections/image/compressed")
    # The spot is too small to be detected without tiling, and covers an entire cell of a tile at any offset.
    image = create_spot_image((1920, 640), [(114, 10, RED)], cell_size=16)
    camera = harness.create_publisher()
    publish_until(lambda: jpegs, camera, create_frame(0, image))

    (first,), (second,), (after_time_jump,) = (
        harness.detect_frame(camera, create_frame(sec, image)).detections for sec in (100, 101, 50)
    )
    # The tolerance is one cell.
    xyxy = unpack_detection(first).xyxy
    assert xyxy == pytest.approx([1778, 143, 1878, 193], abs=8)
    assert first.id == second.id != after_time_jump.id
    wait_until(lambda: any(int(values["skipped_tiles"]) for values in harness.get_statuses()))

    (annotated_image,) = map(decode_image_message, jpegs)
    assert annotated_image.shape == (213, 640, 3)
    box_bottom_edge = annotated_image[int(xyxy[3] / 3), 598:620]
    assert box_bottom_edge.min(0).max() > 150


@pytest.mark.parametrize("value", ["front,rear", ["front", "2nd"], ["a b"], [f"c{index}" for index in range(33)]])
def test_cameras_setting_rejects_invalid_namespace_list(value):
    with pytest.raises(UserError, match="must be a list of up to 32 namespaces"):
        CameraNamespaceSettings(value)
