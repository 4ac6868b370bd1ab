"""The self-describing ONNX model file: its format, safe loading, class names and intermediate outputs."""
