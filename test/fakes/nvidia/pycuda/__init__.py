"""A fake of the `pycuda` package. Importing it also registers the fake CUDA driver library with ctypes."""

import ctypes

from . import libcuda

VERSION_TEXT = "2022.2.2"

# ctypes caches loaded libraries as attributes of the loader.
setattr(ctypes.pydll, "libcuda.so.1", libcuda.Library())
