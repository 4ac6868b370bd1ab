"""CUDA graphs through the driver's C API, since pycuda has none. Every call needs a current context."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_ulonglong, c_void_p
from typing import Callable

from edgeyolo_core.common.errors import UserError

DRIVER_LIBRARY = "libcuda.so.1"
# CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: other threads may allocate and run their own engines during a capture.
_THREAD_LOCAL_MODE = 1


class CudaDriverError(UserError):
    """A driver function is missing, or returned an error code."""


class CudaGraph:
    """The work that `enqueue` puts on a stream, recorded once and replayed with a single call.

    Raises `CudaDriverError` if the driver rejects the capture. The stream remains usable.
    """

    def __init__(self, stream_handle: int, enqueue: Callable[[], None]) -> None:
        self._stream = c_void_p(stream_handle)
        self._executable = c_void_p()
        graph = c_void_p()
        _call_driver("cuStreamBeginCapture_v2", self._stream, _THREAD_LOCAL_MODE)
        try:
            try:
                enqueue()
            finally:
                _call_driver("cuStreamEndCapture", self._stream, byref(graph))
            # CUDA 11.4, which JetPack 5 has, is the first version with this function.
            _call_driver("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_ulonglong(0))
        finally:
            if graph:
                _call_driver("cuGraphDestroy", graph)

    def launch(self) -> None:
        """Queue the recorded work on the stream that it was captured from."""
        _call_driver("cuGraphLaunch", self._executable, self._stream)

    def close(self) -> None:
        """Destroy the executable graph. The stream must be idle."""
        executable = self._executable
        self._executable = c_void_p()
        _call_driver("cuGraphExecDestroy", executable)


def _call_driver(function_name: str, *arguments: object) -> None:
    # `pydll` holds the GIL. None of these calls waits for the GPU, and regaining the GIL can take milliseconds.
    driver = ctypes.pydll[DRIVER_LIBRARY]
    function = getattr(driver, function_name, None)
    if function is None:
        raise CudaDriverError(f"The CUDA driver has no {function_name}.")
    if status := function(*arguments):
        name_pointer = c_char_p()
        driver.cuGetErrorName(status, byref(name_pointer))
        error_name = (name_pointer.value or b"unknown error").decode()
        raise CudaDriverError(f"CUDA failed: {function_name} returned {status} ({error_name}).")
