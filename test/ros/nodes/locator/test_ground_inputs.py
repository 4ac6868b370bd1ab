"""The locator's pose, gimbal, range and fix inputs, and its map file."""

import json

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import QuaternionStamped
from rclpy.parameter import Parameter
from sensor_msgs.msg import NavSatFix, Range

from edgeyolo_core import UserError
from fixtures.ros import create_header

CENTERED_BOX = np.array([79.0, 59, 81, 61])
NADIR_CAMERA_PARAMETERS = {"mode": "ground", "pose_source": "pose", "mount_pitch_deg": 90.0}


def test_locator_ignores_poses_with_constant_stamp_or_in_previous_frame(start_locator):
    locator = start_locator(**NADIR_CAMERA_PARAMETERS)
    locator.publish_pose(create_header(5), 10.0)
    locator.publish_pose(create_header(5), 30.0)
    assert "pose has the same stamp as a different one" in locator.locate_box(create_header(5), CENTERED_BOX)

    locator.publish_pose(create_header(6), 10.0)
    locator.publish_pose(create_header(6, 40_000_000), 500.0, "map")
    assert locator.locate_box(create_header(6, 20_000_000), CENTERED_BOX) == pytest.approx([500, 0, 0], abs=0.01)
    assert locator.results[0].header.frame_id == "map"


def test_ground_z_is_dynamic_and_scales_covariance(start_locator):
    locator = start_locator(**NADIR_CAMERA_PARAMETERS)
    updates = [
        Parameter("ground_z_m", value=10),
        Parameter("ground_z_m", value="low"),
        Parameter("mount_z_m", value=1.0),
    ]
    assert [result.successful for result in locator.node.set_parameters(updates)] == [True, False, False]
    locator.publish_pose(create_header(5), 3.0)
    assert locator.locate_box(create_header(5), CENTERED_BOX) == pytest.approx([3, 0, 10], abs=0.01)
    covariance = locator.results[0].detections[0].results[0].pose.covariance.reshape(6, 6)
    # 0.5 m and 1 degree at 10 m; 2.5% of 10 m.
    assert np.sqrt(covariance.diagonal()) == pytest.approx([0.53, 0.53, 0.25, 0, 0, 0], abs=0.02)


def test_gimbal_and_range_give_position_until_stale(start_locator):
    locator = start_locator(**NADIR_CAMERA_PARAMETERS)
    for sec, topics, expected in (
        (5, ("gimbal", "range"), pytest.approx([15, 0, 5], abs=0.2)),
        (6, ("range",), "gimbal is 1.000 s older"),
        (7, ("gimbal",), "range is 1.000 s older"),
    ):
        gimbal = QuaternionStamped(header=create_header(sec))
        gimbal.quaternion.y, gimbal.quaternion.w = np.sin(np.pi / 8), np.cos(np.pi / 8)
        messages = {"gimbal": gimbal, "range": Range(header=create_header(sec), range=15.0, max_range=40.0)}
        for topic in topics:
            locator.publish_message(topic, messages[topic])
        locator.publish_pose(create_header(sec), 0.0)
        actual = locator.locate_box(create_header(sec), CENTERED_BOX)
        assert expected in actual if isinstance(expected, str) else actual == expected


def test_fix_without_lock_gives_local_position_and_diagnostic(start_locator):
    locator = start_locator(**NADIR_CAMERA_PARAMETERS)
    fix = NavSatFix(header=create_header(5), latitude=45.0, longitude=7.0)
    fix.status.status = -1
    locator.publish_message("fix", fix)
    locator.publish_pose(create_header(5), 3.0)
    assert locator.locate_box(create_header(5), CENTERED_BOX) == pytest.approx([3, 0, 0], abs=0.01)
    assert "fix has no lock" in locator.wait_for_advice("no geographic positions")


@pytest.mark.parametrize(
    ("has_fix", "flow_variance", "expected"), [(True, 0.0, [[7, 45]]), (True, 2.0, []), (False, 0.0, [])]
)
def test_map_file_has_objects_of_keyframes_with_fix(start_locator, tmp_path, has_fix, flow_variance, expected):
    path = tmp_path / "map.geojson"
    locator = start_locator(**NADIR_CAMERA_PARAMETERS, map_file=str(path), world_heading="east")
    for index in range(8):
        header = create_header(*divmod(5 * 10**9 + index * 500_000_000, 10**9))
        fix = NavSatFix(header=header, latitude=45.0, longitude=7.0)
        fix.status.status = 0
        if has_fix:
            locator.publish_message("fix", fix)
        locator.publish_pose(header, 3.0)
        locator.publish_box(header, CENTERED_BOX + np.array([-5, -5, 5, 5]), flow_variance)
        assert locator.wait_for_result() == pytest.approx([3, 0, 0], abs=0.01)
    if not has_fix:
        assert "No fix has been received" in locator.wait_for_advice("no geographic positions")
    locator.close()
    coordinates = [feature["geometry"]["coordinates"][:2] for feature in json.loads(path.read_text())["features"]]
    assert np.round(coordinates, 6).tolist() == expected


def test_depth_mode_rejects_map_file(start_locator):
    with pytest.raises(UserError, match="but mode is depth"):
        start_locator(map_file="map.geojson")
