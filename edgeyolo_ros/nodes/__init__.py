"""The ROS 2 nodes: detector, locator and camera."""
