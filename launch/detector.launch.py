"""The detector node, with a camera node if `source` is given."""

from edgeyolo_ros.launch_support.arguments import DETECTOR
from edgeyolo_ros.launch_support.description import create_description


def generate_launch_description():
    """Return the launch description. `--show-args` lists its arguments."""
    return create_description(DETECTOR)
