"""Data augmentation and batch loading."""
