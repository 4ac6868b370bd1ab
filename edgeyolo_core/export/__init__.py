"""Conversion of checkpoints and third-party models to the ONNX model file format."""
