"""3D and geographic positions of detections, from a depth image or a ground plane."""
