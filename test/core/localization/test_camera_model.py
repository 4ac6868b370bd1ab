"""CameraInfo as drivers publish it: coefficient counts, other image sizes and stereo pairs."""

import numpy as np
import pytest

from edgeyolo_core import BadFrame
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.depth import locate_boxes_in_depth
from edgeyolo_core.localization.ground_plane import locate_boxes_on_ground
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.settings import GroundSettings
from fixtures.scenes import (
    create_camera_info,
    create_optical_rotation,
    create_standing_object,
    project_points,
    project_to_box,
)

RAYS = np.array([[0.55, 0.4, 1], [-0.5, 0.35, 1], [0.1, -0.2, 1]])
COEFFICIENTS = [0.3, -0.1, 0.002, -0.001, 0.01, 0.55, -0.08, 0.02, 0.004, -0.002, 0.003, 0.001, 0.02, -0.01]
# A right camera: 0.12 m from the left one, and rotated by 3 degrees about y.
COS = np.cos(np.radians(3))
SIN = np.sin(np.radians(3))
RECTIFICATION = np.array([[COS, 0, SIN], [0, 1, 0], [-SIN, 0, COS]])
BASELINE = np.array([0.12, 0, 0])
RIGHT_INFO = create_camera_info("plumb_bob", r=RECTIFICATION.ravel(), p=[400, 0, 320, -48, 0, 400, 240, 0, 0, 0, 1, 0])


def project_with_coefficients(rays, coefficients):
    """Project `rays` with OpenCV's documented distortion model, including the tilted sensor terms."""
    k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4, tilt_x, tilt_y = [*coefficients, *[0] * 14][:14]
    x, y, _ = rays.T
    r2 = x * x + y * y
    radial = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2)
    distorted_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + s1 * r2 + s2 * r2**2
    distorted_y = y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y + s3 * r2 + s4 * r2**2
    cos_x, cos_y = np.cos([tilt_x, tilt_y])
    sin_x, sin_y = np.sin([tilt_x, tilt_y])
    tilt = np.array([[cos_x, 0, 0], [-sin_x * sin_y, cos_y, 0], [sin_y, -cos_y * sin_x, cos_y * cos_x]])
    return project_points(np.column_stack([distorted_x, distorted_y, np.ones(len(x))]) @ tilt.T)


def project_to_right_box(points, rectified):
    """Return the right camera's box around `points`, which are in the left camera's rectified frame."""
    if rectified:
        return project_to_box(points - BASELINE, "none", (640, 480), 400.0)
    return project_to_box((points - BASELINE) @ RECTIFICATION, "plumb_bob")


@pytest.mark.parametrize("model", ["plumb_bob", "rational_polynomial", "radtan"])
@pytest.mark.parametrize(("count", "padding"), [(4, 0), (5, 0), (8, 0), (12, 0), (14, 0), (5, 1), (5, 3), (8, 6)])
def test_pinhole_models_accept_every_opencv_coefficient_count(model, count, padding):
    coefficients = COEFFICIENTS[:count] + [0] * padding
    camera = CameraModel.from_camera_info(create_camera_info(distortion_model=model, d=coefficients), rectified=False)
    assert camera.unproject_pixels(project_with_coefficients(RAYS, coefficients)) == pytest.approx(RAYS, abs=1e-4)


def test_equidistant_model_accepts_zero_padding():
    camera = CameraModel.from_camera_info(
        create_camera_info("equidistant", d=[0.05, -0.01, 0.002, 0, 0]), rectified=False
    )
    assert camera.unproject_pixels(project_points(RAYS, "equidistant")) == pytest.approx(RAYS, abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"distortion_model": "plumb_bob", "d": COEFFICIENTS[:6]}, "6 coefficients, but must be one with 4 or 5 or 8"),
        ({"distortion_model": "equidistant", "d": COEFFICIENTS[:5]}, "5 coefficients, but must be one with 4"),
        ({"width": 0, "height": 0}, "size is 0x0"),
    ],
)
def test_camera_model_rejects_invalid_camera_info(overrides, message):
    with pytest.raises(BadFrame, match=message):
        CameraModel.from_camera_info(create_camera_info(**overrides), rectified=False)


def test_rectified_image_without_projection_uses_k_only_without_distortion():
    assert CameraModel.from_camera_info(create_camera_info(p=[0] * 12), rectified=True).unproject_pixels(
        project_points(RAYS)
    ) == pytest.approx(RAYS)
    with pytest.raises(BadFrame, match="no focal length in P"):
        CameraModel.from_camera_info(create_camera_info("plumb_bob", p=[0] * 12), rectified=True)


@pytest.mark.parametrize(
    ("overrides", "size_wh", "offset"),
    [
        ({}, (320, 240), (0, 0)),
        ({}, (1280, 960), (0, 0)),
        ({}, (427, 320), (0, 0)),
        ({"binning": 2}, (640, 480), (0, 0)),
        ({"roi": (0, 0, 640, 480)}, (320, 240), (0, 0)),
        ({"roi": (0, 60, 640, 360), "binning": 2}, (160, 90), (0, 60)),
    ],
)
def test_scale_to_gives_the_rays_of_a_resized_image(overrides, size_wh, offset):
    source_wh = np.subtract((640, 480), np.multiply(offset, 2))
    pixels = (project_points(RAYS, "plumb_bob") - offset) * size_wh / source_wh
    camera = CameraModel.from_camera_info(create_camera_info("plumb_bob", **overrides), rectified=False).scale_to(
        size_wh
    )
    assert (camera.size_wh, camera.unproject_pixels(pixels)) == (size_wh, pytest.approx(RAYS, abs=1e-4))


@pytest.mark.parametrize(
    ("overrides", "size_wh", "message"),
    [
        ({}, (640, 360), "another aspect ratio"),
        ({}, (480, 640), "another aspect ratio"),
        ({}, (640, 478), "another aspect ratio"),
        ({}, (0, 0), "another aspect ratio"),
        ({"roi": (120, 40, 400, 300)}, (320, 240), "may show that or the full frame"),
    ],
)
def test_scale_to_rejects_an_ambiguous_size(overrides, size_wh, message):
    with pytest.raises(BadFrame, match=message):
        CameraModel.from_camera_info(create_camera_info(**overrides), rectified=False).scale_to(size_wh)


@pytest.mark.parametrize("in_camera_frame", [False, True])
@pytest.mark.parametrize("rectified", [False, True])
def test_depth_position_of_right_camera_is_the_same_raw_and_rectified(rectified, in_camera_frame):
    in_left_frame = np.array([0.8, 0.3, 3.0])
    in_right_frame = (in_left_frame - BASELINE) @ RECTIFICATION
    xyxy = project_to_right_box(in_left_frame[None], rectified) + np.array([-10, -10, 10, 10])
    depth = np.full((480, 640), (in_left_frame if rectified else in_right_frame)[2])
    camera = CameraModel.from_camera_info(RIGHT_INFO, rectified, in_camera_frame)
    expected = in_right_frame if in_camera_frame else in_left_frame
    assert locate_boxes_in_depth(xyxy[None], camera, depth, 1.0, camera).position[0] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("rectified", [False, True])
def test_ground_position_of_right_camera_uses_the_left_cameras_pose(rectified):
    points = (create_standing_object((4, 0.5, 0), 0.2, 0.2, 0.5) - (0, 0, 2)) @ create_optical_rotation(0, 20, 0)
    xyxy = project_to_right_box(points, rectified)
    left_camera_pose = Pose.from_camera_extrinsics((0, 0, 2), (0, 20, 0))
    camera = CameraModel.from_camera_info(RIGHT_INFO, rectified)
    result = locate_boxes_on_ground(xyxy[None], ["bottle"], camera, left_camera_pose, 0, GroundSettings())
    assert result.position[0] == pytest.approx([4, 0.5, 0], abs=0.03)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"p": [400, 0, 320, 0, 0, 500, 240, -50, 0, 0, 1, 0]}, [0, 0.1, 0]),
        ({"p": [400, 0, 320, 3.2, 0, 500, 240, 2.4, 0, 0, 1, 0.01]}, [0, 0, -0.01]),
        ({"p": [0] * 12, "r": [0] * 9}, [0, 0, 0]),
    ],
    ids=["vertical pair", "offset along z", "empty R and P"],
)
def test_camera_position_comes_from_the_projection_matrix(overrides, expected):
    pose = CameraModel.from_camera_info(create_camera_info(**overrides), rectified=False).pose
    assert (pose.position, pose.rotation) == (pytest.approx(expected), pytest.approx(np.eye(3)))
