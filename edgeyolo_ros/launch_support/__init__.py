"""The implementation of the launch files."""
