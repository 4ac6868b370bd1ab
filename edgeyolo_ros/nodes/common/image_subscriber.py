"""An image subscription whose transport and reliability QoS adapt to those of the publishers."""

from __future__ import annotations

import re
import threading
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Mapping, Sequence

from rclpy.node import Node
from rclpy.qos import QoSProfile, QoSReliabilityPolicy
from std_msgs.msg import Header

from edgeyolo_core.common.settings import Constraint, Settings, define_setting, require_choice, require_number
from edgeyolo_core.ros_messages.fields import get_stamp_ns, is_ros_name
from edgeyolo_core.streams.video.video_messages import get_header, is_video_message
from edgeyolo_ros.nodes.common.frame_loss import FrameLossCounter
from edgeyolo_ros.nodes.common.image_transports import (
    COLOR_TRANSPORTS,
    TopicSelector,
    describe_missing_package,
    import_message_type,
    list_image_topics,
)
from edgeyolo_ros.nodes.common.outage_monitor import OutageMonitor
from edgeyolo_ros.nodes.common.rclpy_compatibility import unpack_message_info
from edgeyolo_ros.nodes.common.subscription_thread import SubscriptionThread
from edgeyolo_ros.nodes.common.video_receiver import VideoReceiver

PUBLISHER_POLL_PERIOD_S = 0.25
RELIABILITY_POLICIES = {"reliable": QoSReliabilityPolicy.RELIABLE, "best_effort": QoSReliabilityPolicy.BEST_EFFORT}
# The QoS history holds a burst of frames, so that only frames lost by DDS leave gaps in the sequence numbers.
_BURST_HISTORY_DEPTH = 5
# Larger frames get a history depth of 1. rclpy copies every frame under the GIL, even one that is then dropped. For
# these the copy can take longer than the frame period, so a queue would only add latency.
_MAX_QUEUED_FRAME_BYTES = 20_000_000
# A video packet that overflows the history makes the rest of its key frame interval undecodable.
_COMPRESSED_HISTORY_DEPTH = 30
# DDS allows a topic one type in each process, and rclpy destroys a subscription only when no thread waits on it.
_TYPE_CHANGE_DELAY_S = 0.2


def parse_levels(text: str) -> tuple[int, int] | None:
    """Parse `text` of the form BLACK-WHITE into ascending 16-bit levels. Return None for any other text."""
    match = re.fullmatch(r"(\d{1,5})-(\d{1,5})", text)
    if not match:
        return None
    black_level, white_level = map(int, match.groups())
    return (black_level, white_level) if black_level < white_level < 1 << 16 else None


_LEVELS_CONSTRAINT = Constraint(
    "auto or BLACK-WHITE, such as 0-4095",
    lambda value: isinstance(value, str) and (value == "auto" or parse_levels(value) is not None),
)


@dataclass(frozen=True)
class ImageInputSettings(Settings):
    """Parameters of an image subscription."""

    image_topic: str = define_setting(
        "image", Constraint("a topic name", is_ros_name), "Image topic, relative to each namespace in `cameras`."
    )
    image_transport: str = define_setting(
        "auto",
        require_choice("auto", *COLOR_TRANSPORTS),
        "Image transport, which names a subtopic such as image/compressed; auto uses the first that has a publisher.",
    )
    image_reliability: str = define_setting(
        "auto",
        require_choice("auto", *RELIABILITY_POLICIES),
        "Reliability QoS of the image subscription; auto matches the publishers.",
    )
    image_levels: str = define_setting(
        "auto", _LEVELS_CONSTRAINT, "Black and white levels of a 16-bit image; auto computes them for each frame."
    )
    stale_after_s: float = define_setting(
        2.0, require_number(0.1, 86400), "Seconds without a frame after which the input is reported as stale."
    )


class ImageSubscriber:
    """Subscribes to an image topic, and monitors its publishers, outages and lost frames.

    A best-effort subscription matches any publisher but loses large frames, and a reliable one matches only reliable
    publishers. So `image_reliability: auto` starts with best effort, and switches to reliable while all publishers are
    reliable. The old subscription is kept until the new one has delivered a frame, so that the switch loses none.

    Args:
        node: The node that owns the subscription.
        settings: The topic, transport and reliability.
        on_image: Called with each Image or CompressedImage message, or for a video with each `DecodedMessage`.
        topic_prefix: Prepended to `settings.image_topic`.
        enabled: Whether to subscribe immediately.
        subscription_thread: The thread that calls `on_image`. By default the node's executor calls it. A
            video has its own thread.
        transports: The transports to choose from, instead of those of `settings.image_transport`.

    Attributes:
        unresolved_topic: The topic name before remapping.
        publishers: The endpoint info of each publisher of the expected message type.
        reliability: The current reliability, a key of `RELIABILITY_POLICIES`.
        last_frame_time_s: The monotonic time of the last frame, or of the start of the wait for a first frame.
    """

    def __init__(
        self,
        node: Node,
        settings: ImageInputSettings,
        on_image: Callable[[Any], None],
        topic_prefix: str = "",
        enabled: bool = True,
        subscription_thread: SubscriptionThread | None = None,
        transports: Sequence[str] = (),
    ) -> None:
        self._node = node
        self._settings = settings
        self._on_image = on_image
        self._subscription_factory = subscription_thread or node
        self._lock = threading.Lock()
        self.unresolved_topic = topic_prefix + settings.image_topic
        transports = transports or (
            COLOR_TRANSPORTS if settings.image_transport == "auto" else [settings.image_transport]
        )
        self._topic_selector = TopicSelector(node, self.unresolved_topic, transports)
        self._selected_topic = self._topic_selector.selected
        self._earliest_subscription_time_s = 0.0
        self._has_logged_missing_package = False
        self._video_receiver: VideoReceiver | None = None
        self.publishers: list[Any] = []
        self.last_frame_time_s = time.monotonic()
        self.outage_monitor = OutageMonitor(settings.stale_after_s)
        self.frame_loss = FrameLossCounter()
        self.reliability = "best_effort" if settings.image_reliability == "auto" else settings.image_reliability
        self._enabled = enabled
        self._subscriptions: dict[str, Any] = {}
        self._is_best_effort_superseded = False
        self._has_single_frame_history = False
        self._has_large_frames = False
        self._frame_keys_during_switch: deque[Any] = deque(maxlen=_COMPRESSED_HISTORY_DEPTH)
        self.poll_publishers()

    @property
    def topic(self) -> str:
        """The absolute name of the subscribed topic, after remapping and with the transport's suffix."""
        return self._selected_topic.name

    @property
    def enabled(self) -> bool:
        """Whether the topic is subscribed. While disabled there is no subscription, so frames cost no CPU time."""
        return self._enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        if enabled != self._enabled:
            self._enabled = enabled
            self.last_frame_time_s = time.monotonic()
            self.poll_publishers()
            self.outage_monitor.reset_stream()
            self.frame_loss.reset_stream()

    @property
    def is_stale(self) -> bool:
        """Whether no frame has been received for `stale_after_s`."""
        return time.monotonic() - self.last_frame_time_s > self._settings.stale_after_s

    @property
    def has_incompatible_qos(self) -> bool:
        """Whether the subscription is reliable and no publisher is."""
        return self.reliability == "reliable" and not any(map(_is_reliable, self.publishers))

    def poll_publishers(self) -> None:
        """Refresh `publishers` from the ROS graph, and adapt the subscription's transport and QoS.

        Call this every `PUBLISHER_POLL_PERIOD_S`, since only the newest distros have an event for a matched publisher.
        """
        if video_receiver := self._video_receiver:
            video_receiver.raise_if_failed()
        publishers = self._topic_selector.update_selection()
        if not self.publishers:
            # The stale timeout starts when the first publisher appears.
            self.last_frame_time_s = time.monotonic()
        if _get_endpoint_gids(publishers) != _get_endpoint_gids(self.publishers):
            self.frame_loss.reset_stream()
        self.publishers = publishers
        if not publishers:
            self.outage_monitor.record_publisher_loss()
        if self._settings.image_reliability == "auto":
            are_all_reliable = publishers and all(map(_is_reliable, publishers))
            self.reliability = "reliable" if are_all_reliable else "best_effort"
        with self._lock:
            self._update_subscriptions()

    def list_image_topics(self) -> list[str]:
        """Return the image topics that other nodes publish, as candidates when `topic` has no publisher."""
        return list_image_topics(self._node)

    def _update_subscriptions(self) -> None:
        topic = self._topic_selector.selected
        must_unsubscribe = not self._enabled or topic != self._selected_topic
        if topic.name == self._selected_topic.name and topic != self._selected_topic:
            self._earliest_subscription_time_s = time.monotonic() + _TYPE_CHANGE_DELAY_S
        if self._video_receiver and topic != self._selected_topic:
            self._video_receiver.close()
            self._video_receiver = None
        self._selected_topic = topic
        if self._has_large_frames and not self._has_single_frame_history:
            self._has_single_frame_history = True
            must_unsubscribe = True
            self.frame_loss.reset_stream()
        if must_unsubscribe and self._subscriptions and self._video_receiver:
            self._video_receiver.skip_to_key_frame()
        if must_unsubscribe or self.reliability == "best_effort":
            self._destroy_subscription("reliable")
        if must_unsubscribe or self._is_best_effort_superseded:
            self._destroy_subscription("best_effort")
            self._is_best_effort_superseded = False
        may_subscribe = self._enabled and time.monotonic() >= self._earliest_subscription_time_s
        if may_subscribe and self.reliability not in self._subscriptions:
            self._create_subscription()

    def _create_subscription(self) -> None:
        topic = self._selected_topic
        message_type = import_message_type(topic.type_name)
        if message_type is None:
            if not self._has_logged_missing_package:
                self._has_logged_missing_package = True
                self._node.get_logger().error(f"{topic.name} needs {describe_missing_package(topic.type_name)}")
            return
        self._frame_keys_during_switch.clear()
        depth = _BURST_HISTORY_DEPTH if topic.transport == "raw" else _COMPRESSED_HISTORY_DEPTH
        qos = QoSProfile(
            depth=1 if self._has_single_frame_history else depth, reliability=RELIABILITY_POLICIES[self.reliability]
        )
        self._subscriptions[self.reliability] = self._subscription_factory.create_subscription(
            message_type, topic.name, partial(self._on_message, self.reliability), qos
        )

    def _on_message(self, reliability: str, message: Any, message_info: Mapping[str, Any] | None = None) -> None:
        source_timestamp_ns, sequence_number = unpack_message_info(message_info)
        # The header stamp alone does not identify a frame, since some cameras leave it constant.
        header = get_header(message, Header)
        frame_key = (header.stamp, source_timestamp_ns)
        is_video = self._selected_topic.transport != "compressedDepth" and is_video_message(message)
        with self._lock:
            if reliability not in self._subscriptions or not self._accept_frame(reliability, frame_key):
                return
            self.last_frame_time_s = time.monotonic()
            self.outage_monitor.record_frame(self.last_frame_time_s)
            if len(message.data) > _MAX_QUEUED_FRAME_BYTES and not is_video:
                self._has_large_frames = True
            # A reliable stream rarely loses frames, so gaps in its stamps more likely originate in the camera.
            can_count_loss = sequence_number is not None or reliability == "best_effort"
            # Each publisher has its own sequence. Best-effort loss during a switch to reliable is transient.
            if len(self.publishers) == 1 and reliability == self.reliability and can_count_loss:
                self.frame_loss.add_frame(sequence_number, get_stamp_ns(header), self.last_frame_time_s)
            if is_video:
                self._video_receiver = self._video_receiver or VideoReceiver(self.topic, self._on_image)
                self._video_receiver.submit_message(message, header, sequence_number)
                return
        self._on_image(message)

    def _accept_frame(self, reliability: str, frame_key: Any) -> bool:
        """Return False for a duplicate. During a reliability switch, both subscriptions can deliver the same frame."""
        if reliability == "best_effort":
            if "reliable" in self._subscriptions and not self._is_best_effort_superseded:
                self._frame_keys_during_switch.append(frame_key)
            return not self._is_best_effort_superseded
        self._is_best_effort_superseded = "best_effort" in self._subscriptions
        if frame_key in self._frame_keys_during_switch:
            self._frame_keys_during_switch.remove(frame_key)
            return False
        self._frame_keys_during_switch.clear()
        return True

    def _destroy_subscription(self, reliability: str) -> None:
        if reliability in self._subscriptions:
            self._subscription_factory.destroy_subscription(self._subscriptions.pop(reliability))


def _is_reliable(publisher: Any) -> bool:
    return publisher.qos_profile.reliability == QoSReliabilityPolicy.RELIABLE


def _get_endpoint_gids(publishers: list[Any]) -> list[Any]:
    return [publisher.endpoint_gid for publisher in publishers]
