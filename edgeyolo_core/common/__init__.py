"""Errors, settings, paths, atomic writes, YAML and child processes. Importing them needs neither NumPy nor ONNX."""
