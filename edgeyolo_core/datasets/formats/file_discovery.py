"""Finds a dataset's files, tolerating the case and Unicode normalization differences of Windows and macOS."""

from __future__ import annotations

import os
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Iterator, Sequence

from edgeyolo_core.common.text_io import normalize_unicode
from edgeyolo_core.datasets.formats.raw_annotations import RUN_MARKERS
from edgeyolo_core.datasets.frame_names import CONTACT_SHEET_NAME
from edgeyolo_core.imaging.image_files import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

ALL_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, *UNSUPPORTED_IMAGE_SUFFIXES)
# Bounds the search on Linux, where directories whose names differ only in case or normal form can coexist.
_MAX_CANDIDATES_PER_LEVEL = 8
_CACHED_LISTINGS: ContextVar[dict[str, tuple[list[str], list[str]]]] = ContextVar("cached_listings")


def get_stem(file: str) -> str:
    """Return the name of `file` without its directory and suffix, in Unicode NFC."""
    return normalize_unicode(os.path.splitext(os.path.basename(file))[0])


def fold_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case and Unicode normal form."""
    return normalize_unicode(name).lower()


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted, non-hidden subdirectories of `directory`, or an empty list if it cannot be listed."""
    subdirectory_names, _ = _list_directory(str(directory))
    return [directory / name for name in sorted(subdirectory_names)]


def find_files(directory: Path, suffixes: Sequence[str] = ALL_IMAGE_SUFFIXES, recursive: bool = True) -> list[str]:
    """Return the sorted paths of the files in `directory` whose lowercase names end in one of `suffixes`.

    With `recursive`, subdirectories other than training runs are searched too. The paths are strings, because pathlib
    is too slow for 100,000 files.
    """
    root = str(directory)
    real_root = Path(os.path.realpath(directory))
    suffixes = tuple(suffixes)
    # Ancestors count as visited, because a symbolic link to one would expose all siblings of `directory`.
    visited = set(map(str, (real_root, *real_root.parents)))
    files = []
    # An explicit stack, because os.walk is recursive and follows symbolic link cycles.
    stack = [root]
    while stack:
        parent = stack.pop()
        subdirectory_names, file_names = _list_directory(parent)
        if parent != root and all(marker in file_names for marker in RUN_MARKERS):
            continue
        files += [f"{parent}/{name}" for name in file_names if name.lower().endswith(suffixes)]
        if not recursive:
            break
        subdirectories = [f"{parent}/{name}" for name in sorted(subdirectory_names)]
        for path in sorted(subdirectories, key=os.path.islink):
            if (real_path := os.path.realpath(path)) not in visited:
                visited.add(real_path)
                stack.append(path)
    return sorted(files, key=normalize_unicode)


def resolve_case_insensitive(path: str) -> str:
    """Return the existing path that equals the absolute `path` except for case and Unicode normal form.

    `path` is returned unchanged if it exists, or if the match is missing or ambiguous.
    """
    if os.path.exists(path):
        return path
    candidates = [""]
    for name in path.split("/")[1:]:
        candidates = [
            f"{directory}/{match}"
            for directory in candidates[:_MAX_CANDIDATES_PER_LEVEL]
            for match in _find_matching_names(directory or "/", name)
        ]
    return candidates[0] if len(candidates) == 1 else path


@contextmanager
def cache_directory_listings() -> Iterator[None]:
    """List each directory only once in the block, since the detection of each format searches the same ones."""
    token = _CACHED_LISTINGS.set({})
    try:
        yield
    finally:
        _CACHED_LISTINGS.reset(token)
        _index_directory.cache_clear()


def _find_matching_names(directory: str, name: str) -> list[str]:
    if names_by_key := _index_directory(directory):
        return names_by_key.get(fold_name(name), [])
    # An ancestor of the dataset may have execute permission but no read permission.
    return [name] if os.path.exists(f"{directory}/{name}") else []


@lru_cache(maxsize=None)
def _index_directory(directory: str) -> dict[str, list[str]]:
    """Group the names in `directory` by `fold_name`."""
    names_by_key: dict[str, list[str]] = {}
    with suppress(OSError):
        for name in os.listdir(directory):
            names_by_key.setdefault(fold_name(name), []).append(name)
    return names_by_key


def _list_directory(directory: str) -> tuple[list[str], list[str]]:
    """Return the subdirectory names and file names, without hidden entries and the contact sheet of `label`."""
    listings = _CACHED_LISTINGS.get({})
    if directory not in listings:
        _, subdirectory_names, file_names = next(os.walk(directory), (directory, [], []))
        listings[directory] = (
            [name for name in subdirectory_names if not name.startswith(".") and name != "__MACOSX"],
            [name for name in file_names if not name.startswith(".") and name != CONTACT_SHEET_NAME],
        )
    return listings[directory]
