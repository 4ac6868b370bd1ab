"""A tf2 buffer that is cleared when the transforms' stamps jump back, and does not interpolate across an outage."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from geometry_msgs.msg import Transform, TransformStamped
from rclpy.time import Time
from std_msgs.msg import Header

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.localization.sample_buffer import SampleBuffer, is_backward_jump
from edgeyolo_core.localization.time_synchronization import get_stamp_s

_AUTHORITY = "locator"
# Equal to tf2's default cache duration.
_BUFFER_DURATION_S = 10.0
_MAX_TRANSFORMS_PER_FRAME = 10_000


class TransformHistory:
    """Wraps a tf2 buffer, replaces it after a backward time jump, and rejects lookups inside a gap.

    After a jump, tf2 would reject new transforms as too old, or interpolate between two runs of a simulation. The jump
    is detected in the stamps and not on /clock, since a bag also loops without `use_sim_time`. The buffer is replaced,
    since `clear` drops the static transforms in some tf2 versions, and those are not published again.

    Args:
        create_buffer: Returns an empty `tf2_ros.Buffer`.
        world_frame: The target frame of all lookups.
        max_gap_s: The maximum interval between two transforms for interpolation.
        max_skew_s: Within this offset of a transform, a lookup is accepted even inside a longer gap.
    """

    def __init__(self, create_buffer: Callable[[], Any], world_frame: str, max_gap_s: float, max_skew_s: float) -> None:
        self._max_gap_s = max_gap_s
        self._max_skew_s = max_skew_s
        self._create_buffer = create_buffer
        self._buffer = create_buffer()
        self._world_frame = _normalize_frame(world_frame)
        self._camera_frame = ""
        # These four are keyed by child frame.
        self._static_transforms: dict[str, TransformStamped] = {}
        self._dynamic_transforms: dict[str, SampleBuffer[Transform]] = {}
        self._parent_frames: dict[str, str] = {}
        self._newest_stamps_s: dict[str, float] = {}

    def add_static_transforms(self, transforms: Iterable[TransformStamped]) -> None:
        """Store `transforms` from /tf_static, which are kept across time jumps."""
        for transform in transforms:
            self._static_transforms[self._register_frame(transform)] = transform
            self._buffer.set_transform_static(transform, _AUTHORITY)

    def add_dynamic_transforms(self, transforms: Iterable[TransformStamped]) -> None:
        """Store `transforms` from /tf. A backward jump between camera and world frame discards the earlier ones."""
        for transform in transforms:
            frame = self._register_frame(transform)
            stamp_s = get_stamp_s(transform.header)
            # Each frame is compared with itself, since publishers differ in latency and some post-date their stamps.
            if is_backward_jump(self._newest_stamps_s.get(frame, stamp_s), stamp_s) and self._affects_camera(frame):
                self._discard_dynamic_transforms()
            self._newest_stamps_s[frame] = max(self._newest_stamps_s.get(frame, stamp_s), stamp_s)
            samples = self._dynamic_transforms.setdefault(
                frame, SampleBuffer(_BUFFER_DURATION_S, _MAX_TRANSFORMS_PER_FRAME)
            )
            samples.add_sample(stamp_s, transform.transform)
            self._buffer.set_transform(transform, _AUTHORITY)

    def lookup_transform(self, image_header: Header) -> Transform:
        """Return the pose of the frame of `image_header` in the world frame, at its stamp.

        Raises:
            BadFrame: The stamp is inside a gap longer than `max_gap_s`.
            tf2_ros.TransformException: The transform is unknown.
        """
        self._camera_frame = _normalize_frame(image_header.frame_id)
        for frame in sorted(self._find_chain() & self._dynamic_transforms.keys()):
            self._check_gap(frame, get_stamp_s(image_header))
        stamp = Time.from_msg(image_header.stamp)
        return self._buffer.lookup_transform(self._world_frame, self._camera_frame, stamp).transform

    def _discard_dynamic_transforms(self) -> None:
        self._buffer = self._create_buffer()
        self._dynamic_transforms = {}
        self._newest_stamps_s = {}
        self.add_static_transforms(list(self._static_transforms.values()))

    def _check_gap(self, frame: str, time_s: float) -> None:
        neighbors = self._dynamic_transforms[frame].find_neighbors(time_s)
        if len(neighbors) < 2:
            return
        (nearer_offset_s, nearer), (farther_offset_s, farther) = neighbors
        gap_s = abs(nearer_offset_s - farther_offset_s)
        # A constant transform may be published at any rate.
        if gap_s > self._max_gap_s and abs(nearer_offset_s) > self._max_skew_s and nearer != farther:
            raise BadFrame(
                f"TF has a gap of {gap_s:.3f} s in {self._parent_frames[frame]} -> {frame} at the image's stamp. "
                "Publish that transform at a higher rate, or increase max_pose_gap_s."
            )

    def _register_frame(self, transform: TransformStamped) -> str:
        frame = _normalize_frame(transform.child_frame_id)
        self._parent_frames[frame] = _normalize_frame(transform.header.frame_id)
        return frame

    def _affects_camera(self, frame: str) -> bool:
        """Return whether `frame` is on the camera's chain. Erratic stamps elsewhere must not clear the history."""
        return not self._camera_frame or frame in self._find_chain()

    def _find_chain(self) -> set[str]:
        """Return the child frame of each transform between the camera and the world frame."""
        return self._find_ancestors(self._camera_frame) ^ self._find_ancestors(self._world_frame)

    def _find_ancestors(self, frame: str) -> set[str]:
        """Return `frame` and its ancestors, except for the root."""
        ancestors = set()
        while frame in self._parent_frames and frame not in ancestors:
            ancestors.add(frame)
            frame = self._parent_frames[frame]
        return ancestors


def _normalize_frame(frame_id: str) -> str:
    """Remove a leading slash, which tf2 strips when it stores a transform but rejects in a lookup."""
    return frame_id.lstrip("/")
