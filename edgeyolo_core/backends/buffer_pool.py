"""Reusable input buffers. A leased array returns to its pool when it and all of its views have been dropped."""

from __future__ import annotations

from collections import deque
from typing import Any, Generic, TypeVar

import numpy as np

Buffer = TypeVar("Buffer")

# Enough for the frames of several cameras that are released together. Older buffers are freed.
_MAX_IDLE_BUFFERS = 8


class Lease(Generic[Buffer]):
    """The `base` of a leased array. `buffer` owns the memory of `array`, and returns to `pool` on finalization."""

    __slots__ = ("__array_interface__", "buffer", "pool")

    def __init__(self, array: np.ndarray, buffer: Buffer, pool: deque[Buffer]) -> None:
        self.buffer = buffer
        self.pool = pool
        self.__array_interface__: dict[str, Any] = array.__array_interface__

    def __del__(self) -> None:
        self.pool.append(self.buffer)


class BufferPool:
    """Leases uint8 arrays of any shape, on any thread. A new array would cost a page fault for every 4 KiB."""

    def __init__(self) -> None:
        self._idle_arrays: deque[np.ndarray] = deque(maxlen=_MAX_IDLE_BUFFERS)

    def lease_array(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an uninitialized uint8 array of `shape`, reusing an idle one if possible."""
        array = self._pop_idle_or_allocate(shape)
        return np.asarray(Lease(array, array, self._idle_arrays))

    def _pop_idle_or_allocate(self, shape: tuple[int, ...]) -> np.ndarray:
        for _ in range(len(self._idle_arrays)):
            try:
                array = self._idle_arrays.pop()
            except IndexError:  # Another thread took the last one.
                break
            if array.shape == shape:
                return array
            self._idle_arrays.appendleft(array)
        return np.empty(shape, np.uint8)
