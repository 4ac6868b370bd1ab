from types import SimpleNamespace

import numpy as np
import pytest

from edgeyolo_core import BadFrame, UserError
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.ground_locator import GroundLocator
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.localization.time_synchronization import MessagePending
from fixtures.scenes import create_camera_info

CAMERA = CameraModel.from_camera_info(create_camera_info(), rectified=False)
CENTERED_BOX = np.array([[319.0, 239, 321, 241]])
TOPICS = {"pose": "/pose", "fix": "/fix"}
# The lengths of a degree at 45 degrees north on WGS 84, from the published tables.
METERS_PER_DEGREE = np.array([111_131.78, 78_846.81])
ORIGIN_DEG = np.array([45.0, 7.0])


def create_header(time_s, frame_id=""):
    sec, nanosec = divmod(round((100 + time_s) * 1e9), 10**9)
    return SimpleNamespace(stamp=SimpleNamespace(sec=sec, nanosec=nanosec), frame_id=frame_id)


def create_quaternion(pitch_deg=0.0, yaw_deg=0.0):
    pitch, yaw = np.radians([pitch_deg, yaw_deg]) / 2
    x, y = -np.sin(yaw) * np.sin(pitch), np.cos(yaw) * np.sin(pitch)
    return SimpleNamespace(x=x, y=y, z=np.sin(yaw) * np.cos(pitch), w=np.cos(yaw) * np.cos(pitch))


def create_pose(time_s, xy=(0, 0), frame_id="map", **angles_deg):
    pose = SimpleNamespace(
        position=SimpleNamespace(x=xy[0], y=xy[1], z=40), orientation=create_quaternion(**angles_deg)
    )
    return SimpleNamespace(header=create_header(time_s, frame_id), pose=pose)


def create_fix(time_s, east_north=(0, 0), status=0, std_m=1.0, **overrides):
    latitude, longitude = ORIGIN_DEG + np.flip(east_north) / METERS_PER_DEGREE
    fields = {"latitude": latitude, "longitude": longitude, "altitude": 340.0, "position_covariance_type": 2}
    return SimpleNamespace(
        header=create_header(time_s),
        status=SimpleNamespace(status=status),
        position_covariance=std_m**2 * np.eye(3).ravel(),
        **{**fields, **overrides},
    )


def create_range(time_s, range_m):
    return SimpleNamespace(header=create_header(time_s), range=range_m, min_range=0.2, max_range=60.0)


def create_gimbal(time_s, frame_id, **angles_deg):
    return SimpleNamespace(header=create_header(time_s, frame_id), quaternion=create_quaternion(**angles_deg))


def create_locator(topics=(), **settings):
    return GroundLocator(GroundSettings(pose_source="pose", mount_pitch_deg=90, **settings), {**TOPICS, **dict(topics)})


def locate_center(locator, time_s, may_wait=False):
    return locator.locate_boxes(create_header(time_s), CENTERED_BOX, ["marker"], CAMERA, may_wait)


def process_frame(locator, time_s, xy, east_north, frame_id="map", **fix_fields):
    locator.add_pose(create_pose(time_s, xy, frame_id))
    locator.add_fix(create_fix(time_s, east_north, **fix_fields))
    return locate_center(locator, time_s)


def get_east_north(result):
    geodetic = result.georeference.convert_to_geodetic(result.detections.position)[0]
    return np.flip((geodetic[:2] - ORIGIN_DEG) * METERS_PER_DEGREE)


def test_georeference_converts_to_wgs84_and_back():
    georeference = process_frame(create_locator(), 0, (10, 20), (0, 0), std_m=3).georeference
    points = np.array([[110.0, -30, 0]])
    geodetic = georeference.convert_to_geodetic(points)
    assert (geodetic[0, :2] - ORIGIN_DEG) * METERS_PER_DEGREE == pytest.approx([-50, 100], abs=0.01)
    assert geodetic[0, 2] == pytest.approx(300, abs=0.01)
    assert georeference.convert_from_geodetic(geodetic) == pytest.approx(points, abs=1e-4)
    assert georeference.convert_covariance(points, np.eye(3)[None]) == pytest.approx(10 * np.eye(2)[None])


def test_georeference_accepts_fix_without_altitude_or_covariance():
    result = process_frame(create_locator(), 0, (0, 0), (5, 6), altitude=np.nan, position_covariance_type=0)
    assert get_east_north(result) == pytest.approx([5, 6], abs=0.01)
    assert result.georeference.covariance == pytest.approx(4 * np.eye(2))
    geodetic = result.georeference.convert_to_geodetic(np.array([[3.0, 4, 0]]))
    assert np.isnan(geodetic[0, 2])
    assert result.georeference.convert_from_geodetic(geodetic)[0] == pytest.approx([3, 4, 0], abs=0.01)


@pytest.mark.parametrize("heading_deg", [0, 20, 90, 180])
def test_georeference_estimates_heading_of_frame_from_noisy_track(heading_deg):
    rng = np.random.default_rng(0)
    locator = create_locator()
    for time_s in np.arange(0, 15, 0.2):
        east_north = 8 * time_s * np.array([np.cos(np.radians(heading_deg)), np.sin(np.radians(heading_deg))])
        result = process_frame(locator, time_s, (8 * time_s, 0), east_north + rng.normal(0, 0.8, 2))
        assert result.georeference_error == ""
    assert get_east_north(result) == pytest.approx(east_north, abs=0.5)


@pytest.mark.parametrize(("frame_id", "world_heading"), [("odom", "auto"), ("map", "estimate")])
def test_frame_of_unknown_heading_has_no_georeference_until_track_determines_it(frame_id, world_heading):
    locator = create_locator(world_heading=world_heading)
    # The x axis points 37 degrees north of east, too little to contradict east within 15 m.
    results = [process_frame(locator, x, (x, 0), (0.8 * x, 0.6 * x), frame_id) for x in range(15)]
    assert "set world_heading to east" in results[5].georeference_error
    for result in filter(lambda result: result.georeference, results[:-1]):
        assert result.georeference.pose.rotation[:2, 0] == pytest.approx([0.8, 0.6], abs=1e-3)
    assert get_east_north(results[-1]) == pytest.approx([11.2, 8.4], abs=0.01)


def test_world_heading_east_gives_georeference_without_travel():
    result = process_frame(create_locator(world_heading="east"), 0, (0, 0), (5, 6), "odom")
    assert get_east_north(result) == pytest.approx([5, 6], abs=0.01)


@pytest.mark.parametrize(
    ("fix", "expected_error"),
    [
        (None, "No fix has been received on /fix"),
        (create_fix(0, status=-1), "/fix has no lock: status -1"),
        (create_fix(0, latitude=0.0, longitude=0.0), "has no lock"),
        (create_fix(0, latitude=np.nan), "has no lock"),
        (create_fix(-5), "stale: 5.0 s older"),
        (create_fix(37), "37.0 s newer"),
        (create_fix(-1), "No pose matches the stamp of the fix"),
    ],
)
def test_locate_boxes_names_cause_of_missing_georeference_and_keeps_local_position(fix, expected_error):
    locator = create_locator()
    locator.add_pose(create_pose(0, (3, 4)))
    if fix:
        locator.add_fix(fix)
    result = locate_center(locator, 0)
    assert result.georeference is None
    assert expected_error in result.georeference_error
    assert result.detections.position[0] == pytest.approx([3, 4, 0], abs=0.01)
    assert get_east_north(process_frame(locator, 1, (3, 4), (7, 8))) == pytest.approx([7, 8], abs=0.01)


@pytest.mark.parametrize("pose_follows_jump", [False, True])
@pytest.mark.parametrize(("jump_end_s", "expected_outage_s"), [(7, 2), (99, 4)], ids=["transient", "permanent"])
def test_gps_jump_removes_georeference_until_return_or_timeout(pose_follows_jump, jump_end_s, expected_outage_s):
    locator = create_locator(jump_timeout_s=4)
    outage_times_s = []
    for time_s in np.arange(60) / 5:
        jump_m = 15 * (5 <= time_s < jump_end_s)
        east_north = (8 * time_s, jump_m)
        result = process_frame(locator, time_s, (8 * time_s, jump_m * pose_follows_jump), east_north)
        if result.georeference:
            assert get_east_north(result) == pytest.approx(east_north, abs=0.1)
        else:
            assert result.georeference_error.startswith("GPS jump")
            outage_times_s.append(time_s)
    assert outage_times_s[0] == 5
    assert len(outage_times_s) / 5 == pytest.approx(expected_outage_s, abs=0.21)


def test_georeference_restarts_after_backward_time_jump_and_frame_change():
    locator = create_locator()
    process_frame(locator, 50, (0, 0), (0, 0))
    assert get_east_north(process_frame(locator, 0, (0, 0), (90, 0))) == pytest.approx([90, 0], abs=0.01)
    locator.add_pose(create_pose(1, (500, 0), "uav/map"))
    locator.add_fix(create_fix(1, (90, 0)))
    assert get_east_north(locate_center(locator, 1)) == pytest.approx([90, 0], abs=0.01)


@pytest.mark.parametrize(
    ("frame_id", "reference", "expected_xy"),
    [
        ("odom", "auto", (40, 0)),
        ("base_link", "auto", (0, 40 / np.tan(np.radians(55)))),
        ("", "heading", (0, 40)),
        ("gimbal", "world", (40, 0)),
    ],
)
def test_gimbal_attitude_is_interpolated_in_its_reference_frame(frame_id, reference, expected_xy):
    locator = create_locator(gimbal_reference=reference)
    locator.add_pose(create_pose(0, pitch_deg=10, yaw_deg=90))
    locator.add_gimbal(create_gimbal(-0.1, frame_id, pitch_deg=40))
    locator.add_gimbal(create_gimbal(0.1, frame_id, pitch_deg=50))
    assert locate_center(locator, 0).detections.position[0, :2] == pytest.approx(expected_xy, abs=0.2)


def test_range_gives_ground_height_despite_tilt_and_vehicle_under_beam():
    locator = create_locator()
    for time_s in np.arange(21) / 10:
        locator.add_pose(create_pose(time_s, pitch_deg=20))
        locator.add_range(create_range(time_s, (28.5 if time_s > 1.4 else 30) / np.cos(np.radians(20))))
    position = locate_center(locator, 2).detections.position[0]
    assert position == pytest.approx([-30 * np.tan(np.radians(20)), 0, 10], abs=0.1)


@pytest.mark.parametrize(
    ("name", "message", "expected_error"),
    [
        ("gimbal", None, "No gimbal attitude on /sensor has been received"),
        ("gimbal", create_gimbal(-1, "odom"), "gimbal attitude on /sensor is 1.000 s older"),
        ("gimbal", create_gimbal(0, ""), "has no frame_id"),
        ("gimbal", create_gimbal(0, "base_link_frd"), "has z down"),
        ("range", None, "No range reading on /sensor has been received"),
        ("range", create_range(-1, 30), "range reading on /sensor is 1.000 s older"),
        ("range", create_range(0, np.inf), "inf m, outside the sensor's limits of 0.2 to 60 m"),
        ("range", create_range(0, 0.1), "0.1 m, outside"),
    ],
)
def test_locate_boxes_rejects_missing_stale_or_invalid_gimbal_and_range(name, message, expected_error):
    locator = create_locator({name: "/sensor"})
    locator.add_pose(create_pose(0))
    if message:
        getattr(locator, f"add_{name}")(message)
    else:
        with pytest.raises(MessagePending):
            locate_center(locator, 0, may_wait=True)
    with pytest.raises(BadFrame, match=expected_error):
        locate_center(locator, 0)


def test_fixed_pose_source_has_no_georeference_and_tf_requires_lookup():
    locator = GroundLocator(GroundSettings(pose_source="fixed", mount_z_m=5, mount_pitch_deg=90), TOPICS)
    locator.add_fix(create_fix(0))
    assert "no known heading" in locate_center(locator, 0).georeference_error
    with pytest.raises(UserError, match="pose_source is tf"):
        GroundLocator(GroundSettings(), TOPICS)
