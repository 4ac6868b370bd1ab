"""Finds the topic and message type with which an image is published, among image_transport's subtopics."""

from __future__ import annotations

import importlib
import os
import posixpath
from functools import lru_cache
from typing import Any, NamedTuple, Sequence

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image

from edgeyolo_ros.nodes.common.rclpy_compatibility import resolve_topic_name

# In order of preference.
COLOR_TRANSPORTS = ("raw", "compressed", "ffmpeg", "foxglove")
DEPTH_TRANSPORTS = ("raw", "compressedDepth")
_IMAGE_TYPE = "sensor_msgs/msg/Image"
_COMPRESSED_IMAGE_TYPE = "sensor_msgs/msg/CompressedImage"
_DEFAULT_TYPES = {
    "raw": _IMAGE_TYPE,
    "compressed": _COMPRESSED_IMAGE_TYPE,
    "compressedDepth": _COMPRESSED_IMAGE_TYPE,
    "ffmpeg": "ffmpeg_image_transport_msgs/msg/FFMPEGPacket",
    "foxglove": "foxglove_msgs/msg/CompressedVideo",
}


class ImageTopic(NamedTuple):
    """An absolute topic name, the name of its message type, and its transport."""

    name: str
    type_name: str
    transport: str


class TopicSelector:
    """Selects the first of `transports` on which `node` sees a publisher of the image topic `name`.

    A transport other than raw matches its subtopic, or else `name` itself, since Isaac ROS's encoder has no subtopic.

    Attributes:
        selected: The selected topic. It is kept while no transport has a publisher.
    """

    def __init__(self, node: Node, name: str, transports: Sequence[str]) -> None:
        self._node = node
        base_topic = resolve_topic_name(node, name, Image)
        self._candidates = [(_resolve_subtopic(node, name, base_topic, item), item) for item in transports]
        if transports[-1] != "raw":
            self._candidates.append((base_topic, transports[-1]))
        self.selected = ImageTopic(self._candidates[0][0], _DEFAULT_TYPES[transports[0]], transports[0])
        self._previous_match: ImageTopic | None = None

    def update_selection(self) -> list[Any]:
        """Update `selected` from the ROS graph, and return the endpoint info of each of its publishers."""
        match, publishers = self._find_published_topic()
        # A publisher's topics are discovered one by one, so the first one that is seen may not be the preferred one.
        if match and match == self._previous_match:
            self.selected = match
        self._previous_match = match
        return publishers if match == self.selected else self._list_publishers(self.selected)

    def _find_published_topic(self) -> tuple[ImageTopic | None, list[Any]]:
        uninstalled_match = None
        for topic, transport in self._candidates:
            endpoints = self._node.get_publishers_info_by_topic(topic)
            for type_name in sorted({endpoint.topic_type for endpoint in endpoints}):
                if not _is_transport_type(transport, type_name):
                    continue
                match = ImageTopic(topic, type_name, transport)
                if import_message_type(type_name):
                    return match, [endpoint for endpoint in endpoints if endpoint.topic_type == type_name]
                uninstalled_match = uninstalled_match or match
        return uninstalled_match, []

    def _list_publishers(self, topic: ImageTopic) -> list[Any]:
        endpoints = self._node.get_publishers_info_by_topic(topic.name) if import_message_type(topic.type_name) else []
        return [endpoint for endpoint in endpoints if endpoint.topic_type == topic.type_name]


@lru_cache(maxsize=64)
def import_message_type(type_name: str) -> Any:
    """Return the class of `type_name`, or None if its package is not installed."""
    # A publisher supplies `type_name`, so it must not select the module to import.
    if type_name not in _DEFAULT_TYPES.values():
        return None
    package, _, name = type_name.split("/")
    try:
        return getattr(importlib.import_module(f"{package}.msg"), name)
    except (ImportError, AttributeError):
        return None


def describe_missing_package(type_name: str) -> str:
    """Return the package that defines `type_name`, and the command that installs it."""
    package = type_name.partition("/")[0]
    debian_package = f"ros-{os.environ.get('ROS_DISTRO', '$ROS_DISTRO')}-{package.replace('_', '-')}"
    return f"the ROS package {package}, which is not installed: sudo apt install {debian_package}"


def list_image_topics(node: Node) -> list[str]:
    """Return the image and video topics that nodes other than `node` publish, with any package that one needs."""
    own_topics = dict(node.get_publisher_names_and_types_by_node(node.get_name(), node.get_namespace()))
    return [
        topic if import_message_type(type_name) else f"{topic} (needs {describe_missing_package(type_name)})"
        for topic, type_names in node.get_topic_names_and_types()
        for type_name in [name for name in type_names if name in _DEFAULT_TYPES.values()][:1]
        if topic not in own_topics and node.count_publishers(topic)
    ]


def _is_transport_type(transport: str, type_name: str) -> bool:
    if transport in DEPTH_TRANSPORTS:
        return type_name == _DEFAULT_TYPES[transport]
    # DepthAI's driver publishes FFMPEGPacket on the subtopic `compressed`.
    return type_name != _IMAGE_TYPE and type_name in _DEFAULT_TYPES.values()


def _resolve_subtopic(node: Node, name: str, base_topic: str, transport: str) -> str:
    """Return the topic of `transport`. As in image_transport, remapping `image` also remaps `image/compressed`."""
    if transport == "raw":
        return base_topic
    subtopic = resolve_topic_name(node, f"{name}/{transport}", CompressedImage)
    if subtopic != posixpath.join(node.get_namespace(), name, transport):
        return subtopic
    return base_topic if base_topic.endswith(f"/{transport}") else f"{base_topic}/{transport}"
