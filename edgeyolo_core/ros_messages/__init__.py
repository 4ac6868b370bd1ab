"""CDR serialization and message fields, without ROS."""
