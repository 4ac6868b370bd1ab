"""The detector's subscription to a camera, its output topics, and the association of results with frames."""

import time

import cv2
import numpy as np
import pytest
import yaml

pytest.importorskip("rclpy")

from rclpy.qos import QoSDurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage, Image

from edgeyolo_core.imaging.encodings import decode_image_message
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_ros.nodes.common.image_messages import to_image_message, to_jpeg_message
from fixtures.paths import ROOT
from fixtures.ros import (
    BEST_EFFORT,
    ERROR_LEVEL,
    RELIABLE,
    WARN_LEVEL,
    create_frame,
    create_header,
    publish_until,
    unpack_detection,
)
from fixtures.spot_model import RED, create_spot_image
from fixtures.waiting import wait_until
from vision_msgs import msg as vision

RELIABILITY_NAMES = {RELIABLE: "reliable", BEST_EFFORT: "best_effort"}


def get_result_stamps_sec(harness):
    return [result.header.stamp.sec for result in harness.results]


@pytest.mark.parametrize(
    ("first_reliability", "second_reliability"),
    [(RELIABLE, BEST_EFFORT), (BEST_EFFORT, RELIABLE)],
    ids=RELIABILITY_NAMES.get,
)
def test_subscription_matches_reliability_of_existing_and_restarted_camera(
    harness, first_reliability, second_reliability
):
    def get_subscription_reliabilities():
        return [info.qos_profile.reliability for info in harness.node.get_subscriptions_info_by_topic("image")]

    def assert_subscription_matches(camera, reliability):
        harness.connect_camera(camera)
        harness.wait_for_status(reliability=RELIABILITY_NAMES[reliability])
        assert len(harness.detect_frame(camera, create_frame(1)).detections) == 1
        wait_until(lambda: get_subscription_reliabilities() == [reliability])

    camera = harness.create_publisher(first_reliability)
    harness.start_detector()
    assert_subscription_matches(camera, first_reliability)
    for reliability in (second_reliability, first_reliability):
        harness.node.destroy_publisher(camera)
        camera = harness.create_publisher(reliability)
        assert_subscription_matches(camera, reliability)


@pytest.mark.parametrize("reliability", RELIABILITY_NAMES, ids=RELIABILITY_NAMES.get)
def test_detector_publishes_one_result_per_frame_of_late_camera(harness, reliability):
    harness.start_detector(input_size="640x384")
    camera = harness.create_publisher(reliability)
    # Frames with stamp 0 detect the DDS match. The reliability switch occurs during the following frames.
    publish_until(lambda: harness.results, camera, period_s=0.02)
    for sec in range(1, 41):
        harness.detect_frame(camera, create_frame(sec))
        time.sleep(0.02)
    harness.wait_for_status(reliability=RELIABILITY_NAMES[reliability])
    assert [sec for sec in get_result_stamps_sec(harness) if sec] == list(range(1, 41))


def test_diagnostics_distinguish_missing_publisher_from_incompatible_qos(harness):
    other_camera = harness.create_publisher(topic="cam0")
    process = harness.start_detector("-r", "image:=cam1", image_reliability="reliable")
    wait_until(lambda: f"no publisher: {harness.namespace}/cam1 has 0 publishers" in process.read_output())
    status = harness.wait_for_status()
    assert (status["state"], status["level"], status["publishers"]) == ("no publisher", WARN_LEVEL, "0")
    assert status["topic"] == f"{harness.namespace}/cam1"
    assert status["advice"].endswith(f"seen: {other_camera.topic_name}.")
    harness.create_publisher(BEST_EFFORT, "cam1")
    assert harness.wait_for_status(state="incompatible QoS")["level"] == ERROR_LEVEL


def test_detector_reports_stale_input_and_repeats_no_result_after_last_frame(harness):
    harness.start_detector()
    camera = harness.connect_camera()
    for sec in (1, 2, 3):
        harness.detect_frame(camera, create_frame(sec))
        time.sleep(1)
    status = harness.wait_for_status(state="stale input")
    assert status["level"] == WARN_LEVEL
    assert status["advice"].endswith("the network link to it.")
    assert get_result_stamps_sec(harness) == [1, 2, 3]


def test_stale_input_advises_camera_restart_if_no_frame_was_ever_received(harness):
    harness.start_detector(stale_after_s=0.2)
    harness.create_publisher()
    assert harness.wait_for_status(state="stale input")["advice"].endswith("restart the camera.")


def test_detections_and_annotated_image_copy_input_header(harness):
    harness.start_detector()
    annotated_messages = harness.collect_messages(Image, "detections/image")
    camera = harness.connect_camera()
    publish_until(lambda: annotated_messages, camera)
    header = create_header(123, 456)
    image = create_spot_image(spots=[(10, 10, RED), (60, 30, RED)])
    result = harness.detect_frame(camera, to_image_message(image, header))
    assert [detection.header for detection in result.detections] == [header, header]
    (annotated_message,) = wait_until(lambda: [message for message in annotated_messages if message.header == header])
    annotated_image = decode_image_message(annotated_message)
    # The left edge of the first box is drawn, and its interior stays black.
    assert annotated_image[90, 30].any()
    assert not annotated_image[90, 40].any()


def test_detector_scales_boxes_to_each_frame_size_and_publishes_empty_array(harness):
    harness.start_detector()
    camera = harness.connect_camera()
    cases = [((1280, 720), 16, [540, 310, 740, 410]), ((640, 480), 8, [270, 155, 370, 205])]
    for sec, (size_wh, cell_size, expected_xyxy) in enumerate(cases, 1):
        image = create_spot_image(size_wh, cell_size=cell_size)
        (detection,) = harness.detect_frame(camera, create_frame(sec, image)).detections
        expected = ("red", pytest.approx(0.982, abs=0.001), pytest.approx(expected_xyxy, abs=0.01))
        assert unpack_detection(detection) == expected
    assert len(harness.detect_frame(camera, create_frame(3, create_spot_image(spots=[]))).detections) == 0


@pytest.mark.exclusive
def test_detector_drops_frames_and_keeps_latency_bounded_with_slow_inference(harness):
    harness.start_detector(instrumented=True, env={"FAKE_DELAY_S": "0.1"})
    camera = harness.connect_camera()
    # The spot is in the left half of even frames, and in the right half of odd frames.
    images = [create_spot_image(spots=[(column, 22, RED)]) for column in (10, 70)]
    latest_sec = 0
    lags_in_frames = []

    def record_lag(result):
        lags_in_frames.append(latest_sec - result.header.stamp.sec)

    harness.node.create_subscription(vision.Detection2DArray, "detections", record_lag, 10)
    for latest_sec in range(1, 301):
        camera.publish(create_frame(latest_sec, images[latest_sec % 2]))
        time.sleep(1 / 30)
    wait_until(lambda: harness.results[-1].header.stamp.sec == 300)
    stamps_sec = get_result_stamps_sec(harness)
    assert stamps_sec == sorted(set(stamps_sec))
    is_in_right_half = [unpack_detection(result.detections[0]).xyxy[0] > 320 for result in harness.results]
    assert is_in_right_half == [sec % 2 == 1 for sec in stamps_sec]
    # A lag of 6 frames is 200 ms. With a queue of ten frames, it would be 13.
    window_size = len(lags_in_frames) // 3
    for window in (lags_in_frames[:window_size], lags_in_frames[-window_size:]):
        median_lag = sorted(window)[window_size // 2]
        assert median_lag <= 6

    idle_status = harness.wait_for_status(output_hz="0.0")
    assert int(idle_status["dropped"]) > 100
    assert int(idle_status["dropped"]) + int(idle_status["processed"]) == int(idle_status["received"])
    busy_status = next(status for status in reversed(harness.get_statuses()) if status["inference_ms"])
    assert float(busy_status["latency_ms"]) >= float(busy_status["inference_ms"]) >= 100
    assert float(busy_status["frame_age_ms"]) > 0


def test_detector_logs_truncated_frames_once_and_continues_with_other_encodings(harness):
    process = harness.start_detector()
    camera = harness.connect_camera()
    truncated = Image(header=create_header(1), width=640, height=480, step=1920, encoding="bgr8", data=bytes(100))
    for bad_frame_count in (1, 2, 3):
        camera.publish(truncated)
        assert "but has 100" in harness.wait_for_status(bad_frames=str(bad_frame_count))["advice"]
    mono = Image(header=create_header(2), width=64, height=48, step=64, encoding="mono8", data=bytes([77]) * 64 * 48)
    assert len(harness.detect_frame(camera, mono).detections) == 0
    rgb = create_frame(3, cv2.cvtColor(create_spot_image(), cv2.COLOR_BGR2RGB))
    rgb.encoding = "rgb8"
    assert unpack_detection(harness.detect_frame(camera, rgb).detections[0]).class_name == "red"
    assert get_result_stamps_sec(harness) == [2, 3]
    assert process.read_output().count("Bad frame") == 1


def test_boxes_stay_inside_narrow_12_bit_lidar_image(harness):
    harness.start_detector(model="starter", input_size="1024x64", score_threshold=0.05)
    person = cv2.resize(
        cv2.imread(str(SAMPLE_IMAGE_PATH), cv2.IMREAD_GRAYSCALE), (64, 64), interpolation=cv2.INTER_AREA
    )
    image = np.zeros((64, 1024), "<u2")
    image[:, 960:] = person * 16.0
    message = Image(header=create_header(1), width=1024, height=64, step=2048, encoding="mono16", data=image.tobytes())
    detections = harness.detect_frame(harness.connect_camera(), message).detections
    xyxy = np.array([unpack_detection(detection).xyxy for detection in detections])
    assert xyxy[0, 0] > 950
    assert ((xyxy > -1e-3) & (xyxy < np.array([1024, 64, 1024, 64]) + 1e-3)).all()


@pytest.mark.parametrize(
    "remap_rule", ["image:=cam/raw", "image:=cam/raw/compressed", "image/compressed:=cam/raw/compressed"]
)
def test_compressed_transport_resolves_remapped_topic(harness, remap_rule):
    harness.start_detector("-r", remap_rule, image_transport="compressed")
    image = create_spot_image((1280, 720), [(20, 11, RED)], cell_size=32)
    camera = harness.create_publisher(topic="cam/raw/compressed", message_type=CompressedImage)
    harness.connect_camera(camera, to_jpeg_message(image, create_header(0)))
    detections = harness.detect_frame(camera, to_jpeg_message(image, create_header(1))).detections
    assert {unpack_detection(detection).class_name for detection in detections} == {"red"}


@pytest.mark.skipif(not hasattr(vision, "LabelInfo"), reason="needs vision_msgs 4.1")
def test_late_subscriber_receives_latched_vision_info_and_label_info(harness):
    harness.start_detector(score_threshold=0.5)
    latched_qos = QoSProfile(depth=1, durability=QoSDurabilityPolicy.TRANSIENT_LOCAL)
    vision_infos = harness.collect_messages(vision.VisionInfo, "vision_info", latched_qos)
    label_infos = harness.collect_messages(vision.LabelInfo, "label_info", latched_qos)
    wait_until(lambda: vision_infos and label_infos)
    assert vision_infos[0].method == "YOLOX from source.onnx"
    class_map = [(entry.class_id, entry.class_name) for entry in label_infos[0].class_map]
    assert class_map == [(0, "blue"), (1, "green"), (2, "red")]
    assert label_infos[0].threshold == 0.5


def test_rviz_configs_match_type_and_qos_of_published_topics(harness):
    message_types = {"Image": "sensor_msgs/msg/Image", "MarkerArray": "visualization_msgs/msg/MarkerArray"}
    harness.start_node("locator", mode="ground", pose_source="pose")
    harness.start_detector()
    configs = [yaml.safe_load(path.read_text()) for path in ROOT.glob("config/*.rviz")]
    displays = [
        display for config in configs for display in config["Visualization Manager"]["Displays"] if "Topic" in display
    ]
    assert len(displays) == 6
    for display in displays:
        topic = display["Topic"]
        (publisher,) = wait_until(lambda topic=topic: harness.node.get_publishers_info_by_topic(topic["Value"]))
        assert publisher.topic_type == message_types[display["Class"].replace("rviz_default_plugins/", "")]
        assert topic["Reliability Policy"].upper() == publisher.qos_profile.reliability.name
        assert topic["Durability Policy"].upper().replace(" ", "_") == publisher.qos_profile.durability.name


def test_detector_warns_about_truncation_only_with_default_max_detections(harness):
    harness.start_detector(nms_kind="none")
    spots = [(10 + column, 10 + row, RED) for column in range(20) for row in range(20)]
    crowded_frame = create_frame(0, create_spot_image(spots=spots))
    camera = harness.create_publisher()
    publish_until(lambda: harness.get_statuses()[-1]["state"] == "too many objects", camera, crowded_frame)
    assert len(harness.results[-1].detections) == 300

    assert harness.set_parameter("max_detections", 5).successful
    publish_until(lambda: len(harness.results[-1].detections) == 5, camera, crowded_frame)
    harness.wait_for_status()
    previous_count = int(harness.wait_for_status()["truncated"])
    publish_until(lambda: int(harness.get_statuses()[-1]["truncated"]) > previous_count, camera, crowded_frame)
    assert harness.get_statuses()[-1]["state"] == "ok"


def test_burst_of_frames_is_not_counted_as_lost_and_4k_frames_are_not_queued(harness):
    harness.start_detector()
    camera = harness.connect_camera()
    lost_count = harness.wait_for_status(reliability="reliable")["lost"]
    frames = [create_frame(sec, create_spot_image((320, 184))) for sec in range(1, 21)]
    for start_index in range(0, 20, 4):
        for message in frames[start_index : start_index + 3]:
            camera.publish(message)
        harness.detect_frame(camera, frames[start_index + 3])
    assert harness.wait_for_status()["lost"] == lost_count

    def get_subscription_gids():
        return {tuple(info.endpoint_gid) for info in harness.node.get_subscriptions_info_by_topic(camera.topic_name)}

    # Discovery does not carry the history depth, so the test verifies only that the subscription is replaced.
    previous_gids = get_subscription_gids()
    large_frame = create_frame(30, create_spot_image((3840, 2160), cell_size=48))
    publish_until(lambda: get_subscription_gids() - previous_gids, camera, large_frame, period_s=0.5)
    harness.results.clear()
    publish_until(lambda: harness.results, camera, large_frame, period_s=0.5)
    assert len(harness.results[0].detections) == 1
