"""A camera whose frames the detector receives on an image topic."""

from __future__ import annotations

import time
from typing import Any, Callable

from rclpy.node import Node

from edgeyolo_ros.nodes.common.dds_profile import format_frame_loss_hint
from edgeyolo_ros.nodes.common.diagnostics_publisher import ERROR, WARN
from edgeyolo_ros.nodes.common.image_subscriber import PUBLISHER_POLL_PERIOD_S, ImageInputSettings, ImageSubscriber
from edgeyolo_ros.nodes.common.runner import create_steady_timer
from edgeyolo_ros.nodes.common.subscription_thread import SubscriptionThread


class TopicInput:
    """Subscribes to `settings.image_topic` under `topic_prefix` while `enabled`, and diagnoses that subscription.

    `subscription_thread` calls `on_frame` with each message.
    """

    def __init__(
        self,
        node: Node,
        settings: ImageInputSettings,
        subscription_thread: SubscriptionThread,
        topic_prefix: str,
        on_frame: Callable[[Any], None],
    ) -> None:
        self._subscriber = ImageSubscriber(
            node, settings, on_frame, topic_prefix, enabled=False, subscription_thread=subscription_thread
        )
        create_steady_timer(node, PUBLISHER_POLL_PERIOD_S, self._subscriber.poll_publishers)

    @property
    def topic(self) -> str:
        """The resolved image topic."""
        return self._subscriber.topic

    @property
    def name(self) -> str:
        """The input's name in log messages."""
        return self.topic

    @property
    def enabled(self) -> bool:
        """Whether the topic is subscribed. It is false initially."""
        return self._subscriber.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self._subscriber.enabled = enabled

    def describe_connection(self) -> str:
        """Return the log message for the end of a problem."""
        return f"Subscribed to {self.topic} ({self._subscriber.reliability})."

    def get_diagnostic_values(self) -> dict[str, object]:
        """Return the subscription's entries for /diagnostics."""
        subscriber = self._subscriber
        return {
            "topic": subscriber.topic,
            "publishers": len(subscriber.publishers),
            "reliability": subscriber.reliability,
            "lost": subscriber.frame_loss.lost_count,
            "outages": subscriber.outage_monitor.outage_count,
            "last_outage": subscriber.outage_monitor.describe_last_outage(time.monotonic()),
        }

    def find_problem(self, has_recent_frames: bool) -> tuple[bytes, str, str] | None:
        """Return the diagnostic level, state and advice of the first problem that the subscription has, if any."""
        subscriber = self._subscriber
        if not subscriber.publishers and not has_recent_frames:
            return WARN, "no publisher", self._describe_missing_publisher()
        if subscriber.has_incompatible_qos and not has_recent_frames:
            return ERROR, "incompatible QoS", f"{subscriber.topic} is best effort. Set image_reliability to auto."
        if subscriber.is_stale:
            return WARN, "stale input", self._describe_stale_input()
        if loss := subscriber.frame_loss.get_recent_loss(time.monotonic()):
            lost_count, published_count = loss
            summary = f"{lost_count} of the last {published_count} frames on {subscriber.topic} were not received."
            return WARN, "frames lost", f"{summary} {format_frame_loss_hint()}"
        return None

    def _describe_missing_publisher(self) -> str:
        subscriber = self._subscriber
        if gap_s := subscriber.outage_monitor.get_time_since_frame_s(time.monotonic()):
            return (
                f"{subscriber.topic} has lost its publisher, and no frame has been received for {gap_s:.0f} s. The "
                "camera node has exited, or the network link to it is down."
            )
        image_topics = ", ".join(subscriber.list_image_topics()) or "none"
        return (
            f"{subscriber.topic} has 0 publishers. Remap `{subscriber.unresolved_topic}`; image topics seen: "
            f"{image_topics}."
        )

    def _describe_stale_input(self) -> str:
        subscriber = self._subscriber
        now_s = time.monotonic()
        advice = (
            f"{subscriber.topic} has a publisher, but no frame has been received for "
            f"{now_s - subscriber.last_frame_time_s:.0f} s. Check the camera and the network link to it."
        )
        has_received_frame = subscriber.outage_monitor.get_time_since_frame_s(now_s) != 0
        if not has_received_frame:
            advice += f" DDS may be losing every frame. {format_frame_loss_hint()}"
            # The shared-memory port of a killed process can keep passing the health check of Fast DDS 2.14. Publishers
            # then keep writing to it, and the next process with that port number receives nothing until they restart.
            advice += " If this node replaces one that crashed or was killed, restart the camera."
        return advice
