"""The locator node's depth and ground modes as functions of one frame's `Detections`, for scripts."""

from __future__ import annotations

from typing import Any

import numpy as np

from edgeyolo_core.common.errors import BadFrame, UserError, format_suggestion
from edgeyolo_core.common.settings import require_number
from edgeyolo_core.imaging.encodings import ImageLayout, decode_depth
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.depth import DEFAULT_DEPTH_STD_FRACTION, locate_boxes_in_depth
from edgeyolo_core.localization.ground_plane import locate_boxes_on_ground
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.structures.detections import Detections, check_detections
from edgeyolo_core.structures.detections_3d import Detections3D

# The other fields of `GroundSettings` configure the node's topics.
GROUND_SETTING_NAMES = (
    *("mount_x_m", "mount_y_m", "mount_z_m", "mount_roll_deg", "mount_pitch_deg", "mount_yaw_deg"),
    *("ground_z_m", "min_angle_deg", "size_priors"),
    *("box_std_fraction", "position_std_m", "tilt_std_deg", "heading_std_deg", "height_std_fraction"),
)
# A median depth outside this range means that the image has another unit than its type implies.
_PLAUSIBLE_DEPTH_RANGE_M = (0.05, 150.0)
_UNIT_SAMPLES_PER_SIDE = 32
_FRACTION = require_number(0, 1)
_CALIBRATION_HINT = "Use the calibration of the detector's image."


def locate_in_depth(
    detections: Detections,
    depth: np.ndarray,
    camera: CameraModel,
    *,
    meters_per_unit: float | None = None,
    depth_camera: CameraModel | None = None,
    box_std_fraction: float = GroundSettings.box_std_fraction,
    depth_std_fraction: float = DEFAULT_DEPTH_STD_FRACTION,
) -> Detections3D:
    """Return the surface point behind each box's center, in meters in the camera's optical frame.

    Args:
        detections: The objects in the color image.
        depth: The (height, width) depth image, registered to the color image: uint16 millimeters or float meters.
            Zero, a uint16 65535, NaN and infinity are invalid.
        camera: The color camera. It is scaled to `detections.image_wh`.
        meters_per_unit: The scale of `depth`, if its type implies another.
        depth_camera: The intrinsics of `depth`, if it has the size of neither the color image nor `camera`.
        box_std_fraction: The standard deviation of a box edge, as a fraction of the box's size.
        depth_std_fraction: The standard deviation of the sensor's depth, as a fraction of the depth.

    Returns:
        One row for each of `detections`. It is NaN if the box has too few valid depth samples.

    Raises:
        UserError: An argument is invalid, the image sizes do not match, or the unit of `depth` is implausible.
    """
    image_camera = _scale_camera(camera, detections)
    _FRACTION.validate("box_std_fraction", box_std_fraction)
    _FRACTION.validate("depth_std_fraction", depth_std_fraction)
    values, implied_meters_per_unit = _decode_depth_array(depth)
    if meters_per_unit is None:
        _check_depth_unit(values, implied_meters_per_unit)
        meters_per_unit = implied_meters_per_unit
    require_number(1e-6, 1000).validate("meters_per_unit", meters_per_unit)
    if depth_camera is not None:
        _check_camera("depth_camera", depth_camera)
    height, width = values.shape
    candidates = [image_camera, camera] if depth_camera is None else [depth_camera]
    matches = [candidate for candidate in candidates if candidate.size_wh == (width, height)]
    if not matches:
        raise BadFrame(
            f"depth is {width}x{height}, but {'depth_camera' if depth_camera else 'the color image'} is "
            f"{candidates[0].size_text}. Register the depth to the color image, and pass its intrinsics as "
            "depth_camera if its size still differs."
        )
    xyxy, flow_variances = _get_boxes(detections)
    return locate_boxes_in_depth(
        xyxy, image_camera, values, meters_per_unit, matches[0], box_std_fraction, depth_std_fraction, flow_variances
    )


def locate_on_ground(
    detections: Detections, camera: CameraModel, body_pose: Pose | None = None, **settings: Any
) -> Detections3D:
    """Return the position of each object on a horizontal ground plane, in meters.

    Args:
        detections: The objects in the image.
        camera: The camera. It is scaled to `detections.image_wh`.
        body_pose: The pose of the body that carries the camera (x forward, y left, z up), in a world frame whose z
            axis points up. Without it, positions are in the body frame, as with the node's `pose_source` fixed.
        **settings: The locator node's parameters in `GROUND_SETTING_NAMES`, such as `mount_z_m` and `mount_pitch_deg`.

    Returns:
        One row for each of `detections`. It is NaN if the box is near the horizon, or truncated by the image border.

    Raises:
        UserError: An argument is invalid, the image sizes do not match, or the camera is not above the ground.
    """
    # The mount_ extrinsics are the pose of the camera itself, not that of the other camera of a stereo pair.
    image_camera = _scale_camera(camera, detections).to_camera_frame()
    for name in settings:
        if name not in GROUND_SETTING_NAMES:
            raise UserError(f"There is no setting {name!r}.{format_suggestion(name, GROUND_SETTING_NAMES)}")
    if not (body_pose is None or isinstance(body_pose, Pose)):
        raise UserError(f"body_pose is of type {type(body_pose).__name__}. Create it with Pose.from_quaternion.")
    if body_pose is None and settings.keys().isdisjoint(("mount_z_m", "ground_z_m")):
        raise UserError("The camera's height above the ground is unknown. Pass mount_z_m or body_pose.")
    ground = GroundSettings(pose_source="pose" if body_pose else "fixed", **settings)
    camera_pose = body_pose.compose(ground.extrinsics) if body_pose else ground.extrinsics
    xyxy, flow_variances = _get_boxes(detections)
    return locate_boxes_on_ground(
        xyxy, detections.names, image_camera, camera_pose, ground.ground_z_m, ground, flow_variances
    )


def _check_camera(name: str, camera: object) -> None:
    if not isinstance(camera, CameraModel):
        raise UserError(
            f"{name} is of type {type(camera).__name__}, but must be a CameraModel. "
            "Create it with CameraModel.from_intrinsics, from_yaml or from_camera_info."
        )


def _scale_camera(camera: CameraModel, detections: Detections) -> CameraModel:
    """Return `camera` at the size of the image of `detections`. Raise `UserError` if they do not belong together."""
    check_detections(detections)
    _check_camera("camera", camera)
    size_wh = detections.image_wh or camera.size_wh
    try:
        image_camera = camera.scale_to(size_wh)
    except BadFrame as error:
        mismatch = "The image is {}x{}, but camera is for {}".format(*size_wh, camera.size_text)
        raise BadFrame(f"{mismatch}, so it may be cropped, padded or stretched. {_CALIBRATION_HINT}") from error
    if not image_camera.contains_boxes(detections.xyxy):
        raise BadFrame(f"A bounding box lies outside the {image_camera.size_text} image. {_CALIBRATION_HINT}")
    return image_camera


def _get_boxes(detections: Detections) -> tuple[np.ndarray, np.ndarray | float]:
    """Return the boxes and flow variances of `detections` in float64, as the node receives them."""
    variances = detections.flow_variance
    return detections.xyxy.astype(float), 0.0 if variances is None else variances.astype(float)


def _decode_depth_array(depth: object) -> tuple[np.ndarray, float]:
    """Return the values of `depth` and their unit in meters, as the node decodes an image of that type."""
    if not (
        isinstance(depth, np.ndarray)
        and (depth.ndim == 2 or depth.shape[2:] == (1,))
        and (depth.dtype == np.uint16 or depth.dtype.kind == "f")
    ):
        actual = f"{depth.dtype} {depth.shape}" if isinstance(depth, np.ndarray) else f"of type {type(depth).__name__}"
        raise BadFrame(
            f"depth is {actual}, but must be a (height, width) array of uint16 millimeters or float meters. "
            "Read a file with cv2.imread(path, cv2.IMREAD_UNCHANGED)."
        )
    encoding, dtype = ("16UC1", np.uint16) if depth.dtype == np.uint16 else ("32FC1", np.float32)
    values = np.ascontiguousarray(depth, dtype)
    height, width = values.shape[:2]
    return decode_depth(values, ImageLayout(encoding, width, height, width * values.itemsize))


def _check_depth_unit(values: np.ndarray, meters_per_unit: float) -> None:
    stride = max(1, min(values.shape) // _UNIT_SAMPLES_PER_SIDE)
    samples = values[::stride, ::stride]
    samples = samples[(samples > 0) & (samples < np.inf)]
    if not samples.size:
        return
    median = float(np.median(samples))
    min_m, max_m = _PLAUSIBLE_DEPTH_RANGE_M
    if not min_m <= median * meters_per_unit <= max_m:
        unit = "meters" if meters_per_unit == 1 else "millimeters"
        raise BadFrame(
            f"depth is {values.dtype}, which means {unit}, but its median is {median:g}. "
            "Set meters_per_unit: 0.001 for millimeters, or 1 for meters."
        )
