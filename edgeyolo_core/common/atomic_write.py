"""Atomic writes of files and directories, and write errors that name the path and the fix."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterator

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import get_cache_directory
from edgeyolo_core.common.temporary_directory import create_locked_directory, remove_stale_directories

_CACHE_HINT = "Set EDGEYOLO_CACHE to a writable directory with free space."
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(UserError):
    """Writing `path` failed with the `OSError` `error`."""

    def __init__(self, path: Path, error: OSError) -> None:
        self.path = path
        self.error = error
        if get_cache_directory() in path.parents:
            hint = _CACHE_HINT
        elif str(path) == tempfile.tempdir:
            hint = "Set TMPDIR to a directory with free space."
        elif error.errno in _NO_SPACE_ERRNOS:
            hint = "Free disk space, or write elsewhere."
        else:
            hint = "Write elsewhere."
        super().__init__(f"Cannot write {path}: {error.strerror}. {hint}")


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert any `OSError` in the block, which must only write `path`, to a `WriteError`.

    The `OSError` of a failed `write` call has no file name.
    """
    try:
        yield
    except OSError as error:
        raise WriteError(path, error) from error


@contextmanager
def replace_atomically(path: Path, fsync: bool = True) -> Iterator[Path]:
    """Yield a temporary file path that is renamed to `path` if the block raises no exception.

    Args:
        path: The file to create or replace. A symlink is followed.
        fsync: Flush to disk, which takes milliseconds. Without it, the file may not survive a power loss.

    Raises:
        UserError: `path` is a directory or a device, or cannot be written.
    """
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a directory or a device. Give the name of a file to write.")
    # For a symlink this is the link's name, not the target's, because OpenCV selects the format by the suffix.
    with _stage_output(path, path.name, fsync) as temporary_path:
        yield temporary_path


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for the block to create as a directory, which is renamed to `path` on success.

    Both paths have the same final component.

    Raises:
        UserError: `path` exists and is not an empty directory, or cannot be written.
    """
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} exists already, and is never overwritten. Give a new directory.")
    with _stage_output(path, path.resolve().name) as temporary_path:
        yield temporary_path


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new directory in `parent` (default: TMPDIR), and remove it on exit. A `WriteError` names `parent`."""
    parent = parent or Path(tempfile.gettempdir())
    with _create_staging_directory(parent, reported_path=parent) as directory:
        yield directory


def write_atomically(path: Path, content: bytes, fsync: bool = True) -> None:
    """Write `content` to `path`. See `replace_atomically` for `fsync` and the exceptions."""
    with replace_atomically(path, fsync) as temporary_path, translate_write_errors(path):
        temporary_path.write_bytes(content)


def check_writable(path: Path) -> None:
    """Raise `UserError` if the file `path` cannot be written, to fail before long work. Create no directory."""
    if path.is_dir():
        raise UserError(f"{path} is a directory. Give the name of a file to write.")
    with translate_write_errors(path):
        existing_ancestor = next(parent for parent in path.resolve().parents if parent.exists())
        tempfile.TemporaryFile(dir=existing_ancestor).close()


def check_cache_writable(path: Path, size_bytes: int = 0) -> None:
    """Create the directory of the cache file `path`, and remove stale temporary directories from it.

    Raises:
        UserError: The directory is not writable, or has less than `size_bytes` free.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"Cannot write to the cache, {path.parent}: {error.strerror}. {_CACHE_HINT}") from error
    remove_stale_directories(path.parent)
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < size_bytes:
        raise UserError(
            f"The cache, {path.parent}, has {free_bytes / 1e6:.1f} MB free, and {size_bytes / 1e6:.1f} MB are needed. "
            f"{_CACHE_HINT}"
        )


@contextmanager
def _stage_output(path: Path, name: str, fsync: bool = True) -> Iterator[Path]:
    """Yield `name` in a temporary directory beside `path`, and then rename it to `path`."""
    # A symlink's target is replaced, not the link.
    target = path.resolve()
    with _create_staging_directory(target.parent, reported_path=path) as directory:
        temporary_path = directory / name
        yield temporary_path
        with translate_write_errors(path):
            if fsync:
                # Otherwise the rename can reach the disk before the content, and a power loss leaves a corrupt file.
                for entry in (*temporary_path.rglob("*"), temporary_path):
                    _fsync_path(entry)
            temporary_path.replace(target)
            if fsync:
                # Otherwise successive renames can reach the disk out of order.
                with suppress(PermissionError):
                    _fsync_path(target.parent)


@contextmanager
def _create_staging_directory(parent: Path, reported_path: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`. Write errors name `reported_path` instead of its random name."""
    with ExitStack() as stack:
        with translate_write_errors(reported_path):
            # If `parent` is a file, the next call gives the clearer error.
            with suppress(FileExistsError):
                parent.mkdir(parents=True)
            directory = stack.enter_context(create_locked_directory(parent))
        try:
            yield directory
        except WriteError as write_error:
            if directory in write_error.path.parents:
                raise WriteError(reported_path, write_error.error) from write_error
            raise
        except OSError as error:
            # Any other errno may come from a read.
            if error.errno in _NO_SPACE_ERRNOS:
                raise WriteError(reported_path, error) from error
            raise


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems do not support fsync on a directory.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
