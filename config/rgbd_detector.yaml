# Detector parameters for rgbd.launch.py. Launch arguments and params_file override them.
# docs/nodes.md lists every parameter.
/**:
  ros__parameters:
    track: true
