"""The settings of ground-plane localization, which the locator node and the offline survey share."""

from __future__ import annotations

from dataclasses import dataclass

from edgeyolo_core.common.settings import STRING, Settings, define_setting, require_choice, require_number
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.size_priors import SIZE_PRIORS

_OFFSET_RANGE_M = require_number(-100_000, 100_000)
_ANGLE_RANGE_DEG = require_number(-360, 360)


@dataclass(frozen=True)
class GroundSettings(Settings):
    """The ground plane, the camera pose, the GPS checks and the error model. Depth mode uses the first two fields."""

    max_skew_s: float = define_setting(
        0.05, require_number(0, 60), "Maximum stamp difference between the image and its depth image or pose."
    )
    box_std_fraction: float = define_setting(
        0.06, require_number(0, 1), "Standard deviation of a bounding box edge, as a fraction of the box's size."
    )
    ground_z_m: float = define_setting(
        0.0, _OFFSET_RANGE_M, "Height of the ground plane in the frame of the pose. Not used with a range input."
    )
    min_angle_deg: float = define_setting(
        5.0, require_number(0.1, 90), "Minimum angle below the horizon at which an object gets a position."
    )
    size_priors: tuple[tuple[str, tuple[float, ...]], ...] = define_setting(
        (), SIZE_PRIORS, "Typical object sizes by class, which extend and override the built-in ones."
    )
    pose_source: str = define_setting(
        "tf", require_choice("tf", "pose", "odometry", "fixed"), "Source of the camera pose."
    )
    world_frame: str = define_setting(
        "map", STRING, "Frame of the output positions if pose_source is tf or fixed. Its z axis must point up."
    )
    max_pose_gap_s: float = define_setting(
        0.3,
        require_number(0, 60),
        "Maximum interval between two poses or gimbal attitudes for interpolation, and maximum age of a range reading.",
    )
    mount_x_m: float = define_setting(
        0.0, _OFFSET_RANGE_M, "Camera extrinsics: forward offset from the body frame's origin. Not used with tf."
    )
    mount_y_m: float = define_setting(0.0, _OFFSET_RANGE_M, "Camera extrinsics: leftward offset.")
    mount_z_m: float = define_setting(0.0, _OFFSET_RANGE_M, "Camera extrinsics: upward offset.")
    mount_roll_deg: float = define_setting(0.0, _ANGLE_RANGE_DEG, "Camera extrinsics: roll; 180 is upside down.")
    mount_pitch_deg: float = define_setting(
        0.0, _ANGLE_RANGE_DEG, "Camera extrinsics: pitch; 0 points forward and 90 straight down."
    )
    mount_yaw_deg: float = define_setting(0.0, _ANGLE_RANGE_DEG, "Camera extrinsics: yaw; 90 points left.")
    gimbal_reference: str = define_setting(
        "auto",
        require_choice("auto", "body", "heading", "world"),
        "Frame of the gimbal's attitude; heading is level and turns with the body, and auto follows frame_id.",
    )
    world_heading: str = define_setting(
        "auto",
        require_choice("auto", "east", "estimate"),
        "Direction of the world frame's x axis; estimate uses the GPS track, and auto is east for a frame named map.",
    )
    max_fix_age_s: float = define_setting(2.0, require_number(0, 3600), "Maximum age of the last GPS fix.")
    max_jump_m: float = define_setting(
        3.0, require_number(0.01, 100_000), "Minimum discontinuity of the fix or the pose that counts as a GPS jump."
    )
    jump_timeout_s: float = define_setting(
        30.0, require_number(1, 100_000), "Duration after which a GPS jump is accepted as permanent."
    )
    position_std_m: float = define_setting(
        0.5, require_number(0, 1000), "Standard deviation of the pose's x and y in its own frame. Not used with fixed."
    )
    tilt_std_deg: float = define_setting(
        1.0, require_number(0, 45), "Standard deviation of the camera's roll and pitch."
    )
    heading_std_deg: float = define_setting(2.0, require_number(0, 45), "Standard deviation of the camera's heading.")
    height_std_fraction: float = define_setting(
        0.025, require_number(0, 1), "Standard deviation of the camera's height above the ground, as a fraction of it."
    )

    @property
    def extrinsics(self) -> Pose:
        """The pose of the camera's optical frame in the body frame."""
        angles_deg = (self.mount_roll_deg, self.mount_pitch_deg, self.mount_yaw_deg)
        return Pose.from_camera_extrinsics((self.mount_x_m, self.mount_y_m, self.mount_z_m), angles_deg)
