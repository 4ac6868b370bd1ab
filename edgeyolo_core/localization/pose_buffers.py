"""Interpolates the body pose and the gimbal attitude at an image's stamp, from rclpy or rosbags messages."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.sample_buffer import SampleBuffer
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.localization.time_synchronization import find_neighbors, get_stamp_s, select_nearest_sample

BUFFER_DURATION_S = 10.0
MAX_BUFFERED_SAMPLES = 10_000
_RATE_HINT = "If its rate is too low, increase it, or increase both max_pose_gap_s and wait_s."
# The world-fixed frames of REP 105 that have z up.
_WORLD_FRAMES = ("map", "odom", "world")
_OPTICAL_POSE = Pose.from_camera_extrinsics((0, 0, 0), (0, 0, 0))


class _PoseSample(NamedTuple):
    """Plain values, since rosbags messages that contain arrays cannot be compared."""

    position: tuple[float, float, float]
    xyzw: tuple[float, float, float, float]
    frame_ids: tuple[str, ...]

    def create_pose(self) -> Pose:
        """Return the pose. Raise `BadFrame` if it is malformed or one of its frames is z-down."""
        for frame_id in self.frame_ids:
            reject_z_down_frame(frame_id)
        return Pose.from_quaternion(self.position, self.xyzw)


def reject_z_down_frame(frame_id: str) -> None:
    """Raise `BadFrame` if `frame_id` has the suffix of a frame whose z axis points down."""
    if frame_id.lower().endswith(("_ned", "_frd")):
        raise BadFrame(f"The frame {frame_id} has z down. Publish the pose in a z-up frame, as REP 103 specifies.")


class PoseBuffer:
    """Buffers poses in one frame. `description` names a sample in error messages, such as "pose on /pose".

    Attributes:
        frame_id: The frame of the latest pose, or `default_frame` if that is empty.
    """

    def __init__(self, settings: GroundSettings, description: str, default_frame: str) -> None:
        self._settings = settings
        self._description = description
        self._default_frame = self.frame_id = default_frame
        self._buffer: SampleBuffer[_PoseSample] = SampleBuffer(BUFFER_DURATION_S, MAX_BUFFERED_SAMPLES)

    def add_pose(self, message: Any) -> None:
        """Store `message`, a PoseStamped or an Odometry."""
        pose = getattr(message.pose, "pose", message.pose)
        position = (pose.position.x, pose.position.y, pose.position.z)
        self._add_sample(message.header, position, pose.orientation, getattr(message, "child_frame_id", ""))

    def add_attitude(self, message: Any) -> None:
        """Store `message`, a QuaternionStamped, as a pose at the origin."""
        self._add_sample(message.header, (0, 0, 0), message.quaternion, "")

    def get_pose(self, header: Any, may_wait: bool) -> Pose:
        """Return the pose in `frame_id` at the stamp of `header`.

        The two surrounding poses are interpolated if they are at most `max_pose_gap_s` apart. Otherwise the nearest
        pose is used, if it is within `max_skew_s`.

        Raises:
            MessagePending: `may_wait` is true, and a nearer pose may still arrive.
            BadFrame: No pose matches the stamp, or the pose is in a z-down frame.
        """
        max_gap_s, max_skew_s = self._settings.max_pose_gap_s, self._settings.max_skew_s
        neighbors = find_neighbors(self._buffer, header, may_wait, max(max_gap_s, max_skew_s), self._description)
        gap_s = abs(neighbors[0][0] - neighbors[1][0]) if len(neighbors) == 2 else math.inf
        if gap_s <= max_gap_s:
            (offset_s, nearer), (_, farther) = neighbors
            return nearer.create_pose().interpolate_to(farther.create_pose(), abs(offset_s) / gap_s)
        return select_nearest_sample(neighbors, may_wait, max_skew_s, self._description, _RATE_HINT).create_pose()

    def _add_sample(self, header: Any, position: tuple[float, float, float], rotation: Any, child_frame: str) -> None:
        frame_id = header.frame_id or self._default_frame
        if frame_id != self.frame_id:
            # Poses in the previous frame can be neither interpolated with this one nor reported in its frame.
            self._buffer.clear()
            self.frame_id = frame_id
        xyzw = (rotation.x, rotation.y, rotation.z, rotation.w)
        self._buffer.add_sample(get_stamp_s(header), _PoseSample(position, xyzw, (header.frame_id, child_frame)))


class GimbalBuffer(PoseBuffer):
    """Buffers the attitudes on `topic`: those of the camera's forward, left and up axes."""

    def __init__(self, settings: GroundSettings, topic: str) -> None:
        super().__init__(settings, f"gimbal attitude on {topic}", "")

    def get_optical_rotation(self, header: Any, body_pose: Pose, world_frame: str, may_wait: bool) -> np.ndarray:
        """Return the rotation of the optical frame in `world_frame`, the frame of `body_pose`, at `header`'s stamp.

        Raises:
            MessagePending: `may_wait` is true, and a nearer attitude may still arrive.
            BadFrame: No attitude matches the stamp, or its reference frame is unknown or z-down.
        """
        rotation = self.get_pose(header, may_wait).rotation @ _OPTICAL_POSE.rotation
        reference = self._settings.gimbal_reference
        if reference == "auto":
            if not self.frame_id:
                raise BadFrame(
                    f"The {self._description} has no frame_id. Set it, or set gimbal_reference to body, heading or "
                    "world."
                )
            is_world_frame = self.frame_id.lstrip("/") in (world_frame.lstrip("/"), *_WORLD_FRAMES)
            reference = "world" if is_world_frame else "body"
        if reference == "heading":
            x, y = body_pose.rotation[:2, 0]
            return Pose.from_heading(math.atan2(y, x)).rotation @ rotation
        return body_pose.rotation @ rotation if reference == "body" else rotation
