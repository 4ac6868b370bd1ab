"""Video file decoders: PyAV, and OpenCV where PyAV is not installed."""
