"""Masks that exclude regions of a camera's frames: their formats, and their scaling to a frame."""
