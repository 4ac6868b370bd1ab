std_msgs/Header header
ObjectHypothesisWithPose[] results
BoundingBox2D bbox
string id
