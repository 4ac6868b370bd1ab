from dataclasses import replace

import numpy as np
import pytest

from edgeyolo_core import CameraModel, Detections, Pose, UserError, locate_in_depth, locate_on_ground
from fixtures.scenes import (
    DISTORTION_COEFFICIENTS,
    create_camera_info,
    create_optical_rotation,
    create_standing_object,
    project_points,
    project_to_box,
    write_calibration,
)

CAMERA = CameraModel.from_intrinsics(500, 500, 320, 240, (640, 480))
DEPTH_M = np.full((480, 640), 2, np.float32)


def create_person(xyxy, image_wh=None):
    return Detections(np.float32([xyxy]), np.float32([0.9]), np.array([0]), ("person",), image_wh=image_wh)


# Its center is 100 pixels right of the principal point, which is 0.4 m at 2 m.
PERSON = create_person([380, 190, 460, 290])


@pytest.mark.parametrize("model", ["plumb_bob", "equidistant"])
def test_every_camera_constructor_applies_the_distortion(tmp_path, model):
    point = np.array([[0.9, -0.5, 2.0]])
    for camera in (
        CameraModel.from_intrinsics(500, 500, 320, 240, (640, 480), np.array([DISTORTION_COEFFICIENTS[model]]), model),
        CameraModel.from_yaml(write_calibration(tmp_path / "camera.yaml", model)),
        CameraModel.from_camera_info(create_camera_info(model)),
    ):
        assert camera.unproject_pixels(project_points(point, model)) == pytest.approx(point / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3.6, 3.6, 320, 240, (640, 480)), "fx is 3.6, but must be .* in pixels"),
        ((500, 500, 0.5, 0.5, (640, 480)), "cx is 0.5"),
        ((500, 500, 960, 540, (640, 480)), "cx is 960, .* 640x480"),
        ((500, 500, 320, 240, (480, 640, 3)), r"size_wh is \(480, 640, 3\)"),
        ((500, 500, 320, 240, (640, 480), (0.1, 0.1)), "2 coefficients"),
    ],
)
def test_from_intrinsics_rejects_invalid_values(arguments, message):
    with pytest.raises(UserError, match=message):
        CameraModel.from_intrinsics(*arguments)


def test_camera_constructors_name_the_invalid_input(tmp_path):
    with pytest.raises(UserError, match=r"camera\.yaml: .* no focal length"):
        CameraModel.from_yaml(write_calibration(tmp_path / "camera.yaml", k=[0] * 9))
    with pytest.raises(UserError, match=r"info is of type str.*from_yaml"):
        CameraModel.from_camera_info("camera.yaml")


@pytest.mark.parametrize(
    ("depth", "options"),
    [
        (DEPTH_M, {}),
        (DEPTH_M.astype(float)[..., None], {}),
        (np.full((640, 480), 2000, np.uint16).T, {}),
        (DEPTH_M * 1000, {"meters_per_unit": 0.001}),
        (DEPTH_M[::2, ::2], {"depth_camera": CAMERA.scale_to((320, 240))}),
    ],
)
def test_locate_in_depth_returns_meters(depth, options):
    assert locate_in_depth(PERSON, depth, CAMERA, **options)[0].position == pytest.approx([0.4, 0, 2])


@pytest.mark.parametrize("depth", [DEPTH_M, DEPTH_M[::2, ::2]])
def test_locate_in_depth_scales_camera_to_the_detector_image(depth):
    detections = create_person([190, 95, 230, 145], image_wh=(320, 240))
    assert locate_in_depth(detections, depth, CAMERA)[0].position == pytest.approx([0.4, 0, 2])


@pytest.mark.parametrize("value", [np.uint16(0), np.uint16(65535), np.float32("nan"), np.float32("inf")])
def test_locate_in_depth_gives_no_position_for_invalid_depth(value):
    assert locate_in_depth(PERSON, np.full((480, 640), value), CAMERA).has_position.tolist() == [False]


def test_no_detections_give_no_rows():
    assert len(locate_in_depth(PERSON[:0], DEPTH_M, CAMERA)) == 0
    assert len(locate_on_ground(PERSON[:0], CAMERA, mount_z_m=1)) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"depth": DEPTH_M * 1000}, "float32, which means meters, but its median is 2000. Set meters_per_unit"),
        ({"depth": DEPTH_M.astype(np.uint16)}, "uint16, which means millimeters, but its median is 2"),
        ({"depth": np.zeros((480, 640, 3), np.uint8)}, r"uint8 \(480, 640, 3\).*IMREAD_UNCHANGED"),
        ({"depth": "depth.png"}, "depth is of type str"),
        ({"depth": DEPTH_M[:400]}, "depth is 640x400, but the color image is 640x480"),
        ({"depth_camera": CAMERA.scale_to((320, 240))}, "depth is 640x480, but depth_camera is 320x240"),
        ({"depth_camera": np.eye(3)}, "depth_camera is of type ndarray"),
        ({"meters_per_unit": 0}, "meters_per_unit is 0"),
        ({"depth_std_fraction": 2}, "depth_std_fraction is 2"),
        ({"camera": create_camera_info()}, "must be a CameraModel"),
        ({"detections": PERSON[0]}, r"pass detections\[\[index\]\]"),
        ({"detections": [PERSON]}, "detections is of type list"),
        ({"detections": replace(PERSON, image_wh=(1280, 720))}, "image is 1280x720, but camera is for 640x480"),
        ({"detections": create_person([600, 0, 700, 100])}, "outside the 640x480 image"),
    ],
)
def test_locate_in_depth_names_the_invalid_argument(overrides, message):
    with pytest.raises(UserError, match=message):
        locate_in_depth(**{"detections": PERSON, "depth": DEPTH_M, "camera": CAMERA, **overrides})


@pytest.mark.parametrize(
    ("body_pose", "expected"),
    [(None, [6, 1, 0]), (Pose.from_quaternion((10, 20, 0), (0, 0, 0.5**0.5, 0.5**0.5)), [9, 26, 0])],
)
def test_locate_on_ground_returns_position_in_body_or_world_frame(body_pose, expected):
    points = (create_standing_object((6, 1, 0)) - (0, 0, 3)) @ create_optical_rotation(0, 20, 0)
    located = locate_on_ground(
        create_person(project_to_box(points)), CAMERA, body_pose, mount_z_m=3, mount_pitch_deg=20
    )
    assert located[0].position == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass mount_z_m or body_pose"),
        ({"mount_z_m": 1, "pitch_deg": 10}, "Did you mean 'mount_pitch_deg'"),
        ({"mount_z_m": "high"}, "mount_z_m is 'high'"),
        ({"mount_z_m": 1, "ground_z_m": 2}, "not above ground_z_m"),
        ({"body_pose": np.eye(4)}, r"Pose\.from_quaternion"),
    ],
)
def test_locate_on_ground_names_the_invalid_argument(options, message):
    with pytest.raises(UserError, match=message):
        locate_on_ground(PERSON, CAMERA, **options)
