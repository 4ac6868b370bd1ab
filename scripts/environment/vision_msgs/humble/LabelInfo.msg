std_msgs/Header header
VisionClass[] class_map
float32 threshold
