"""Controls when glibc's allocator returns freed memory to the kernel."""

from __future__ import annotations

import ctypes
import gc
import platform

# The mallopt parameter numbers from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def configure_allocator() -> None:
    """Make glibc retain freed frame buffers for reuse. Has no effect with another C library.

    By default glibc returns each frame's memory to the kernel, and page faults then triple the cost of the next frame.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        # Large enough for all 4K frames in the pipeline to be freed at once.
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        # With one arena per thread, the memory freed after loading the model could not be reused for frames.
        libc.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Return freed pages to the kernel. Call this after unloading a model, since `configure_allocator` retains them."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
