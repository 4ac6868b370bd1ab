"""Converts between pixels and rays in a camera's optical frame: x right, y down, z forward."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Sequence

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.common.settings import require_integer, require_number
from edgeyolo_core.localization.calibration_file import read_calibration_fields
from edgeyolo_core.localization.pose import Pose

_FISHEYE_MODELS = ("equidistant", "fisheye")
# Drivers use these names for OpenCV's model with any number of its terms: k1 k2 p1 p2 [k3 [k4 k5 k6 [s1-s4 [tx ty]]]].
_PINHOLE_MODELS = ("plumb_bob", "rational_polynomial", "radtan")
_COEFFICIENT_COUNTS = {**dict.fromkeys(_PINHOLE_MODELS, (4, 5, 8, 12, 14)), **dict.fromkeys(_FISHEYE_MODELS, (4,))}
# Calibration files round R to a few digits.
_ROTATION_TOLERANCE = 0.01
# OpenCV's default of five iterations leaves an error of several pixels in the corners of a wide-angle image.
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-3)
_MAX_REPROJECTION_ERROR_PX = 0.5
# How far a bounding box may extend beyond the image.
_BOX_TOLERANCE_PX = 1.0
_STEREO_SIDE_PATTERN = re.compile("right|left|infra_?[12]", re.IGNORECASE)
# The `hack_baseline` that many URDFs of monocular cameras have copied from Gazebo Classic's tutorial.
_GAZEBO_EXAMPLE_BASELINE_M = 0.07
_IMAGE_SIDE = require_integer(1, 65535)
# A smaller focal length is in millimeters or normalized.
_FOCAL_LENGTH_PX = require_number(20, 1_000_000)
# OpenCV 4 accepts `criteria` only in undistortPointsIter, which OpenCV 5 merged into undistortPoints.
_undistort_points = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)


@dataclass(frozen=True, eq=False)
class CameraModel:
    """The intrinsics and distortion of a pinhole or fisheye camera, for images of `size_wh` pixels."""

    size_wh: tuple[int, int]
    matrix: np.ndarray
    """The 3x3 intrinsic matrix, adjusted for the region of interest and binning."""
    distortion: np.ndarray
    """The distortion coefficients in OpenCV's order."""
    is_fisheye: bool
    pose: Pose
    """The optical frame of `unproject_pixels`, in the frame that positions are reported in."""
    uncropped_wh: tuple[int, int] | None
    """The calibrated size, if the image is a region of interest within it."""
    rotation_in_camera: np.ndarray = field(default_factory=lambda: np.eye(3))
    """3x3, from the optical frame of `unproject_pixels` to the camera's own unrectified one."""

    @classmethod
    def from_intrinsics(
        cls,
        fx: float,
        fy: float,
        cx: float,
        cy: float,
        size_wh: tuple[int, int],
        distortion: Sequence[float] | np.ndarray = (),
        distortion_model: str = "plumb_bob",
    ) -> CameraModel:
        """Create a model from OpenCV's calibration parameters.

        Args:
            fx: The horizontal focal length in pixels.
            fy: The vertical focal length in pixels.
            cx: The x of the principal point in pixels.
            cy: The y of the principal point in pixels.
            size_wh: The width and height of the calibrated image.
            distortion: The coefficients in OpenCV's order.
            distortion_model: "plumb_bob", "rational_polynomial", or "equidistant" for a fisheye.

        Raises:
            UserError: A value is not in pixels, the principal point is outside the image, or the distortion model is
                unsupported.
        """
        if np.shape(size_wh) != (2,) or not all(map(_IMAGE_SIDE.accepts, size_wh)):
            raise UserError(f"size_wh is {size_wh!r}, but must be the image's (width, height) in pixels.")
        width, height = map(int, size_wh)
        for name, value, constraint in (
            ("fx", fx, _FOCAL_LENGTH_PX),
            ("fy", fy, _FOCAL_LENGTH_PX),
            ("cx", cx, require_number(1, width)),
            ("cy", cy, require_number(1, height)),
        ):
            if not constraint.accepts(value):
                unit = f"in pixels of the {width}x{height} image"
                raise UserError(f"{name} is {value!r}, but must be {constraint.description}, {unit}.")
        matrices = {"k": [fx, 0, cx, 0, fy, cy, 0, 0, 1], "d": np.ravel(distortion), "r": np.eye(3), "p": np.zeros(12)}
        values = {"width": width, "height": height, "distortion_model": distortion_model, **matrices}
        return cls.from_camera_info(_create_camera_info(values))

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], rectified: bool = False) -> CameraModel:
        """Read the file that ROS's camera_calibration wrote at `path`. `rectified` is that of `from_camera_info`.

        Raises:
            UserError: The file is missing or malformed, or its calibration is invalid.
        """
        info = _create_camera_info(read_calibration_fields(path))
        try:
            return cls.from_camera_info(info, rectified)
        except BadFrame as error:
            raise UserError(f"{os.fspath(path)}: {error}") from error

    @classmethod
    def from_camera_info(cls, info: Any, rectified: bool = False, in_camera_frame: bool | None = None) -> CameraModel:
        """Create the model that a sensor_msgs/CameraInfo describes.

        Args:
            info: The message, or an object with the same fields.
            rectified: Whether the model is for the rectified image (P) instead of the raw one (K and D).
            in_camera_frame: Whether `pose` is relative to this camera's unrectified optical frame. Otherwise it is
                relative to the frame that P projects from, as in image_geometry: for a stereo pair, the first
                camera's rectified frame. By default `is_in_own_frame` decides.

        Raises:
            BadFrame: If `info` is uncalibrated, has no size, or has an unsupported distortion model.
            UserError: `info` is not a CameraInfo.
        """
        if not hasattr(info, "p"):
            raise UserError(
                f"info is of type {type(info).__name__}, but must be a sensor_msgs/CameraInfo. "
                "Use CameraModel.from_yaml or CameraModel.from_intrinsics."
            )
        projection = np.array(info.p, float).reshape(3, 4)
        # A driver whose image has no distortion may leave P empty.
        uses_projection = rectified and (projection.any() or np.any(info.d))
        matrix = projection[:, :3].copy() if uses_projection else np.array(info.k, float).reshape(3, 3)
        coefficients = np.array(() if rectified else info.d, float)
        if not (_has_focal_length(matrix) and np.isfinite(coefficients).all()):
            matrix_name = "P" if uses_projection else "K"
            raise BadFrame(f"CameraInfo has no focal length in {matrix_name}. Calibrate the camera.")
        model = info.distortion_model.lower()
        # The equidistant projection differs from a pinhole even if all coefficients are zero.
        is_fisheye = not rectified and model in _FISHEYE_MODELS
        roi = info.roi
        binning = np.array([info.binning_x or 1, info.binning_y or 1])
        matrix[:2, 2] -= roi.x_offset, roi.y_offset
        matrix[:2] /= binning[:, None]
        width, height = ((roi.width or info.width, roi.height or info.height) // binning).tolist()
        if not (width and height):
            raise BadFrame(f"CameraInfo's size is {width}x{height}. Set its width and height to the calibrated size.")
        distortion = _validate_distortion(model, coefficients)
        # R rotates raw rays into the rectified frame.
        rectification = _read_rectification(info)
        pose = Pose(_compute_camera_position(projection), np.eye(3) if rectified else rectification)
        is_cropped = 0 < roi.width < info.width or 0 < roi.height < info.height
        uncropped_wh = (info.width, info.height) if is_cropped else None
        rotation_in_camera = rectification.T if rectified else np.eye(3)
        camera = cls((width, height), matrix, distortion, is_fisheye, pose, uncropped_wh, rotation_in_camera)
        if in_camera_frame is None:
            in_camera_frame = is_in_own_frame(info)
        return camera.to_camera_frame() if in_camera_frame else camera

    def to_camera_frame(self) -> CameraModel:
        """Return the model that reports positions in this camera's own unrectified optical frame."""
        return replace(self, pose=Pose(np.zeros(3), self.rotation_in_camera))

    def contains_boxes(self, xyxy: np.ndarray) -> bool:
        """Return whether the right and bottom edges of all (n, 4) boxes `xyxy` are inside the image."""
        return bool((np.abs(xyxy[:, 2:]) <= np.add(self.size_wh, _BOX_TOLERANCE_PX)).all())

    def scale_to(self, size_wh: tuple[int, int]) -> CameraModel:
        """Return the model for an image that was resized to `size_wh`. Raise `BadFrame` if it may be a crop instead."""
        if size_wh == self.size_wh:
            return self
        mismatch = "The detector's image is {}x{}, but CameraInfo is for {}".format(*size_wh, self.size_text)
        hint = "Publish the CameraInfo of the image that the detector receives."
        if not _have_same_aspect_ratio(size_wh, self.size_wh):
            raise BadFrame(f"{mismatch}, another aspect ratio, so it may be cropped, padded or stretched. {hint}")
        if self.uncropped_wh and _have_same_aspect_ratio(size_wh, self.uncropped_wh):
            raise BadFrame(f"{mismatch}, a region of interest. The image may show that or the full frame. {hint}")
        matrix = self.matrix.copy()
        matrix[:2] *= np.divide(size_wh, self.size_wh)[:, None]
        return replace(self, size_wh=size_wh, matrix=matrix)

    @property
    def size_text(self) -> str:
        """The image size as WIDTHxHEIGHT, for messages."""
        return "{}x{}".format(*self.size_wh)

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (..., 2) `pixels` to (..., 3) rays with z = 1, or NaN where the distortion is not invertible."""
        points = np.array(pixels, float).reshape(-1, 1, 2)
        if not points.size:
            return np.empty((*pixels.shape[:-1], 3))
        if self.is_fisheye:
            normalized = cv2.fisheye.undistortPoints(points, self.matrix, self.distortion)
        else:
            normalized = _undistort_points(
                points, self.matrix, self.distortion, R=np.eye(3), P=np.eye(3), criteria=_UNDISTORT_CRITERIA
            )
        rays = np.column_stack([normalized[:, 0], np.ones(len(normalized))])
        rays[~(np.abs(self.project_rays(rays) - points[:, 0]).max(1) < _MAX_REPROJECTION_ERROR_PX)] = np.nan
        return rays.reshape(*pixels.shape[:-1], 3)

    def project_rays(self, rays: np.ndarray) -> np.ndarray:
        """Convert (..., 3) `rays` in the optical frame to (..., 2) pixels, with distortion applied."""
        project = cv2.fisheye.projectPoints if self.is_fisheye else cv2.projectPoints
        points = project(rays.reshape(-1, 1, 3), np.zeros(3), np.zeros(3), self.matrix, self.distortion)[0]
        return points.reshape(*rays.shape[:-1], 2)


def is_in_own_frame(camera_info: Any, topic: str = "") -> bool:
    """Return whether `frame_id` names the camera that Tx describes, and not the other camera of the stereo pair.

    The CameraInfo definition requires the other camera's frame, but many drivers give each camera its own frame and
    also set Tx. `topic` is the resolved topic of `camera_info`, if it is known.
    """
    focal_length = camera_info.p[0]
    tx = camera_info.p[3]
    frame_id = camera_info.header.frame_id if hasattr(camera_info, "header") else ""
    if sides := _STEREO_SIDE_PATTERN.findall(frame_id):
        expected_side_pattern = "right|infra_?2" if tx < 0 else "left|infra_?1"
        # In a name such as right_arm_left_camera, the last side is the camera's.
        return bool(tx and re.fullmatch(expected_side_pattern, sides[-1].lower()))
    is_gazebo_example = math.isclose(tx, -_GAZEBO_EXAMPLE_BASELINE_M * focal_length, rel_tol=1e-6)
    return is_gazebo_example and not _STEREO_SIDE_PATTERN.search(topic)


def _create_camera_info(values: dict[str, Any]) -> SimpleNamespace:
    """Return a CameraInfo-like object with `values`, and with neither binning nor a region of interest."""
    roi = SimpleNamespace(x_offset=0, y_offset=0, width=0, height=0)
    return SimpleNamespace(**values, roi=roi, binning_x=0, binning_y=0)


def _has_focal_length(matrix: np.ndarray) -> bool:
    return bool(matrix[0, 0] > 0 and matrix[1, 1] > 0 and np.isfinite(matrix).all())


def _have_same_aspect_ratio(first_wh: tuple[int, int], second_wh: tuple[int, int]) -> bool:
    """Compare aspect ratios, allowing one side of the smaller image to be rounded to an integer."""
    difference = abs(first_wh[0] * second_wh[1] - first_wh[1] * second_wh[0])
    return min(*first_wh, *second_wh) > 0 and difference < max(*first_wh, *second_wh)


def _validate_distortion(model: str, coefficients: np.ndarray) -> np.ndarray:
    """Return the coefficients in a length that OpenCV accepts. Trailing zeros are padding."""
    if not coefficients.any():
        return np.zeros(4)
    if model not in _COEFFICIENT_COUNTS:
        expected = "plumb_bob, rational_polynomial or equidistant"
    else:
        for count in _COEFFICIENT_COUNTS[model]:
            if count <= len(coefficients) and not coefficients[count:].any():
                return coefficients[:count]
        expected = f"one with {' or '.join(map(str, _COEFFICIENT_COUNTS[model]))}"
    raise BadFrame(
        f"CameraInfo's distortion is {model!r} with {len(coefficients)} coefficients, but must be {expected}. "
        "Detect on the rectified image, and set rectified to true."
    )


def _read_rectification(info: Any) -> np.ndarray:
    """Return R, or the identity if it is not a rotation matrix: monocular drivers often leave it at zero."""
    rotation = np.array(info.r, float).reshape(3, 3)
    is_rotation = np.isfinite(rotation).all() and np.allclose(
        rotation @ rotation.T, np.eye(3), atol=_ROTATION_TOLERANCE
    )
    return rotation if is_rotation else np.eye(3)


def _compute_camera_position(projection: np.ndarray) -> np.ndarray:
    """Return the camera's position in the frame that `projection` projects from: P is K' [I | -position]."""
    if not _has_focal_length(projection):
        return np.zeros(3)
    z = projection[2, 3]
    return -np.append((projection[:2, 3] - z * projection[:2, 2]) / projection.diagonal()[:2], z)
