"""Modules that the verbs, the nodes and the launch files share. None needs ROS."""
