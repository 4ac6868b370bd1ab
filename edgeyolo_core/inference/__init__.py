"""`Detector` and its parts: NMS, tiling and batching."""
