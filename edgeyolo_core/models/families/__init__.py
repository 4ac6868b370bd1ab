"""The network specifications, one module for each family."""
