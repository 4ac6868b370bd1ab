"""Live sources: network streams, GStreamer pipelines, CSI cameras and webcams."""
