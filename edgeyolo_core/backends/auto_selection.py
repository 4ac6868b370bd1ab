"""Selects the fastest CPU backend. That depends on the processor and the model, so it is benchmarked and cached."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import platform
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from edgeyolo_core.backends.base import Backend
from edgeyolo_core.backends.onnxruntime_backend import OnnxRuntimeBackend, count_available_cores
from edgeyolo_core.backends.openvino_backend import OpenVinoBackend
from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.common.child_process import run_in_child_process
from edgeyolo_core.common.detector_settings import BackendSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import get_cache_directory
from edgeyolo_core.imaging.letterbox import compute_adaptive_input_wh
from edgeyolo_core.model_file.format import ModelFile

log = logging.getLogger(__name__)

CPU_BACKENDS: dict[str, type[Backend]] = {"openvino": OpenVinoBackend, "onnxruntime": OnnxRuntimeBackend}

# Existing caches hold their benchmark results under this name.
_CACHE_SUBDIRECTORY = "races"
_TIME_BUDGET_S = 1.0
_MIN_ROUNDS = 3
_MAX_ROUNDS = 20


def select_fastest_cpu_backend(model: ModelFile, backend_names: list[str], threads: int, stop: threading.Event) -> str:
    """Return the one of `backend_names` with the lowest latency on `model`, from the cache if it has a result.

    Each backend is timed with `threads` CPU threads.

    Raises:
        UserError: None of the backends can run `model`.
        Cancelled: `stop` was set during the benchmark.
    """
    cache_path = _compute_cache_path(model, backend_names, threads)
    with suppress(OSError, ValueError):
        cached_name = cache_path.read_text()
        if cached_name in backend_names:
            return cached_name

    # A child process keeps the slower library out of this process's memory.
    arguments = {"model_path": model.path, "backend_names": backend_names, "threads": threads}
    latencies_s: dict[str, float] = run_in_child_process("The backend benchmark", benchmark_backends, arguments, stop)
    fastest_name = min(latencies_s, key=lambda name: latencies_s[name])
    summary = ", ".join(f"{name} at {latency_s * 1000:.1f} ms" for name, latency_s in latencies_s.items())
    log.info("Benchmarked %s; selected %s", summary, fastest_name)
    # With a read-only cache, the next start repeats the benchmark.
    with suppress(UserError, OSError):
        write_atomically(cache_path, fastest_name.encode())
    return fastest_name


def benchmark_backends(model_path: Path, backend_names: list[str], threads: int) -> dict[str, float]:
    """Return the minimum latency in seconds of each of `backend_names`, on `model_path` with `threads` CPU threads.

    The input is 16:9. A backend that fails is logged and omitted.

    Raises:
        UserError: Every backend failed.
    """
    model = ModelFile.read(model_path)
    width, height = model.fixed_wh or compute_adaptive_input_wh((16, 9), model.info.default_wh, model.info.stride)
    images = np.random.randint(0, 256, (1, height, width, 3), dtype=np.uint8)
    backends = {}
    error_messages = []
    for name in backend_names:
        try:
            backend = CPU_BACKENDS[name](model, BackendSettings(threads=threads), threading.Event())
            backend.infer(images)
            backends[name] = backend
        except UserError as error:
            error_messages.append(str(error))
    if not backends:
        raise UserError(" ".join(dict.fromkeys(error_messages)))
    for message in error_messages:
        log.warning("%s", message)
    return _measure_min_latencies_s(backends, images)


def _compute_cache_path(model: ModelFile, backend_names: list[str], threads: int) -> Path:
    # The modification time detects a library upgrade without importing the library.
    library_mtimes = [os.stat(str(getattr(find_spec(name), "origin", ""))).st_mtime for name in backend_names]
    key = json.dumps([model.sha256, backend_names, library_mtimes, threads, platform.node(), count_available_cores()])
    return get_cache_directory() / _CACHE_SUBDIRECTORY / hashlib.sha256(key.encode()).hexdigest()[:20]


def _measure_min_latencies_s(backends: dict[str, Backend], images: np.ndarray) -> dict[str, float]:
    """Time `backends` alternately, so that other load affects them equally.

    Unlike `measure_median_ms`, this stops after `_MAX_ROUNDS`, because it delays startup. It returns the minimum,
    which is less sensitive to the load of other nodes that start at the same time.
    """
    samples_s: dict[str, list[float]] = {name: [] for name in backends}
    for round_index in range(_MAX_ROUNDS):
        elapsed_s = sum(map(sum, samples_s.values()))
        if round_index >= _MIN_ROUNDS and elapsed_s > _TIME_BUDGET_S:
            break
        for name, backend in backends.items():
            start_time = time.perf_counter()
            backend.infer(images)
            samples_s[name].append(time.perf_counter() - start_time)
    return {name: min(samples) for name, samples in samples_s.items()}
