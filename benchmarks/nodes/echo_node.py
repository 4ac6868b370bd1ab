"""A node that publishes an empty array for each image, to measure the overhead of ROS itself."""

import argparse

from vision_msgs.msg import Detection2DArray

import baseline_node
from edgeyolo_ros.nodes.common.allocator import configure_allocator

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuned", action="store_true", help="Use the malloc settings of the detector node.")
    arguments, ros_arguments = baseline_node.parse_arguments(parser)
    if arguments.tuned:
        configure_allocator()
    baseline_node.run_node(lambda message: Detection2DArray(header=message.header), arguments.jpeg, ros_arguments)
