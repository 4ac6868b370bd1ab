"""The threaded pipeline stages and their queues."""
