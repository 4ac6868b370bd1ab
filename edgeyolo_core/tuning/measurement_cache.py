"""The measurements of a search on disk, from which an interrupted search resumes."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeyolo_core.common.atomic_write import check_cache_writable, write_atomically
from edgeyolo_core.common.paths import get_cache_directory
from edgeyolo_core.datasets.dataset import Dataset
from edgeyolo_core.model_file.format import ModelFile

# Increment this when a change alters measured values, so that cached ones are not used.
_CACHE_VERSION = 1


class MeasurementCache:
    """One file per measurement, in a directory for the content of `model` and of `dataset`.

    A measurement has a `name`, such as "timing", and a JSON-serializable `key` with all else that it depends on.

    Raises:
        UserError: The cache directory is not writable.
    """

    def __init__(self, model: ModelFile, dataset: Dataset) -> None:
        digest = _compute_digest([_CACHE_VERSION, model.sha256, _compute_dataset_digest(dataset)])
        self._directory = get_cache_directory() / "tuning" / digest
        check_cache_writable(self.get_path("", ""))

    def get_path(self, name: str, key: Any, suffix: str = ".json") -> Path:
        """Return the path of the file with `suffix` for `name` and `key`. It may not exist."""
        return self._directory / f"{name}-{_compute_digest(key)}{suffix}"

    def load_value(self, name: str, key: Any) -> Any:
        """Return the value that is stored for `name` and `key`, or None if it is missing or corrupt."""
        with suppress(OSError, ValueError):
            return json.loads(self.get_path(name, key).read_bytes())
        return None

    def store_value(self, name: str, key: Any, value: Any) -> None:
        """Store the JSON-serializable `value` for `name` and `key`."""
        write_atomically(self.get_path(name, key), json.dumps(value).encode())

    def delete_values(self, name: str) -> None:
        """Delete the values of `name` for all keys."""
        for path in self._directory.glob(f"{name}-*.json"):
            path.unlink(missing_ok=True)


def _compute_digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]


def _compute_dataset_digest(dataset: Dataset) -> str:
    """Hash the classes and labels, and each image's path, file size and modification time."""
    digest = hashlib.sha256(json.dumps([dataset.classes, list(dataset.splits)]).encode())
    for split in dataset.splits.values():
        for array in (split.files, split.box_offsets, split.xyxy, split.class_id, split.ignored):
            digest.update(array.tobytes())
        for status in map(os.stat, split.files):
            digest.update(f"{status.st_size} {status.st_mtime_ns},".encode())
    return digest.hexdigest()
