"""Reuse of freed CPU memory between training steps."""

from __future__ import annotations

import ctypes
from contextlib import contextmanager
from typing import Iterator

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The maximum that glibc accepts. Its automatic thresholds also converge to this value, and to twice it for trimming.
_MAX_MMAP_THRESHOLD_BYTES = 32 * 2**20
_MAX_TRIM_THRESHOLD_BYTES = 2**31 - 1


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process until the context exits.

    By default glibc returns the activations' memory to the kernel after each step, and the next step page-faults on it.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_TRIM_THRESHOLD_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD_BYTES)
        libc.malloc_trim(0)
