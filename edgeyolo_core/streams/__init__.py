"""Frame sources and sinks: image files, videos, webcams and bags."""
