"""The detector and locator nodes for an aerial camera: tiled detection, tracking and ground-plane positions."""

from edgeyolo_ros.launch_support.arguments import DRONE
from edgeyolo_ros.launch_support.description import create_description


def generate_launch_description():
    """Return the launch description. `--show-args` lists its arguments."""
    return create_description(DRONE)
