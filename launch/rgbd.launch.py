"""The detector and locator nodes for an RGB-D camera: tracking, and 3D positions from registered depth."""

from edgeyolo_ros.launch_support.arguments import RGBD
from edgeyolo_ros.launch_support.description import create_description


def generate_launch_description():
    """Return the launch description. `--show-args` lists its arguments."""
    return create_description(RGBD)
