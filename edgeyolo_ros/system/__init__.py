"""Jetson detection, library probes and the health checks of `edgeyolo doctor`."""
