"""Parses TensorRT's log during a build. Version 8.5 has no API for build progress or for a layer's final device."""

from __future__ import annotations

import logging
import re
import threading
import time
from typing import Any, Collection

log = logging.getLogger(__name__)

_LOG_PERIOD_S = 15.0


class BuildProgressMonitor:
    """A context manager that logs the elapsed build time and the number of timed convolutions periodically.

    If the format of TensorRT's messages changes, it logs only the elapsed time.

    Args:
        logger: The result of `get_tensorrt_logger`.
        convolution_names: The names of the graph's Conv nodes.

    Attributes:
        gpu_layer_names: The layers that the log lists as running on the GPU rather than on the DLA.
    """

    def __init__(self, logger: Any, convolution_names: Collection[str]) -> None:
        self._logger = logger
        self._convolution_names = set(convolution_names)
        self._timed_names: set[str] = set()
        self._finished = threading.Event()
        self._logging_thread = threading.Thread(target=self._log_progress_periodically, daemon=True)
        self.gpu_layer_names: set[str] = set()

    def __enter__(self) -> BuildProgressMonitor:
        self._logger.listener = self._parse_message
        self._logging_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.listener = None
        self._finished.set()
        self._logging_thread.join()

    def _parse_message(self, message: str) -> None:
        if "Timing Runner:" in message:
            self._timed_names |= self._convolution_names & split_layer_name(message)
        elif "Calibration completed" in message:
            # Calibration has built an FP32 engine, and the INT8 build times every convolution again.
            self._timed_names = set()
        elif "Layers Running on GPU" in message:
            # Calibration first builds a GPU-only engine, whose layer list must be discarded.
            self.gpu_layer_names = set()
        elif message.startswith("[GpuLayer]") and "Reformat" not in message:
            self.gpu_layer_names |= split_layer_name(message)

    def _log_progress_periodically(self) -> None:
        start_time = time.monotonic()
        while not self._finished.wait(_LOG_PERIOD_S):
            minutes, seconds = divmod(int(time.monotonic() - start_time), 60)
            progress = ""
            if self._timed_names:
                progress = f", {len(self._timed_names)} of {len(self._convolution_names)} convolutions timed"
            log.info("Building the engine: %d:%02d elapsed%s", minutes, seconds, progress)


def split_layer_name(message: str) -> set[str]:
    """Return the names in `message`. Fused layers are written like "a + PWN(PWN(b), c)" or "{ForeignNode[a...b]}"."""
    return set(re.split(r"[\s(),\[\]]+|\.\.\.", message))
