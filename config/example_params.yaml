# Example file for the launch argument params_file. docs/nodes.md lists every parameter and its default.
# The key /** matches the node in any namespace.
/**:
  ros__parameters:
    classes: [person]
    score_threshold: 0.4
    max_rate_hz: 15
