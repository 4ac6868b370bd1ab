"""Dataset loading, validation and auto-labeling."""
