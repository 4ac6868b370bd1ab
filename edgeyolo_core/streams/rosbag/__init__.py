"""Read ROS 1 and ROS 2 bags, and write ROS 2 bags, without ROS."""
