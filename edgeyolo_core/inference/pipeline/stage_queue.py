"""The queue between two pipeline stages."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from typing import Generic, Iterator, TypeVar

T = TypeVar("T")


class StageQueue(Generic[T]):
    """A multi-producer, single-consumer queue with a capacity of one item per camera.

    When a camera's slot is full, `put` replaces its item if `drop_oldest`, and blocks otherwise.

    Plain locks serve as binary semaphores, because a frame crosses three queues and `threading.Condition` runs a dozen
    Python functions at each.
    """

    def __init__(self, drop_oldest: bool) -> None:
        self._drop_oldest = drop_oldest
        self._items: dict[int, T] = {}
        self._is_closed = False
        self._mutex = threading.Lock()
        # Released, under the mutex, when an item arrives or the queue closes.
        self._item_available = threading.Lock()
        # Acquired by `put`, and released under the mutex when that camera's item is consumed.
        self._slot_available: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def has_item(self, camera: int) -> bool:
        """Return whether an item of `camera` is queued."""
        return camera in self._items

    def wait_for_item(self, timeout_s: float | None = None) -> bool:
        """Block until an item is queued, the queue closes or `timeout_s` elapses. Return whether an item is queued.

        It removes nothing. Only the consumer thread may call it.
        """
        deadline = time.monotonic() + timeout_s if timeout_s else 0.0
        while not (self._items or self._is_closed):
            if timeout_s is None:
                self._item_available.acquire()
            elif timeout_s > 0 and self._item_available.acquire(timeout=timeout_s):
                timeout_s = deadline - time.monotonic()
            else:
                break
        return bool(self._items)

    def put(self, camera: int, item: T) -> list[T]:
        """Enqueue `item` for `camera`. Return the dropped items: any that it replaced, or itself after `close`."""
        if not self._drop_oldest:
            self._slot_available[camera].acquire()
        with self._mutex:
            if self._is_closed:
                self._release_waiters()
                return [item]
            dropped = [self._items[camera]] if camera in self._items else []
            self._items[camera] = item
            if self._item_available.locked():
                self._item_available.release()
        return dropped

    def close(self, discard: bool = False) -> None:
        """Reject further items and wake all waiters. Queued items are still yielded, unless `discard` is set."""
        with self._mutex:
            self._is_closed = True
            if discard:
                self._items = {}
            self._release_waiters()

    def __iter__(self) -> Iterator[list[T]]:
        """Yield all queued items as soon as there is one, so that no camera waits for another and none is starved."""
        while True:
            with self._mutex:
                items, self._items = self._items, {}
                is_closed = self._is_closed
                if not (self._drop_oldest or is_closed):
                    for camera in items:
                        self._slot_available[camera].release()
            if items:
                yield list(items.values())
            elif is_closed:
                return
            else:
                self._item_available.acquire()

    def _release_waiters(self) -> None:
        """Wake one waiter on each semaphore. A producer that wakes in a closed queue calls this again for the next."""
        for semaphore in (self._item_available, *self._slot_available.values()):
            if semaphore.locked():
                semaphore.release()
