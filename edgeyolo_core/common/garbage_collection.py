"""Suspension of the cyclic garbage collector."""

from __future__ import annotations

import gc
from contextlib import contextmanager
from typing import Iterator


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the collector while millions of records without reference cycles are created, which it would rescan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
