"""Advisory file locks, which the kernel releases when their process ends."""

from __future__ import annotations

import fcntl
from typing import IO


def acquire_file_lock(file: IO[bytes] | IO[str] | int, *, blocking: bool = False) -> bool:
    """Take an exclusive lock on `file`, an open file or a descriptor, until it is closed.

    Returns:
        Whether the lock was acquired. It is false only if another holder exists and `blocking` is false.

    Raises:
        OSError: The file system does not support locks.
    """
    try:
        fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
