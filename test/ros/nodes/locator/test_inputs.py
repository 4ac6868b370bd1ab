"""The synchronization of the locator's inputs, and its choice of intrinsics."""

import numpy as np
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CameraInfo, CompressedImage
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray

from edgeyolo_core.localization.camera_model import is_in_own_frame
from edgeyolo_core.ros_messages.fields import is_rectified_topic
from edgeyolo_ros.nodes.locator import image_size_subscriber
from fixtures.compressed_depth import encode_compressed_depth
from fixtures.in_process_locator import BOX
from fixtures.ros import create_header
from fixtures.scenes import create_camera_info_fields

CENTERED_BOX = np.array([79.0, 59, 81, 61])
# A baseline of 0.12 m.
RIGHT_PROJECTION = [100.0, 0.0, 80.0, -12.0, 0.0, 100.0, 60.0, 0.0, 0.0, 0.0, 1.0, 0.0]
NADIR_CAMERA_PARAMETERS = {"mode": "ground", "pose_source": "pose", "mount_pitch_deg": 90.0}


def test_locator_rejects_zero_stamp_and_depth_with_constant_stamp(start_locator):
    locator = start_locator()
    locator.publish_depth(create_header(0), 8)
    assert "boxes is 0" in locator.locate_box(create_header(0))

    locator.publish_depth(create_header(5), 8)
    locator.publish_depth(create_header(5), 2)
    assert "depth has the same stamp as a different one" in locator.locate_box(create_header(5))


def test_locator_reads_compressed_depth_until_raw_depth_has_publisher(start_locator):
    locator = start_locator()
    fields = encode_compressed_depth(np.full((120, 160), 2, np.float32))
    locator.publish_message("depth/compressedDepth", CompressedImage(header=create_header(5), **fields))
    assert locator.locate_box(create_header(5)) == pytest.approx([0.4, 0, 2], abs=1e-3)
    locator.publish_depth(create_header(6), 3)
    assert locator.locate_box(create_header(6)) == pytest.approx([0.6, 0, 3])


def test_locator_rejects_detections_with_constant_stamp_unless_duplicates(start_locator):
    locator = start_locator()
    for _ in range(2):
        locator.publish_depth(create_header(5), 2)
        assert locator.locate_box(create_header(5)) == pytest.approx([0.4, 0, 2])
    assert "boxes have the same stamp" in locator.locate_box(create_header(5), BOX + 1)


def test_locator_matches_depth_after_reordering_and_backward_time_jump(start_locator):
    locator = start_locator(wait_s=10.0)
    locator.publish_depth(create_header(5), 8)
    locator.publish_depth(create_header(5, 200_000_000), 8)
    locator.publish_box(create_header(5, 100_000_000))
    locator.publish_depth(create_header(5, 100_000_000), 2)
    assert locator.wait_for_result() == pytest.approx([0.4, 0, 2])

    for header in (create_header(4), create_header(5, 100_000_000)):
        locator.publish_depth(header, 3)
        assert locator.locate_box(header, BOX - 10) == pytest.approx([0.3, -0.3, 3])


def test_fixed_pose_source_needs_no_stamps_and_ignores_stereo_baseline(start_locator):
    locator = start_locator(**{**NADIR_CAMERA_PARAMETERS, "pose_source": "fixed", "mount_z_m": 20.0})
    locator.publish_camera_info(p=RIGHT_PROJECTION)
    for margin in (0, 1):
        xyxy = CENTERED_BOX + margin * np.array([-1, -1, 1, 1])
        assert locator.locate_box(create_header(0), xyxy) == pytest.approx([0, 0, 0], abs=0.01)


def test_locator_scales_intrinsics_to_image_size_or_rejects_mismatch(start_locator):
    locator = start_locator()
    size_publisher = locator.create_size_publisher()
    for sec, scale in ((5, 0.5), (6, 2)):
        locator.publish_depth(create_header(sec), 2)
        size_publisher.publish((int(160 * scale), int(120 * scale)), create_header(sec))
        assert locator.locate_box(create_header(sec), BOX * scale) == pytest.approx([0.4, 0, 2])

    locator.publish_depth(create_header(7), 2)
    assert "boxes/image_size has a publisher, but no message" in locator.locate_box(create_header(7))
    size_publisher.publish((160, 90), create_header(8))
    assert "image is 160x90, but CameraInfo is for 160x120" in locator.locate_box(create_header(8))


def test_detections_wait_for_discovery_and_delivery_of_image_size(start_locator, monkeypatch):
    monkeypatch.setattr(image_size_subscriber, "_DISCOVERY_TIMEOUT_S", 10.0)
    locator = start_locator(wait_s=10.0)
    locator.publish_depth(create_header(5), 2)
    locator.publish_box(create_header(5), BOX / 2)
    size_publisher = locator.create_size_publisher()
    size_publisher.publish((160, 120), create_header(4))
    locator.spin_until(lambda: True)
    size_publisher.publish((80, 60), create_header(5))
    assert locator.wait_for_result() == pytest.approx([0.4, 0, 2])


def test_rectified_image_topic_selects_projection_matrix(start_locator):
    locator = start_locator()
    locator.publish_camera_info(distortion="plumb_bob", p=create_camera_info_fields("none", (160, 120), 80.0)["p"])
    locator.publish_depth(create_header(5), 2)
    locator.create_size_publisher("/camera/image_rect_color").publish((160, 120), create_header(5))
    assert locator.locate_box(create_header(5)) == pytest.approx([0.5, 0, 2])


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        ("/left/image_rect", True),
        ("/camera/image_rect_color/compressed", True),
        ("/image_rect/image_raw", False),
        ("/camera/image_rectangles", False),
        ("/camera/image_rect/ffmpeg", True),
        ("/zed/zed_node/rgb/color/rect/image", True),
        ("/zed/zed_node/rgb/color/raw/image", False),
        ("", False),
    ],
)
def test_is_rectified_topic_recognizes_image_rect_names(topic, expected):
    assert is_rectified_topic(topic) == expected


def test_locator_uses_camera_info_with_image_stamp_during_zoom(start_locator):
    locator = start_locator()
    locator.publish_camera_info(create_header(5), focal_length=200.0)
    locator.publish_camera_info(create_header(6), focal_length=400.0)
    locator.publish_depth(create_header(5), 2)
    assert locator.locate_box(create_header(5)) == pytest.approx([0.2, 0, 2])


def test_right_camera_is_offset_by_baseline_and_rejects_left_depth(start_locator):
    locator = start_locator()
    locator.publish_camera_info(p=RIGHT_PROJECTION)
    locator.publish_depth(create_header(5), 2)
    assert locator.locate_box(create_header(5)) == pytest.approx([0.52, 0, 2])

    locator.publish_camera_info(topic="depth_info")
    assert "0.120 m from the image's, so it is not registered" in locator.locate_box(create_header(5))
    locator.publish_camera_info(topic="depth_info", p=RIGHT_PROJECTION)
    assert locator.locate_box(create_header(5)) == pytest.approx([0.52, 0, 2])


def test_locator_calls_logger_only_once_for_each_persistent_warning(start_locator, monkeypatch):
    locator = start_locator()
    warnings = []
    monkeypatch.setattr(locator.node.get_logger(), "warning", lambda message, **_: warnings.append(message))
    locator.publish_camera_info(p=RIGHT_PROJECTION)
    for sec in (5, 6, 7):
        locator.publish_depth(create_header(sec), 2)
        assert locator.locate_box(create_header(sec)) == pytest.approx([0.52, 0, 2])
    image_size_warning, stereo_offset_warning = warnings
    assert "image_size has no publisher" in image_size_warning
    assert "set own_optical_frame to true" in stereo_offset_warning


@pytest.mark.parametrize(("own_optical_frame", "info_frame"), [(True, "cam_optical"), (False, "left_optical")])
def test_right_camera_in_its_own_frame_is_not_offset(start_locator, own_optical_frame, info_frame):
    locator = start_locator(own_optical_frame=own_optical_frame)
    locator.publish_camera_info(Header(frame_id=info_frame), p=RIGHT_PROJECTION)
    locator.publish_depth(create_header(5), 2)
    assert locator.locate_box(create_header(5)) == pytest.approx([0.4, 0, 2])


@pytest.mark.parametrize(
    ("frame_id", "tx", "expected"),
    [
        ("zed_right_camera_optical_frame", -12.0, True),
        ("camera_infra2_optical_frame", -12.0, True),
        ("oak_left_camera_optical_frame", 12.0, True),
        ("stereo_left_optical_frame", -12.0, False),
        ("camera_infra1_optical_frame", -12.0, False),
        ("right_arm_left_camera", -12.0, False),
        ("stereo_optical_frame", -12.0, False),
        ("stereo_left_optical_frame", 0.0, False),
        ("camera_link_optical", -7.0, True),
        ("stereo_left_optical_frame", -7.0, False),
    ],
)
def test_is_in_own_frame_compares_frame_name_with_sign_of_tx(frame_id, tx, expected):
    projection = [*RIGHT_PROJECTION[:3], tx, *RIGHT_PROJECTION[4:]]
    assert is_in_own_frame(CameraInfo(header=Header(frame_id=frame_id), p=projection), "/camera_info") is expected


def test_is_in_own_frame_applies_gazebo_baseline_on_right_camera_topic():
    info = CameraInfo(header=Header(frame_id="stereo"), p=[*RIGHT_PROJECTION[:3], -7.0, *RIGHT_PROJECTION[4:]])
    assert not is_in_own_frame(info, "/stereo/right/camera_info")


def test_locator_reports_malformed_detections_and_locates_next_frame(start_locator):
    locator = start_locator()
    locator.publish_depth(create_header(100), 2)
    publisher = locator.node.create_publisher(Detection2DArray, "boxes", 10)
    locator.spin_until(publisher.get_subscription_count)
    publisher.publish(b"\0\1\0\0" + 12 * b"\xff")
    assert "cannot be parsed" in locator.spin_until(locator._get_advice)
    assert locator.locate_box(create_header(100)) == pytest.approx([0.4, 0, 2])
