"""A fake of the CUDA driver's graph API, with the C prototypes of cuda.h so that ctypes really converts the arguments.

Values of FAKE_FAULT:
    A function's name: That function fails.
    "old driver": cuGraphInstantiateWithFlags is missing.
    "capture": Every stream capture is invalidated.
    "stale graph": A replay skips the upload.
"""

import ctypes
import itertools
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_ulonglong, c_void_p

from . import driver

INVALID_VALUE = 1
INVALID_CONTEXT = 201
ILLEGAL_STATE = 401
CAPTURE_INVALIDATED = 901
_ERROR_NAMES = {
    INVALID_VALUE: b"CUDA_ERROR_INVALID_VALUE",
    CAPTURE_INVALIDATED: b"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
}

graphs = {}
executables = {}
launches = []
# Wider than 32 bits, so that a handle that is truncated to a C int is invalid.
_handles = itertools.count(1 << 44)
_functions = {}


def _export_c_function(*argument_types):
    def register_function(function):
        def call_checked(*arguments):
            if not driver.has_current_context():
                return INVALID_CONTEXT
            driver.require_context()
            if os.environ.get("FAKE_FAULT") == function.__name__:
                return INVALID_VALUE
            try:
                return function(*arguments) or 0
            except KeyError:
                return INVALID_VALUE

        # A pointer without `argtypes`, like a function of a loaded library. The callback must outlive it.
        callback = CFUNCTYPE(c_int, *argument_types)(call_checked)
        _functions[function.__name__] = ctypes.cast(callback, ctypes.pythonapi._FuncPtr), callback

    return register_function


@_export_c_function(c_void_p, c_int)
def cuStreamBeginCapture_v2(handle, mode):
    stream = driver.streams[handle]
    if stream.captured is not None:
        return ILLEGAL_STATE
    stream.captured = []


@_export_c_function(c_void_p, POINTER(c_void_p))
def cuStreamEndCapture(handle, graph):
    stream = driver.streams[handle]
    operations = stream.captured
    stream.captured = None
    if os.environ.get("FAKE_FAULT") == "capture":
        return CAPTURE_INVALIDATED
    graph[0] = next(_handles)
    graphs[graph[0]] = operations[1:] if os.environ.get("FAKE_FAULT") == "stale graph" else operations


@_export_c_function(POINTER(c_void_p), c_void_p, c_ulonglong)
def cuGraphInstantiateWithFlags(executable, graph, flags):
    executable[0] = next(_handles)
    executables[executable[0]] = graphs[graph]


@_export_c_function(c_void_p, c_void_p)
def cuGraphLaunch(executable, handle):
    for operation in executables[executable]:
        driver.streams[handle].submit_write(*operation)
    launches.append(executable)


@_export_c_function(c_void_p)
def cuGraphDestroy(graph):
    del graphs[graph]


@_export_c_function(c_void_p)
def cuGraphExecDestroy(executable):
    del executables[executable]


@_export_c_function(c_int, POINTER(c_char_p))
def cuGetErrorName(status, name):
    name[0] = _ERROR_NAMES[status]


class Library:
    def __getattr__(self, name):
        if name not in _functions or (os.environ.get("FAKE_FAULT") == "old driver" and "WithFlags" in name):
            raise AttributeError(f"libcuda.so.1: undefined symbol: {name}")
        return _functions[name][0]
