"""Rigid transforms between coordinate frames. Axes follow REP 103."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame

# The optical frame's axes (right, down, forward) as columns, in a body frame (forward, left, up).
_OPTICAL_TO_BODY = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


@dataclass(frozen=True, eq=False)
class Pose:
    """The position and orientation of a coordinate frame in its parent frame."""

    position: np.ndarray
    """(3,) in meters."""
    rotation: np.ndarray
    """3x3, from this frame's axes to its parent's."""

    @classmethod
    def from_quaternion(cls, position: Sequence[float], xyzw: Sequence[float]) -> Pose:
        """Create a pose. Raise `BadFrame` unless `position` is finite and the norm of `xyzw` is within 0.1 of 1."""
        norm = np.linalg.norm(xyzw)
        if not (np.isfinite(position).all() and abs(norm - 1) < 0.1):
            raise BadFrame(f"The pose {tuple(position)}, {tuple(xyzw)} is not a position and a unit quaternion.")
        x, y, z, w = np.divide(xyzw, norm)
        skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        return cls(np.array(position, float), np.eye(3) + 2 * skew @ (skew + w * np.eye(3)))

    @classmethod
    def from_camera_extrinsics(cls, position: Sequence[float], roll_pitch_yaw_deg: Sequence[float]) -> Pose:
        """Create the pose of an optical frame at `position` in a body frame.

        The camera faces forward if `roll_pitch_yaw_deg` is zero, and straight down at a pitch of 90 degrees.
        """
        roll, pitch, yaw = (cv2.Rodrigues(vector)[0] for vector in np.diag(np.radians(roll_pitch_yaw_deg)))
        return cls(np.array(position, float), yaw @ pitch @ roll @ _OPTICAL_TO_BODY)

    @classmethod
    def from_heading(cls, heading_rad: float) -> Pose:
        """Create the rotation by `heading_rad` about z."""
        return cls(np.zeros(3), cv2.Rodrigues(np.array([0.0, 0.0, heading_rad]))[0])

    def compose(self, child: Pose) -> Pose:
        """Convert the pose `child` from this frame to its parent."""
        return Pose(self.position + self.rotation @ child.position, self.rotation @ child.rotation)

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 3) `points` from this frame to its parent."""
        return self.position + points @ self.rotation.T

    def interpolate_to(self, other: Pose, fraction: float) -> Pose:
        """Interpolate from this pose (`fraction` 0) to `other` (1): the position linearly, the rotation by slerp."""
        rotation_vector = cv2.Rodrigues(self.rotation.T @ other.rotation)[0]
        partial_rotation = cv2.Rodrigues(rotation_vector * fraction)[0]
        return Pose(self.position + fraction * (other.position - self.position), self.rotation @ partial_rotation)
