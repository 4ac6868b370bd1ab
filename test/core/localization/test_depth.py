import numpy as np
import pytest

from edgeyolo_core import BadFrame
from edgeyolo_core.imaging.encodings import ImageLayout, decode_depth
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.depth import locate_boxes_in_depth
from fixtures.scenes import DISTORTION_COEFFICIENTS, create_camera_info, project_to_box

CAMERA = CameraModel.from_camera_info(create_camera_info(), rectified=False)
BOX = np.array([[380.0, 190, 460, 290]])


def locate_box(depth):
    return locate_boxes_in_depth(BOX, CAMERA, depth, 1.0, CAMERA).position[0]


@pytest.mark.parametrize(
    ("encoding", "dtype", "value"),
    [("32FC1", "<f4", 2), ("32FC1", ">f4", 2), ("16UC1", "<u2", 2000), ("16UC1", ">u2", 2000)],
)
def test_depth_units_follow_encoding(encoding, dtype, value):
    padded = np.full((480, 644), value, dtype)
    depth = decode_depth(padded.tobytes(), ImageLayout(encoding, 640, 480, padded.strides[0], dtype[0] == ">"))
    result = locate_boxes_in_depth(BOX, CAMERA, *depth, CAMERA)
    assert np.hstack([result.position, result.size])[0] == pytest.approx([0.4, 0, 2, 0.32, 0.4, 0])


def test_decode_depth_rejects_color_encoding():
    with pytest.raises(BadFrame, match="is bgr8, but must be 16UC1 or 32FC1"):
        decode_depth(bytes(3), ImageLayout("bgr8", 1, 1, 3))


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf, 0])
def test_locate_in_depth_skips_invalid_samples_and_returns_nan_if_none_remain(invalid_value):
    depth = np.full((480, 640), 2.0)
    depth[:, :420] = invalid_value
    assert locate_box(depth) == pytest.approx([0.4, 0, 2])
    depth[190:290, 380:460] = invalid_value
    assert np.isnan(locate_box(depth)).all()


@pytest.mark.parametrize(
    ("depth_by_columns", "expected_m"),
    [({(412, 426): 2}, 2), ({(380, 408): 2, (432, 460): 2}, 2), ({(380, 460): 2, (417, 423): 1}, 2)],
    ids=["thin object", "gap at the center", "thin occluder"],
)
def test_locate_in_depth_separates_object_from_background_and_occluder(depth_by_columns, expected_m):
    depth = np.full((480, 640), 6.0)
    for (left, right), value in depth_by_columns.items():
        depth[:, left:right] = value
    assert locate_box(depth)[2] == expected_m


def test_locate_in_depth_returns_nan_if_box_center_has_no_depth():
    depth = np.full((480, 640), 6.0)
    depth[:, 407:433] = 0
    assert np.isnan(locate_box(depth)).all()


def test_decode_depth_treats_uint16_maximum_as_invalid():
    assert decode_depth(b"\xff\xff\x03\xe8", ImageLayout("16UC1", 2, 1, 4, True))[0].tolist() == [[0, 1000]]


@pytest.mark.parametrize("downscale", [1, 2])
@pytest.mark.parametrize("model", DISTORTION_COEFFICIENTS)
def test_locate_in_depth_error_is_below_two_percent_of_range(model, downscale):
    """A slanted board in front of a wall, with 1% depth noise and 20% invalid samples."""
    rng = np.random.default_rng(0)
    camera = CameraModel.from_camera_info(create_camera_info(model), rectified=False)
    depth_camera = camera
    if downscale == 2:
        depth_camera = CameraModel.from_camera_info(create_camera_info(model, (320, 240), 250.0), rectified=False)
    for _ in range(30):
        center = np.array([*rng.uniform(-1, 1, 2) * (0.5, 0.35), 1]) * rng.uniform(1.5, 8)
        slant = rng.uniform(-0.1, 0.1)
        box = project_to_box(center + [(x * 0.15, y * 0.2, x * slant) for x in (-1, 1) for y in (-1, 0, 1)], model)
        depth = np.full((480 // downscale, 640 // downscale), center[2] + 2)
        left, top, right, bottom = np.rint(box / downscale).clip(0).astype(int)
        board = depth[top:bottom, left:right]
        board[:] = center[2] + np.linspace(-slant, slant, board.shape[1])
        depth *= rng.normal(1, 0.01, depth.shape)
        depth[rng.random(depth.shape) <= 0.2] = 0
        actual = locate_boxes_in_depth(box[None], camera, depth, 1.0, depth_camera).position[0]
        assert np.linalg.norm(actual - center) < 0.02 * np.linalg.norm(center)


def test_depth_covariance_matches_monte_carlo_errors():
    rng = np.random.default_rng(0)
    expected = np.array([1.6, -0.8, 4])
    box = np.array([470.0, 60, 570, 220])
    squared_distances = []
    for _ in range(300):
        noisy_box = box + rng.normal(0, 0.06 * np.tile(box[2:] - box[:2], 2))
        depth = np.broadcast_to(rng.normal(4, 0.08), (480, 640)).astype(np.float32)
        result = locate_boxes_in_depth(noisy_box[None], CAMERA, depth, 1.0, CAMERA)
        error = result.position[0] - expected
        squared_distances.append(error @ np.linalg.solve(result.covariance[0], error))
    # The chi-squared distribution with three degrees of freedom has a mean of 3, and 95% below 7.81.
    assert np.mean(squared_distances) == pytest.approx(3, abs=0.5)
    assert np.mean(np.less(squared_distances, 7.81)) == pytest.approx(0.95, abs=0.04)
    assert result.bias_covariance[0, 2, 2] == pytest.approx(0.08**2, rel=0.2)


def test_locate_in_depth_accepts_empty_input():
    assert locate_boxes_in_depth(
        BOX[:0], CAMERA, np.ones((2, 2)), 1.0, CameraModel.from_camera_info(create_camera_info(), rectified=True)
    ).size.shape == (0, 3)
