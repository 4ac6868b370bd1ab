"""The disk cache of engines and TensorRT timing caches.

A cache file is a one-line JSON header, followed by the binary content. The fields of the keys are hashed into the file
name and stored in the header, so renaming one invalidates every cached engine.
"""

from __future__ import annotations

import hashlib
import json
import logging
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Iterator, NamedTuple

from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.common.file_lock import acquire_file_lock
from edgeyolo_core.common.paths import get_cache_directory

log = logging.getLogger(__name__)

# Increment this when the file format, the build or the validation changes, so that cached engines are rebuilt.
_CACHE_VERSION = 3
_FAILURE_SUFFIX = ".failed"
_LOCK_POLL_PERIOD_S = 0.05


class CacheEntry(NamedTuple):
    """The binary `content` of a cache file, and `notes` from the build that every later start logs."""

    content: bytes
    notes: tuple[str, ...] = ()


def get_engine_cache_directory() -> Path:
    """Return the directory of the cached engines. It may not exist yet."""
    return get_cache_directory() / "engines"


@dataclass(frozen=True)
class _CacheKey:
    """The TensorRT version and the GPU name, on which every cache file depends."""

    tensorrt: str
    gpu: str

    @property
    def path(self) -> Path:
        """The path of this key's cache file."""
        digest = hashlib.sha256(json.dumps([_CACHE_VERSION, asdict(self)]).encode()).hexdigest()[:20]
        return get_engine_cache_directory() / self._format_file_name(digest)

    def store_entry(self, entry: CacheEntry) -> None:
        """Write `entry` to `path` atomically. Raise `UserError` if that fails."""
        write_atomically(self.path, self._serialize_header(entry) + b"\n" + entry.content)

    def load_entry(self) -> CacheEntry | None:
        """Return the cached entry, or None if it is missing, corrupt or for another key, which may crash TensorRT."""
        if not self.path.is_file():
            return None
        header, _, content = self.path.read_bytes().partition(b"\n")
        with suppress(ValueError, KeyError, TypeError):
            entry = CacheEntry(content, tuple(json.loads(header)["notes"]))
            if header == self._serialize_header(entry):
                return entry
        return None

    def _format_file_name(self, digest: str) -> str:
        raise NotImplementedError

    def _serialize_header(self, entry: CacheEntry) -> bytes:
        digest = hashlib.sha256(entry.content).hexdigest()
        header = {"recipe_version": _CACHE_VERSION, **asdict(self), "sha256": digest, "notes": entry.notes}
        return json.dumps(header).encode()


@dataclass(frozen=True)
class TimingKey(_CacheKey):
    """The key of TensorRT's timing cache. All builds use the same one, so each times kernels only for new layers."""

    def _format_file_name(self, digest: str) -> str:
        return f"{digest}.timings"


@dataclass(frozen=True)
class EngineKey(_CacheKey):
    """Everything that a serialized engine depends on.

    Attributes:
        model_sha256: The hash of the model file.
        shape: The NHWC input shape.
        precision: "fp32", "fp16" or "int8".
        on_dla: Whether the engine is for a DLA. The core is selected at load time, so it is not part of the key.
        calibration_sha256: The hash of the calibration images, or "" without calibration.
    """

    model_sha256: str
    shape: tuple[int, ...]
    precision: str
    on_dla: bool
    calibration_sha256: str

    def _format_file_name(self, digest: str) -> str:
        device_suffix = "-dla" if self.on_dla else ""
        return f"{self.shape[2]}x{self.shape[1]}-{self.precision}{device_suffix}-{digest}.engine"


@dataclass(frozen=True)
class FailureKey(EngineKey):
    """The key of a failed validation. The entry's note is the error, which a restart reports without rebuilding."""

    def _format_file_name(self, digest: str) -> str:
        return super()._format_file_name(digest).replace(".engine", _FAILURE_SUFFIX)


def clear_validation_failures() -> None:
    """Delete all cached validation failures, so that those engines are rebuilt at their next use."""
    for path in get_engine_cache_directory().glob(f"*{_FAILURE_SUFFIX}"):
        path.unlink(missing_ok=True)


@contextmanager
def acquire_build_lock(stop: threading.Event) -> Iterator[None]:
    """Hold the cache's exclusive build lock inside a `with` block. The kernel releases it if the process dies.

    One lock covers all engines, because concurrent builds distort each other's kernel timings and may exhaust memory.

    Raises:
        Cancelled: `stop` was set while waiting for the lock.
    """
    with open(get_engine_cache_directory() / ".lock", "a") as lock_file:
        if not acquire_file_lock(lock_file):
            log.info("Waiting for another process, which is building an engine.")
            while not acquire_file_lock(lock_file):
                if stop.is_set():
                    raise Cancelled("Waiting to build the engine")
                time.sleep(_LOCK_POLL_PERIOD_S)
        yield
