# Detector parameters for drone.launch.py. Launch arguments and params_file override them.
# docs/nodes.md lists every parameter.
/**:
  ros__parameters:
    # For a model that was not trained for tiles. A 1920x1080 frame then needs up to nine inferences.
    # Setting tile overrides both sizes, and tile: 0 disables tiling.
    fallback_tile: 640
    # Otherwise a van that is classified as a car in one tile and as a truck in the next is reported twice.
    agnostic_nms: true
    track: true
    # Limits the bandwidth of detections/image/compressed for a radio link.
    jpeg_rate_hz: 2.0
    jpeg_long_side: 640
