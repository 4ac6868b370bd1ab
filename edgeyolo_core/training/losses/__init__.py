"""Loss functions and their settings."""
