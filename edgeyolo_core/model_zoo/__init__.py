"""Named pretrained models: their registry and download."""
