"""TensorRT 8.5 to 11 through pycuda: engine build, validation, cache and execution."""
