"""The inputs that `survey` reads from a bag, besides the images."""

from __future__ import annotations

from typing import NamedTuple

NO_TOPIC = "none"


class InputType(NamedTuple):
    """The message types of an input, and regular expressions for its topic in order of preference."""

    message_types: tuple[str, ...]
    topic_patterns: tuple[str, ...]
    is_required: bool = False


# The type alone does not identify a gimbal or an altimeter: it may be an IMU's attitude or a forward sonar.
INPUT_TYPES = {
    "camera_info": InputType(("sensor_msgs/msg/CameraInfo",), ("camera_info$", "(?<!image_size)$"), is_required=True),
    "pose": InputType(
        ("geometry_msgs/msg/PoseStamped", "nav_msgs/msg/Odometry"), ("/local_position/pose$", ""), is_required=True
    ),
    "fix": InputType(("sensor_msgs/msg/NavSatFix",), ("/global_position/global$", "")),
    "gimbal": InputType(("geometry_msgs/msg/QuaternionStamped",), ("gimbal",)),
    "range": InputType(("sensor_msgs/msg/Range",), ("^/?range$", "rangefinder|altimeter")),
}


def get_topic_flag(input_name: str) -> str:
    """Return the flag that selects the topic of the input `input_name`, such as --pose-topic."""
    return f"--{input_name.replace('_', '-')}-topic"
