"""Necks, which fuse a backbone's feature maps across strides."""
