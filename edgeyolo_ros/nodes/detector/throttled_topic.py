"""Throttles an image topic whose publish calls block on a low-bandwidth link."""

from __future__ import annotations

import time

from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import QoSProfile

from edgeyolo_ros.nodes.common.image_subscriber import RELIABILITY_POLICIES

# A publish call that blocks for longer than this is considered blocked by the link.
_BLOCKED_THRESHOLD_S = 0.05
# The fraction of the time for which a throttled topic may occupy the link.
_THROTTLED_DUTY_CYCLE = 0.05


def create_image_publisher(node: Node, message_type: type, topic: str, reliability: str) -> Publisher:
    """Return a publisher of `node` on `topic` that keeps only the newest image."""
    return node.create_publisher(
        message_type, topic, QoSProfile(depth=1, reliability=RELIABILITY_POLICIES[reliability])
    )


class ThrottledTopic:
    """The state of the topic `name`, which pauses when it saturates a link that `detections` and other topics need.

    Attributes:
        name: The absolute topic name after remapping.
        reliability: Its QoS, a key of `RELIABILITY_POLICIES`.
    """

    def __init__(self, node: Node, message_type: type, name: str, reliability: str = "reliable") -> None:
        # The annotator process publishes the images. This publisher only resolves the name, counts the subscribers,
        # and advertises the topic to RViz.
        self._publisher = create_image_publisher(node, message_type, name, reliability)
        self.name: str = self._publisher.topic_name
        self.message_type = message_type
        self.reliability = reliability
        self._resume_time_s = 0.0
        self._last_blocked_s = 0.0

    def has_subscribers(self) -> bool:
        """Return whether DDS has matched at least one subscription to the topic."""
        return self._publisher.get_subscription_count() > 0

    def is_throttled(self) -> bool:
        """Return whether the topic has a subscriber but is paused."""
        return time.monotonic() < self._resume_time_s and self.has_subscribers()

    def should_publish(self) -> bool:
        """Return whether the topic has a subscriber and is not paused."""
        return time.monotonic() >= self._resume_time_s and self.has_subscribers()

    def record_blocked_time(self, blocked_s: float) -> None:
        """Record that a publish call blocked for `blocked_s` seconds, and pause after two slow calls in a row."""
        # A single slow call can be caused by CPU contention.
        if min(blocked_s, self._last_blocked_s) > _BLOCKED_THRESHOLD_S:
            self._resume_time_s = time.monotonic() + blocked_s / _THROTTLED_DUTY_CYCLE - blocked_s
        self._last_blocked_s = blocked_s

    def describe_throttling(self, hint: str) -> str:
        """Return the last send time and the resulting period for the diagnostics, ending with `hint`."""
        return (
            f"An image on {self.name} took {self._last_blocked_s:.2f} s to send, so one is sent every "
            f"{self._last_blocked_s / _THROTTLED_DUTY_CYCLE:.0f} s. Over a low-bandwidth link, {hint}."
        )
