"""Pixel encodings, image files, lazy decoding and letterboxing."""
