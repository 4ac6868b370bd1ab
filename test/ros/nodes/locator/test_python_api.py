"""The exported localization functions give the same results as the locator node."""

import numpy as np
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CameraInfo

from edgeyolo_core import CameraModel, Detections, Pose, locate_in_depth, locate_on_ground
from fixtures.locator_messages import create_depth_message
from fixtures.ros import create_header
from fixtures.scenes import create_camera_info_fields

HEADER = create_header(5)
DETECTIONS = Detections(
    np.float32([[90.3, 50.1, 110.7, 80.9]]), np.ones(1), np.zeros(1, int), ("cat",), flow_variance=np.array([4.0])
)
# The right camera of a stereo pair, with a baseline of 0.1 m and a rectification of 5.7 degrees.
STEREO_FIELDS = {
    "p": [100.0, 0.0, 80.0, -10.0, 0.0, 100.0, 60.0, 0.0, 0.0, 0.0, 1.0, 0.0],
    "r": [0.995, 0.0, 0.0998, 0.0, 1.0, 0.0, -0.0998, 0.0, 0.995],
}
EACH_CAMERA = pytest.mark.parametrize(("fields", "rectified"), [({}, False), (STEREO_FIELDS, True)])


def publish_camera(locator, fields, rectified):
    info = CameraInfo(header=HEADER, **{**create_camera_info_fields("plumb_bob", (160, 120), 100.0), **fields})
    locator.publish_message("camera_info", info)
    return CameraModel.from_camera_info(info, rectified)


def assert_node_result_equals(locator, expected):
    locator.publish_box(HEADER, DETECTIONS.xyxy[0].astype(float), DETECTIONS.flow_variance[0])
    assert locator.wait_for_result() == pytest.approx(expected.position, abs=1e-9)
    (actual,) = locator.results[0].detections
    size = actual.bbox.size
    assert [size.x, size.y, size.z] == pytest.approx(expected.size, abs=1e-9)
    assert actual.results[0].pose.covariance.reshape(6, 6)[:3, :3] == pytest.approx(expected.covariance, abs=1e-9)


@EACH_CAMERA
def test_locate_in_depth_equals_node(start_locator, fields, rectified):
    locator = start_locator(rectified=rectified)
    camera = publish_camera(locator, fields, rectified)
    depth_mm = np.random.default_rng(0).integers(1950, 2050, (120, 160), np.uint16)
    depth_mm[::3] = 65535
    locator.publish_message("depth", create_depth_message(depth_mm, HEADER))
    assert_node_result_equals(locator, locate_in_depth(DETECTIONS, depth_mm, camera)[0])


@EACH_CAMERA
@pytest.mark.parametrize("pose_source", ["fixed", "pose"])
def test_locate_on_ground_equals_node(start_locator, pose_source, fields, rectified):
    settings = {"mount_z_m": 2.0, "mount_pitch_deg": 30.0, "ground_z_m": 0.5, "size_priors": ["cat=0.5x0.2x0.3"]}
    locator = start_locator(mode="ground", pose_source=pose_source, rectified=rectified, **settings)
    camera = publish_camera(locator, fields, rectified)
    body_pose = None
    if pose_source == "pose":
        locator.publish_pose(HEADER, 3.0)
        body_pose = Pose.from_quaternion((3, 0, 20), (0, 0, 0, 1))
    assert_node_result_equals(locator, locate_on_ground(DETECTIONS, camera, body_pose, **settings)[0])
