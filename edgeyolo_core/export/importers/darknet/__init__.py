"""Conversion of a Darknet cfg file and its weights to ONNX."""
