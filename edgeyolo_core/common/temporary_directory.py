"""Hidden temporary directories that are locked while in use.

An unlocked one is stale: its process was killed or lost power, and a later run removes it.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Iterator

from edgeyolo_core.common.file_lock import acquire_file_lock

_PREFIX = ".edgeyolo-"
_SUFFIX = ".partial"


@contextmanager
def create_locked_directory(parent: Path) -> Iterator[Path]:
    """Yield a new locked directory in `parent`, and remove it on exit."""
    _remove_stale_directories_once(parent)
    with ExitStack() as stack:
        while True:
            directory = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, parent))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            # Until it is locked, another process may remove it as stale.
            with suppress(FileNotFoundError):
                lock_file = stack.enter_context(_open_lock_file(directory))
                # On a file system without locks, no other process can lock and remove it either.
                with suppress(OSError):
                    acquire_file_lock(lock_file, blocking=True)
                if _is_still_linked(lock_file):
                    break
        yield directory


def remove_stale_directories(parent: Path) -> None:
    """Remove the directories of `create_locked_directory` in `parent` that no process has locked."""
    for directory in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        if directory.is_symlink():
            continue
        # It may belong to another user, or be removed concurrently.
        with suppress(OSError), _open_lock_file(directory) as lock_file:
            if acquire_file_lock(lock_file) and _is_still_linked(lock_file):
                shutil.rmtree(directory)


# Writing many files into one directory must not list it each time.
_remove_stale_directories_once = lru_cache(maxsize=None)(remove_stale_directories)


def _open_lock_file(directory: Path) -> IO[bytes]:
    """Open a file to lock, since NFS does not share a lock on a directory. Its name collides with no output."""
    path = directory / directory.name
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600))


def _is_still_linked(lock_file: IO[bytes]) -> bool:
    """Return whether its path still refers to `lock_file`. A lock on an unlinked file excludes no other process."""
    return os.path.samestat(os.fstat(lock_file.fileno()), os.stat(lock_file.name))
