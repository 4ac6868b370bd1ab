"""The detector on H.264 and H.265 topics."""

import os
import pickle
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CompressedImage, Image
from std_srvs.srv import SetBool

from edgeyolo_core.imaging.encodings import decode_image_message
from fixtures.paths import FAKES_DIRECTORY
from fixtures.ros import create_header, publish_until, unpack_detection
from fixtures.spot_model import RED, create_spot_image
from fixtures.video_packets import encode_images
from fixtures.waiting import wait_until

IMAGES = [create_spot_image((640, 64), [(10 + 2 * index, 3, RED)]) for index in range(24)]


def assert_boxes_match_stamps(results):
    for result in results:
        left_edges = [unpack_detection(detection).xyxy[0] for detection in result.detections]
        assert left_edges == pytest.approx([30 + 16 * result.header.stamp.sec], abs=1)


def create_message(packet):
    return CompressedImage(header=create_header(packet.index), format="h264", data=packet.content)


def test_h264_topic_survives_rate_limit_loss_and_disabling(harness):
    detector = harness.start_detector("-r", "image:=image_compressed")
    annotated_images = harness.collect_messages(Image, "detections/image")
    camera = harness.node.create_publisher(CompressedImage, "image_compressed", 30)
    messages = [create_message(packet) for packet in encode_images(IMAGES, "h264", "bframes=0:qp=10")]
    publish_until(lambda: "starts between key frames" in detector.read_output(), camera, messages[1], period_s=0.05)
    publish_until(lambda: harness.results and annotated_images, camera, messages[0], period_s=0.05)
    assert decode_image_message(annotated_images[0]).shape == (64, 640, 3)

    # The result of a packet does not wait for the next one.
    for message in messages[1:3]:
        harness.detect_frame(camera, message)
    for message in messages[4:8]:
        camera.publish(message)
        time.sleep(0.02)
    harness.detect_frame(camera, messages[8])
    assert {result.header.stamp.sec for result in harness.results} == {0, 1, 2, 8}

    assert harness.set_parameter("max_rate_hz", 4.0).successful
    for message in messages[9:15]:
        camera.publish(message)
    time.sleep(0.5)
    harness.detect_frame(camera, messages[15])
    assert 14 not in {result.header.stamp.sec for result in harness.results}

    for is_enabled in (False, True):
        harness.call_service(SetBool, "enable", data=is_enabled)
    publish_until(lambda: harness.results[-1].header.stamp.sec == 16, camera, messages[16], period_s=0.05)
    assert_boxes_match_stamps(harness.results)


def test_ffmpeg_subtopic_is_found_and_missing_package_is_named(harness, tmp_path):
    if "EDGEYOLO_MESSAGE_LAYOUTS" not in os.environ:
        pytest.skip("needs the messages that scripts/run generates")
    prefix = Path(os.environ["EDGEYOLO_MESSAGE_LAYOUTS"]).with_name("ffmpeg_image_transport_msgs")
    directories = {"LD_LIBRARY_PATH": prefix / "lib", "PYTHONPATH": next(prefix.glob("lib/python3*/site-packages"))}
    environment = {name: f"{directory}:{os.environ[name]}" for name, directory in directories.items()}
    packets = encode_images(IMAGES, "hevc", "bframes=3:qp=10")
    (tmp_path / "packets").write_bytes(pickle.dumps([tuple(packet) for packet in packets]))
    publisher_arguments = (f"{harness.namespace}/image/ffmpeg", tmp_path / "packets")
    harness.start_process(
        sys.executable, FAKES_DIRECTORY / "ffmpeg_publisher.py", *publisher_arguments, env=environment
    )
    without_package = harness.start_node("detector", "-r", "__node:=other", model=harness.model, backend="onnxruntime")
    harness.start_detector(env=environment)
    wait_until(lambda: len({result.header.stamp.sec for result in harness.results}) > 16)
    assert_boxes_match_stamps(harness.results)
    wait_until(lambda: "apt install ros-jazzy-ffmpeg-image-transport-msgs" in without_package.read_output())
