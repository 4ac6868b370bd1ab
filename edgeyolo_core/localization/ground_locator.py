"""Combines pose, gimbal, range and GPS messages, from rclpy or rosbags, into ground positions and a georeference."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.fix_monitor import FixMonitor
from edgeyolo_core.localization.georeference import Georeference
from edgeyolo_core.localization.ground_plane import locate_boxes_on_ground
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.pose_buffers import GimbalBuffer, PoseBuffer
from edgeyolo_core.localization.range_buffer import RangeBuffer
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.localization.time_synchronization import get_stamp_s
from edgeyolo_core.structures.detections_3d import Detections3D

_IDENTITY = Pose(np.zeros(3), np.eye(3))
_FIXED_POSE_ERROR = "pose_source is fixed, so the world frame has no known heading. Set it to tf, pose or odometry."


class GroundResult(NamedTuple):
    """The positions of one frame's objects in the world frame.

    Attributes:
        detections: One row per box.
        camera_pose: The pose of the optical frame.
        ground_z: The z coordinate of the ground plane.
        georeference: The world frame's relation to WGS 84, or None if this frame has no geographic position.
        georeference_error: The cause if `georeference` is None, and otherwise empty.
    """

    detections: Detections3D
    camera_pose: Pose
    ground_z: float
    georeference: Georeference | None
    georeference_error: str


class GroundLocator:
    """Locates boxes on the ground, from the last 10 s of sensor messages.

    Args:
        settings: The settings.
        topics: The topic of each of `pose`, `fix`, `gimbal` and `range`, for error messages. The last two are required
            inputs if they are listed, or once a message has been added.
        lookup_transform: For `pose_source` tf: returns the pose of a header's frame at its stamp, given `may_wait`.

    Attributes:
        ground_z_m: The z coordinate of the ground without a range input. It may change between frames.

    Raises:
        UserError: `pose_source` is tf, and there is no `lookup_transform`.
    """

    def __init__(
        self,
        settings: GroundSettings,
        topics: Mapping[str, str],
        lookup_transform: Callable[[Any, bool], Pose] | None = None,
    ) -> None:
        self._settings = settings
        self._extrinsics = settings.extrinsics
        self._uses_tf = settings.pose_source == "tf"
        self.ground_z_m = settings.ground_z_m
        self._poses = PoseBuffer(settings, f"pose on {topics.get('pose', 'pose')}", settings.world_frame)
        self._get_pose: Callable[[Any, bool], Pose] = self._poses.get_pose
        if settings.pose_source == "fixed":
            self._get_pose = lambda header, may_wait: _IDENTITY
        elif self._uses_tf:
            if lookup_transform is None:
                raise UserError("pose_source is tf, which only the locator node supports. Set it to pose or odometry.")
            self._get_pose = lookup_transform
        self._fixes = FixMonitor(settings, topics.get("fix", "fix"), self._get_position)
        self._gimbal: GimbalBuffer | None = None
        self._ranges: RangeBuffer | None = None
        self._camera_frame = ""
        if "gimbal" in topics:
            self.require_gimbal(topics["gimbal"])
        if "range" in topics:
            self.require_range(topics["range"])

    @property
    def frame_id(self) -> str:
        """The world frame: that of the latest pose, or `world_frame`."""
        return self._poses.frame_id

    def require_gimbal(self, topic: str) -> GimbalBuffer:
        """Take the camera's attitude from `topic` instead of the mount angles from now on, and return its buffer."""
        self._gimbal = self._gimbal or GimbalBuffer(self._settings, topic)
        return self._gimbal

    def require_range(self, topic: str) -> RangeBuffer:
        """Take the ground's height from `topic` instead of `ground_z_m` from now on, and return its buffer."""
        self._ranges = self._ranges or RangeBuffer(topic, self._settings.max_pose_gap_s, self._get_beam)
        return self._ranges

    def add_pose(self, message: Any) -> None:
        """Store the body pose `message`, a PoseStamped or an Odometry."""
        previous_frame = self.frame_id
        self._poses.add_pose(message)
        if self.frame_id != previous_frame:
            self._fixes.reset(self.frame_id)

    def add_fix(self, message: Any) -> None:
        """Store `message`, a NavSatFix."""
        self._fixes.add_fix(message)

    def add_gimbal(self, message: Any) -> None:
        """Store `message`, a QuaternionStamped with the attitude of the camera's forward, left and up axes."""
        self.require_gimbal("gimbal").add_attitude(message)

    def add_range(self, message: Any) -> None:
        """Store `message`, a Range along the body's downward axis or, with TF, along the x axis of its frame."""
        self.require_range("range").add_range(message)

    def locate_boxes(
        self,
        header: Any,
        xyxy: np.ndarray,
        class_names: Sequence[str],
        camera: CameraModel,
        may_wait: bool = False,
        flow_variances: np.ndarray | float = 0.0,
    ) -> GroundResult:
        """Locate one image's boxes. Call this in stamp order, also for images without boxes.

        Args:
            header: The header of the image.
            xyxy: (n, 4) boxes in pixels.
            class_names: The class of each box.
            camera: The camera model of the image.
            may_wait: Whether the caller can retry later.
            flow_variances: The variance that optical flow has added to each box's center, in square pixels.

        Raises:
            MessagePending: `may_wait` is true, and a pose, gimbal attitude or range reading may still arrive.
            BadFrame: One of those is missing, stale or invalid, or the camera is not above the ground.
        """
        self._camera_frame = header.frame_id
        ground_z = self._ranges.get_ground_z(header, may_wait) if self._ranges else self.ground_z_m
        camera_pose = self._get_camera_pose(header, may_wait)
        detections = locate_boxes_on_ground(
            xyxy, class_names, camera, camera_pose, ground_z, self._settings, flow_variances
        )
        optical_pose = camera_pose.compose(camera.pose)
        if self._settings.pose_source == "fixed":
            return GroundResult(detections, optical_pose, ground_z, None, _FIXED_POSE_ERROR)
        try:
            georeference = self._fixes.get_georeference(get_stamp_s(header), camera_pose.position)
        except BadFrame as error:
            return GroundResult(detections, optical_pose, ground_z, None, str(error))
        return GroundResult(detections, optical_pose, ground_z, georeference, "")

    def _get_camera_pose(self, header: Any, may_wait: bool) -> Pose:
        pose = self._get_pose(header, may_wait)
        if self._uses_tf:
            return pose
        camera_pose = pose.compose(self._extrinsics)
        if self._gimbal is None:
            return camera_pose
        return Pose(camera_pose.position, self._gimbal.get_optical_rotation(header, pose, self.frame_id, may_wait))

    def _get_beam(self, header: Any, may_wait: bool) -> tuple[np.ndarray, np.ndarray]:
        pose = self._get_pose(header, may_wait)
        return pose.position, pose.rotation[:, 0] if self._uses_tf else -pose.rotation[:, 2]

    def _get_position(self, fix_header: Any) -> np.ndarray:
        # The antenna's frame is rarely in TF, so the camera's position substitutes for it.
        return self._get_pose(SimpleNamespace(stamp=fix_header.stamp, frame_id=self._camera_frame), False).position
