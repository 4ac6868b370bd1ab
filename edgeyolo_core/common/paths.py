"""User-supplied paths, and the cache directory."""

from __future__ import annotations

import os
from pathlib import Path


def expand_user_path(text: str) -> Path:
    """Return `text` as a path with a leading ~ expanded, which no shell does in --out=~/a or model:=~/a."""
    # Path.expanduser would raise on a file named ~a.
    return Path(os.path.expanduser(text))


def get_cache_directory() -> Path:
    """Return $EDGEYOLO_CACHE, or else edgeyolo_ros in $XDG_CACHE_HOME or ~/.cache. It may not exist yet."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return expand_user_path(os.environ.get("EDGEYOLO_CACHE") or f"{cache_home}/edgeyolo_ros")
