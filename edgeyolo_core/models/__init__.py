"""The PyTorch detection networks and their checkpoints."""
