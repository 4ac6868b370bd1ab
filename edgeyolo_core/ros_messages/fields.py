"""ROS timestamps and topic names, for both bags and nodes."""

from __future__ import annotations

import posixpath
import re
from typing import Any


def get_stamp_ns(header: Any) -> int:
    """Return the stamp of `header`, a std_msgs/Header, in nanoseconds."""
    return header.stamp.sec * 10**9 + header.stamp.nanosec


def is_ros_name(value: Any) -> bool:
    """Return whether `value` is a valid relative or absolute ROS name, without `~` or substitutions."""
    return isinstance(value, str) and bool(re.fullmatch(r"/?(?!\d)\w+(/(?!\d)\w+)*", value, re.ASCII))


def strip_transport_suffix(image_topic: str) -> str:
    """Return `image_topic` without image_transport's final `/compressed`, `/ffmpeg` or `/foxglove`."""
    parent_topic, name = posixpath.split(image_topic)
    return parent_topic if name in ("compressed", "ffmpeg", "foxglove") and parent_topic else image_topic


def is_rectified_topic(image_topic: str) -> bool:
    """Return whether `image_topic` has image_proc's or ZED's name for a rectified image, such as image_rect_color."""
    topic = strip_transport_suffix(image_topic)
    return posixpath.basename(topic).split("_")[:2] == ["image", "rect"] or topic.endswith("/rect/image")


def get_image_size_topic(detections_topic: str) -> str:
    """Return the topic that carries the size of the images to which the boxes on `detections_topic` refer."""
    return f"{detections_topic}/image_size"
