import numpy as np
import pytest

from edgeyolo_core import BadFrame
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.ground_plane import locate_boxes_on_ground
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.settings import GroundSettings
from fixtures.scenes import (
    DISTORTION_COEFFICIENTS,
    create_camera_info,
    create_optical_rotation,
    create_standing_object,
    create_vehicle,
    project_to_box,
)
from localization_accuracy import SCENES, measure_errors

CAMERA = CameraModel.from_camera_info(create_camera_info(), rectified=False)
SETTINGS = GroundSettings()


def measure_relative_errors(model, class_name, altitude, sample_count=60, **dimensions):
    """Return position errors as fractions of the range, for random image positions and camera orientations."""
    rng = np.random.default_rng(0)
    camera = CameraModel.from_camera_info(create_camera_info(model), rectified=False)
    ground_z = 7
    errors = []
    while len(errors) < sample_count:
        angles_deg = rng.uniform(-20, 20), rng.choice([0, 20, 45, 70, 90]), rng.uniform(-180, 180)
        camera_position = np.array([*rng.uniform(-500, 500, 2), ground_z + altitude])
        rotation = create_optical_rotation(*angles_deg)
        ray = rotation @ (*rng.uniform(-1, 1, 2) * (0.6, 0.45), 1)
        expected = camera_position - ray * altitude / ray[2]
        points = create_standing_object(expected, yaw_rad=rng.uniform(0, 7), **dimensions)
        box = project_to_box((points - camera_position) @ rotation, model)
        if ray[2] < -0.12 and (box[:2] > 1).all() and (box[2:] < (639, 479)).all():
            camera_pose = Pose.from_camera_extrinsics(camera_position, angles_deg)
            actual = locate_boxes_on_ground(box[None], [class_name], camera, camera_pose, ground_z, SETTINGS).position[
                0
            ]
            errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected - camera_position))
    return np.array(errors)


@pytest.mark.parametrize("model", DISTORTION_COEFFICIENTS)
@pytest.mark.parametrize(
    ("class_name", "altitude", "dimensions"),
    [
        ("person", 10, {}),
        ("unknown", 40, {}),
        ("barrel", 1.2, {"depth": 0.5}),
        ("car", 120, {"width": 1.8, "depth": 4.5, "height": 1.5}),
        ("boat", 40, {"width": 2, "depth": 6, "height": 1}),
    ],
    ids=["person from 10 m", "person from 40 m", "barrel from a rover", "car from 120 m", "boat from 40 m"],
)
def test_locate_on_ground_error_is_below_two_percent_of_range(model, class_name, altitude, dimensions):
    assert measure_relative_errors(model, class_name, altitude, **dimensions).max() < 0.02


@pytest.mark.parametrize("x", [3, 6.4, 12])
def test_locate_on_ground_centers_flat_object_without_prior_from_above(x):
    points = create_vehicle((0, x, 0), (4, 2, 0.1), np.pi / 2)
    box = project_to_box((points - (0, 0, 40)) @ create_optical_rotation(0, 90, 0))
    camera_pose = Pose.from_camera_extrinsics((0, 0, 40), (0, 90, 0))
    result = locate_boxes_on_ground(box[None], ["panel"], CAMERA, camera_pose, 0, SETTINGS)
    assert result.position[0] == pytest.approx([0, x, 0], rel=0.04, abs=0.01)
    assert 3 < result.size[0, 0] < 4.5


def test_locate_on_ground_returns_object_size_and_center_at_half_height():
    points = create_standing_object((10, 2, 0), depth=0.5)
    box = project_to_box((points - (0, 0, 3)) @ create_optical_rotation(0, 10, 0))
    result = locate_boxes_on_ground(
        box[None], ["post"], CAMERA, Pose.from_camera_extrinsics((0, 0, 3), (0, 10, 0)), 0, SETTINGS
    )
    assert result.center[0] == pytest.approx([10, 2, 0.85], abs=0.05)
    assert result.size[0] == pytest.approx([0.5, 0.5, 1.7], abs=0.05)


@pytest.mark.parametrize(
    ("box", "has_position"),
    [
        pytest.param([300, 200, 340, 340], True, id="fully visible"),
        pytest.param([300, 0, 340, 340], True, id="top truncated"),
        pytest.param([300, 100, 340, 200], False, id="above horizon"),
        pytest.param([300, 200, 340, 240], False, id="on horizon"),
        pytest.param([300, 200, 340, 275], False, id="4 degrees below horizon"),
        pytest.param([300, 200, 340, 480], False, id="bottom truncated"),
        pytest.param([0, 200, 40, 340], False, id="side truncated"),
        pytest.param([300, 340, 300, 340], False, id="zero size"),
    ],
)
def test_locate_on_ground_omits_position_if_geometry_is_undetermined(box, has_position):
    result = locate_boxes_on_ground(
        np.array([box], float), ["person"], CAMERA, Pose.from_camera_extrinsics((0, 0, 1), (0, 0, 0)), 0, SETTINGS
    )
    assert result.has_position.tolist() == [has_position]


def locate_from_rover(points, class_name, settings=SETTINGS, flow_variance=0.0):
    box = project_to_box((points - (0, 0, 1.2)) @ create_optical_rotation(0, 5, 0))
    camera_pose = Pose.from_camera_extrinsics((0, 0, 1.2), (0, 5, 0))
    return locate_boxes_on_ground(box[None], [class_name], CAMERA, camera_pose, 0, settings, flow_variance)


@pytest.mark.parametrize(("position", "yaw_deg"), [((7, 0, 0), 0), ((7, 0, 0), 90), ((9, -2, 0), 0)])
def test_locate_on_ground_fits_nearby_car_with_size_prior(position, yaw_deg):
    result = locate_from_rover(create_vehicle(position, (4.3, 1.75, 1.45), np.radians(yaw_deg), 0.6), "car")
    assert result.position[0] == pytest.approx(position, abs=0.6)
    assert result.size[0] == pytest.approx([4.3, 1.75, 1.45], rel=0.12)
    # The yaw may be mirrored about the line of sight.
    actual, expected = np.array([result.yaw[0], np.radians(yaw_deg)]) - np.arctan2(position[1], position[0])
    assert abs(np.sin(actual)) == pytest.approx(abs(np.sin(expected)), abs=0.15)


def test_locate_on_ground_ignores_contradicted_prior_and_uses_override():
    toy_points = create_vehicle((3, 0, 0), (0.9, 0.36, 0.3))
    assert locate_from_rover(toy_points, "car").position[0] == pytest.approx([3, 0, 0], abs=0.3)
    result = locate_from_rover(toy_points, "car", GroundSettings(size_priors=["car=0.9x0.36x0.3"]))
    assert result.position[0] == pytest.approx([3, 0, 0], abs=0.08)


@pytest.mark.parametrize("name", ["A person from 10 m", "A car from 1.2 m", "A car from 120 m"])
def test_ground_covariance_matches_monte_carlo_errors(name):
    squared_distances = measure_errors(SCENES[name], 200, is_noisy=True)[1]
    # The chi-squared distribution with two degrees of freedom has a median of 1.39, and 95% below 5.99.
    assert 0.8 < np.median(squared_distances) < 1.8
    assert np.mean(squared_distances < 5.99) > 0.9


def test_bias_covariance_has_pose_errors_and_not_box_noise():
    def compute_x_variances(flow_variance=0.0, **settings):
        result = locate_from_rover(
            create_standing_object((6, 0, 0)), "person", GroundSettings(**settings), flow_variance
        )
        return np.array([result.bias_covariance[0, 0, 0], (result.covariance - result.bias_covariance)[0, 0, 0]])

    variances = compute_x_variances(position_std_m=0)
    assert compute_x_variances(position_std_m=2) - variances == pytest.approx([4, 0])
    assert compute_x_variances(position_std_m=0, flow_variance=25.0)[1] > 1.5 * variances[1] > 0


def test_locate_on_ground_accepts_empty_input():
    camera_pose = Pose.from_camera_extrinsics((0, 0, 1), (0, 90, 0))
    assert locate_boxes_on_ground(np.empty((0, 4)), [], CAMERA, camera_pose, 0, SETTINGS).position.shape == (0, 3)


def test_locate_on_ground_rejects_camera_below_ground_plane():
    camera_pose = Pose.from_camera_extrinsics((0, 0, 1), (0, 90, 0))
    with pytest.raises(BadFrame, match=r"z = 1\.00, not above ground_z_m, 2"):
        locate_boxes_on_ground(np.empty((0, 4)), [], CAMERA, camera_pose, 2, SETTINGS)
