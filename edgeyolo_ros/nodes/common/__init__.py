"""Modules that several nodes use: process runner, parameters, image subscriber and message conversion."""
