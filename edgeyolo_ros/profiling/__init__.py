"""Latency and throughput measurement of a model, for `edgeyolo bench`."""
