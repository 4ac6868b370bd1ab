"""The detector's own capture of recordings. test_live_sources.py covers streams."""

import json

import cv2
import numpy as np
import psutil
import pytest

pytest.importorskip("rclpy")

from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_srvs.srv import SetBool
from vision_msgs.msg import Detection2DArray

from edgeyolo_core.imaging.encodings import decode_image_message
from edgeyolo_core.streams.sinks import write_image
from fixtures.ros import publish_until, unpack_detection
from fixtures.scenes import create_camera_info_fields
from fixtures.spot_model import BLUE, RED, create_spot_image
from fixtures.waiting import wait_until


def write_calibration(path, size_wh, focal_length_px):
    fields = create_camera_info_fields("plumb_bob", size_wh, focal_length_px)
    keys = {"k": "camera_matrix", "d": "distortion_coefficients", "r": "rectification_matrix", "p": "projection_matrix"}
    matrices = {key: {"data": list(fields[name])} for name, key in keys.items()}
    path.write_text(json.dumps({"image_width": size_wh[0], "image_height": size_wh[1], **matrices}))
    return str(path)


def wait_for_more(messages, count=3):
    expected_count = len(messages) + count
    wait_until(lambda: len(messages) >= expected_count)


def test_detector_captures_each_source_and_publishes_images_on_demand(harness, tmp_path):
    front_image = create_spot_image(spots=[(30, 30, BLUE)])
    write_image(tmp_path / "front.png", front_image)
    write_image(tmp_path / "rear.png", create_spot_image(spots=[(30, 30, RED)]))
    calibration = write_calibration(tmp_path / "front.yaml", front_image.shape[1::-1], 75.0)
    results = {name: harness.collect_messages(Detection2DArray, f"{name}/detections") for name in ("a", "b", "c")}
    camera_infos = harness.collect_messages(CameraInfo, "a/camera_info")
    process = harness.start_node(
        "detector",
        model=harness.model,
        backend="onnxruntime",
        threads=1,
        cameras="[a, b, c]",
        source=json.dumps([str(tmp_path / "front.png"), str(tmp_path / "rear.png"), ""]),
        calibration=json.dumps([calibration, "", ""]),
        rate_hz=30,
    )
    publish_until(lambda: all(results.values()), harness.create_publisher(topic="c/image"), period_s=0.05)
    assert [unpack_detection(results[name][0].detections[0]).class_name for name in "ab"] == ["blue", "red"]
    assert [results[name][0].header.frame_id for name in "abc"] == ["a_optical_frame", "b_optical_frame", "cam_optical"]
    wait_until(lambda: any(info.header == results["a"][-1].header for info in list(camera_infos)))
    assert camera_infos[0].k[0] == 75
    assert psutil.Process(process.pid).children() == []

    images = harness.collect_messages(Image, "a/image")
    jpegs = harness.collect_messages(CompressedImage, "a/image/compressed")
    wait_until(lambda: jpegs and images and any(result.header == images[-1].header for result in list(results["a"])))
    assert np.array_equal(decode_image_message(images[0]), front_image)
    assert decode_image_message(jpegs[0]).shape == front_image.shape

    # While the node is disabled, the publishing process is idle, so it is suspended without a DDS lock.
    harness.call_service(SetBool, "enable", data=False)
    harness.wait_for_status("detector: a", state="disabled")
    (publishing_process,) = psutil.Process(process.pid).children()
    publishing_process.suspend()
    harness.call_service(SetBool, "enable", data=True)
    wait_for_more(results["a"], 10)
    publishing_process.resume()


def test_detector_plays_video_from_activation_and_exits_after_its_last_frame(harness, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter_fourcc(*"FFV1"), 20, (640, 360))
    for index in range(11):
        writer.write(create_spot_image(spots=[(40, 22, RED if index < 5 else BLUE)]))
    writer.release()
    process = harness.start_detector(
        source=tmp_path / "v.avi", loop="false", autostart="false", track="true", detect_interval=2
    )
    for transition_id in (Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_ACTIVATE):
        assert not harness.results
        harness.call_service(ChangeState, "detector/change_state", transition=Transition(id=transition_id))
    assert process.wait(60) == 0
    names = [unpack_detection(detection).class_name for result in harness.results for detection in result.detections]
    assert names[-1] == "blue"
