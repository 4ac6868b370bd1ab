"""A fake torchvision with the NMS that Ultralytics needs. PyPI's build does not import with a CPU build of torch."""

from . import ops

__all__ = ["ops"]
