"""Subscribes to the inputs of `mode: ground`: TF or a pose topic, and `fix`, `gimbal` and `range`."""

from __future__ import annotations

import posixpath
from functools import partial
from typing import Any

from geometry_msgs.msg import PoseStamped, QuaternionStamped
from nav_msgs.msg import Odometry
from rclpy.node import Node
from rclpy.qos import QoSDurabilityPolicy, QoSProfile, QoSReliabilityPolicy
from sensor_msgs.msg import NavSatFix, Range

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.localization.ground_locator import GroundLocator
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.pose_buffers import reject_z_down_frame
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.localization.time_synchronization import create_missing_input_error
from edgeyolo_ros.nodes.locator.transform_history import TransformHistory

# Each key is both a value of `pose_source` and a topic name.
_POSE_MESSAGE_TYPES = {"pose": PoseStamped, "odometry": Odometry}
_QUEUE_DEPTH = 100


class TfPoseSource:
    """Looks up poses in TF.

    Raises:
        UserError: tf2_ros is not installed.
    """

    def __init__(self, node: Node, settings: GroundSettings) -> None:
        try:
            import tf2_ros
            from tf2_msgs.msg import TFMessage
        except ImportError as error:
            raise UserError(
                "pose_source is tf, but tf2_ros is not installed. Install ros-$ROS_DISTRO-tf2-ros-py "
                "(ros-foxy-tf2-ros on Foxy), or set pose_source to pose, odometry or fixed."
            ) from error
        self._world_frame = settings.world_frame
        self._lookup_error_type = tf2_ros.TransformException
        history = TransformHistory(tf2_ros.Buffer, settings.world_frame, settings.max_pose_gap_s, settings.max_skew_s)
        self._history = history
        # Foxy's TransformListener subscribes within the node's namespace, while broadcasters use the absolute names.
        node.create_subscription(
            TFMessage, "/tf", lambda message: history.add_dynamic_transforms(message.transforms), _QUEUE_DEPTH
        )
        latched_qos = QoSProfile(depth=_QUEUE_DEPTH, durability=QoSDurabilityPolicy.TRANSIENT_LOCAL)
        node.create_subscription(
            TFMessage, "/tf_static", lambda message: history.add_static_transforms(message.transforms), latched_qos
        )

    def get_pose(self, header: Any, may_wait: bool) -> Pose:
        """Return the pose of the frame of `header` in `world_frame`, at its stamp.

        The stamp must not be 0, for which tf2 returns its latest transform.

        Raises:
            MessagePending: The lookup has failed, and `may_wait` is true.
            BadFrame: The lookup has failed and `may_wait` is false, TF has a gap, or the world frame is z-down.
        """
        reject_z_down_frame(self._world_frame)
        try:
            transform = self._history.lookup_transform(header)
        except self._lookup_error_type as error:
            message = f"TF has no pose of {header.frame_id!r} at its message's stamp: {error}"
            raise create_missing_input_error(message, may_wait) from error
        position, rotation = transform.translation, transform.rotation
        xyzw = (rotation.x, rotation.y, rotation.z, rotation.w)
        return Pose.from_quaternion((position.x, position.y, position.z), xyzw)


class GroundInputs:
    """Feeds a `GroundLocator` from the topics of `node`. An optional input is in use once it is remapped or published.

    Attributes:
        locator: The locator.
        uses_fix: Whether `fix` is in use, or has been required from the start.

    Raises:
        UserError: `pose_source` is tf, and tf2_ros is not installed.
    """

    def __init__(self, node: Node, settings: GroundSettings, uses_fix: bool) -> None:
        self._node = node
        self.uses_fix = uses_fix
        uses_tf = settings.pose_source == "tf"
        # TF already has the camera's attitude.
        message_types = {"fix": NavSatFix, "range": Range, **({} if uses_tf else {"gimbal": QuaternionStamped})}
        # A best-effort subscription matches every publisher, and autopilots publish with best effort.
        qos = QoSProfile(depth=_QUEUE_DEPTH, reliability=QoSReliabilityPolicy.BEST_EFFORT)
        self._topics = {
            name: node.create_subscription(message_type, name, partial(self._on_message, name), qos).topic_name
            for name, message_type in message_types.items()
        }
        topics = {"fix": self._topics["fix"]}
        if pose_type := _POSE_MESSAGE_TYPES.get(settings.pose_source):
            topics["pose"] = node.create_subscription(pose_type, settings.pose_source, self._on_pose, qos).topic_name
        self.locator = GroundLocator(settings, topics, TfPoseSource(node, settings).get_pose if uses_tf else None)
        self._handlers = {
            "fix": self.locator.add_fix,
            "range": self.locator.add_range,
            "gimbal": self.locator.add_gimbal,
        }
        for name, topic in self._topics.items():
            if topic != posixpath.join(node.get_namespace(), name):
                self._require_input(name)

    def poll_publishers(self) -> None:
        """Require each input that has a publisher, so that a silent sensor is reported and not ignored."""
        for name, topic in self._topics.items():
            if self._node.count_publishers(topic):
                self._require_input(name)

    def _require_input(self, name: str) -> None:
        if name == "gimbal":
            self.locator.require_gimbal(self._topics[name])
        elif name == "range":
            self.locator.require_range(self._topics[name])
        else:
            self.uses_fix = True

    def _on_pose(self, message: Any) -> None:
        self.locator.add_pose(message)

    def _on_message(self, name: str, message: Any) -> None:
        self._require_input(name)
        self._handlers[name](message)
