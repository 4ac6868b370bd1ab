"""Imports TensorRT and pycuda, and collects TensorRT's log messages.

Throughout this package, the parameter `trt` is the `tensorrt` module and `cuda` is `pycuda.driver`.
"""

from __future__ import annotations

import logging
import re
from collections import deque
from functools import lru_cache
from importlib import import_module
from typing import Any, Callable

from edgeyolo_core.common.dependencies import is_version_at_least
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.reference_backend import select_reference_backend

log = logging.getLogger(__name__)

CPU_FALLBACK_HINT = f"To run on the CPU instead, set the backend to {select_reference_backend()}."
OUT_OF_MEMORY_HINT = "The GPU is out of memory. Close other programs, or use a smaller input_size or model."
# TensorRT 8.5 gives these warnings in builds that succeed. The engine's validation checks their effect.
_ROUTINE_WARNINGS = (
    # ONNX's shapes and slice bounds are INT64.
    "INT64 weights|outside the range of INT32",
    "Tensor DataType is determined at build time",
    # The lines of its report on rounding weights to FP16.
    "converting weights between types|please modify the weights|list of affected weights|weights are affected",
    # The uint8 input and the decoding's indices have no INT8 scale.
    "Missing scale and zero-point",
    # A quantized convolution has no kernel for the output type that TensorRT itself has inferred.
    "_QuantizeLinear .* obeys the requested constraints",
    "Skipping tactic .*verify_output_type",
)
_ROUTINE_WARNING_PATTERN = re.compile("|".join(_ROUTINE_WARNINGS))


def import_tensorrt() -> Any:
    """Import and return `tensorrt`. Raise `UserError` if the import fails or the version is below 8.5."""
    trt = _import_library("tensorrt", "Reinstall TensorRT.")
    if not is_version_at_least(trt.__version__, "8.5"):
        raise UserError(
            f"The TensorRT version is {trt.__version__}, but 8.5 (JetPack 5.1) or later is required. "
            f"{CPU_FALLBACK_HINT}"
        )
    return trt


def import_cuda() -> Any:
    """Import and return `pycuda.driver`. Raise `UserError` with an install hint if the import fails."""
    return _import_library(
        "pycuda.driver", "Run `pip install pycuda`, with CUDA's nvcc on the PATH; on a Jetson, see docs/jetson.md."
    )


def is_out_of_memory(error_text: str) -> bool:
    """Return whether TensorRT's `error_text` reports a failed allocation."""
    return bool(re.search(r"out ?of ?memory", error_text, re.IGNORECASE))


@lru_cache(maxsize=None)
def get_tensorrt_logger(trt: Any) -> Any:
    """Return the process's only `ILogger`. TensorRT keeps the first one that it receives, which must outlive it.

    The logger stores errors for `pop_errors`, forwards warnings to `logging`, and passes all other messages to its
    `listener` callback if one is set.
    """

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self._errors: deque[str] = deque(maxlen=5)
            self.listener: Callable[[str], None] | None = None

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self._errors.append(message)
            elif int(severity) == int(trt.ILogger.Severity.WARNING):
                level = logging.DEBUG if _ROUTINE_WARNING_PATTERN.search(message) else logging.WARNING
                log.log(level, "TensorRT: %s", message)
            elif self.listener:
                self.listener(message)

        def pop_errors(self) -> str:
            """Return and clear the recent error messages. A failed TensorRT call itself returns only None or False."""
            error_text = " ".join(self._errors) or "TensorRT logged no error message."
            self._errors.clear()
            return error_text

    return Logger()


def _import_library(module_name: str, install_hint: str) -> Any:
    try:
        return import_module(module_name)
    except (ImportError, OSError) as error:
        raise UserError(
            f"The TensorRT backend cannot import {module_name}: {error}. {install_hint} {CPU_FALLBACK_HINT}"
        ) from error
