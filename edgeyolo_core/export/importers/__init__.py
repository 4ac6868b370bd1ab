"""Importers for third-party detection models. None needs torch."""
