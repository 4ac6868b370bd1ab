"""The locator node."""
