# Locator parameters for rgbd.launch.py. Launch arguments and locator_params_file override them.
# See docs/positions.md.
/**:
  ros__parameters:
    mode: depth
    max_skew_s: 0.05
