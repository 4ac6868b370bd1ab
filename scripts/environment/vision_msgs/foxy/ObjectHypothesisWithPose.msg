string id
float64 score
geometry_msgs/PoseWithCovariance pose
