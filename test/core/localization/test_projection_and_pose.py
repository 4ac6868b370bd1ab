import numpy as np
import pytest

from edgeyolo_core import BadFrame
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.pose import Pose
from fixtures.scenes import DISTORTION_COEFFICIENTS, create_camera_info, project_points


def create_yaw_pose(position, yaw_rad):
    return Pose.from_quaternion(position, (0, 0, np.sin(yaw_rad / 2), np.cos(yaw_rad / 2)))


@pytest.mark.parametrize("model", DISTORTION_COEFFICIENTS)
def test_unproject_pixels_is_accurate_in_image_corners(model):
    rays = np.array([[0.75, 0.55, 1], [-0.75, 0.55, 1], [0.1, -0.2, 1]])
    camera = CameraModel.from_camera_info(create_camera_info(model), rectified=False)
    assert camera.unproject_pixels(project_points(rays, model)) == pytest.approx(rays, abs=1e-4)


def test_rectified_model_uses_projection_matrix_without_distortion():
    info = create_camera_info("plumb_bob", p=[400, 0, 300, 0, 0, 400, 200, 0, 0, 0, 1, 0])
    camera = CameraModel.from_camera_info(info, rectified=True)
    assert camera.unproject_pixels(np.array([500, 400])) == pytest.approx([0.5, 0.5, 1])


def test_camera_model_applies_binning_and_roi():
    camera = CameraModel.from_camera_info(create_camera_info(roi=(120, 40, 400, 300), binning=2), rectified=False)
    assert camera.size_wh == (200, 150)
    assert camera.unproject_pixels(np.array([150, 100])) == pytest.approx([0.2, 0, 1])


def test_unproject_pixels_returns_nan_where_distortion_is_not_invertible():
    camera = CameraModel.from_camera_info(create_camera_info("plumb_bob", d=[-0.9, 0, 0, 0, 0]), rectified=False)
    assert np.isnan(camera.unproject_pixels(np.array([640, 480]))).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"k": [0] * 9}, "no focal length in K. Calibrate"),
        ({"distortion_model": "omni", "d": [1]}, "'omni' with 1 coeff"),
    ],
)
def test_from_camera_info_rejects_unusable_calibration(overrides, message):
    with pytest.raises(BadFrame, match=message):
        CameraModel.from_camera_info(create_camera_info(**overrides), rectified=False)


def test_compose_rotates_camera_extrinsics_with_body_pose():
    facing_north = create_yaw_pose((10, 20, 30), np.pi / 2)
    camera_pose = facing_north.compose(Pose.from_camera_extrinsics((1, 0, -0.5), (0, 90, 0)))
    assert camera_pose.position == pytest.approx([10, 21, 29.5])
    # The optical x axis points east, y south and z down.
    assert pytest.approx(np.array([[1, 0, 0], [0, -1, 0], [0, 0, -1]])) == camera_pose.rotation.T


def test_interpolate_to_follows_shortest_arc():
    midpoint = create_yaw_pose((0, 0, 0), 3).interpolate_to(create_yaw_pose((4, 0, 0), -3), 0.5)
    assert midpoint.position == pytest.approx([2, 0, 0])
    assert midpoint.rotation[:, 0] == pytest.approx([-1, 0, 0])


@pytest.mark.parametrize(("position", "xyzw"), [((0, 0, 0), (0, 0, 0, 0)), ((np.nan, 0, 0), (0, 0, 0, 1))])
def test_from_quaternion_rejects_invalid_pose(position, xyzw):
    with pytest.raises(BadFrame, match="not a position and a unit quaternion"):
        Pose.from_quaternion(position, xyzw)
