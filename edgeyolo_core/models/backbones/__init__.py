"""Backbones, which turn an image into a feature map at each stride."""
