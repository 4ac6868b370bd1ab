"""Fakes of TensorRT, pycuda and the CUDA driver whose engine takes no time and returns a recorded output."""

from __future__ import annotations

import ctypes
import sys
from contextlib import contextmanager
from importlib.util import spec_from_file_location
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, Iterator
from unittest.mock import patch

import numpy as np

from edgeyolo_core.backends.tensorrt.cuda_graph import DRIVER_LIBRARY
from edgeyolo_core.backends.tensorrt.engine_cache import CacheEntry, EngineKey


def _return_true(*_: object) -> bool:
    return True


class _Device:
    """A discrete GPU. The only operation that it executes is the download."""

    def __init__(self, output: np.ndarray) -> None:
        self._output = output
        self._images = output
        self._captured: list[Callable[[], None]] | None = None
        self._graphs: list[list[Callable[[], None]]] = [[]]

    def enqueue_upload(self, _: object, images: np.ndarray, __: object) -> None:
        self._run_or_capture(lambda: setattr(self, "_images", images))

    def enqueue_download(self, candidates: np.ndarray, *_: object) -> None:
        def copy_output() -> None:
            np.copyto(candidates, self._output)
            # A graph is used only if the output depends on the input. The last row scores below the threshold.
            candidates[0, -1, :3] = self._images[0, 0, 0]

        self._run_or_capture(copy_output)

    def cuStreamBeginCapture_v2(self, *_: object) -> None:
        self._captured = []
        self._graphs.append(self._captured)

    def cuStreamEndCapture(self, *_: object) -> None:
        self._captured = None

    def cuGraphInstantiateWithFlags(self, executable: Any, *_: object) -> None:
        executable._obj.value = len(self._graphs) - 1

    def cuGraphLaunch(self, executable: ctypes.c_void_p, _: object) -> None:
        for operation in self._graphs[executable.value or 0]:
            operation()

    def cuGraphExecDestroy(self, _: object) -> None:
        pass

    def _run_or_capture(self, operation: Callable[[], None]) -> None:
        if self._captured is None:
            operation()
        else:
            self._captured.append(operation)


@contextmanager
def use_null_gpu(input_shape: tuple[int, ...], output: np.ndarray) -> Iterator[None]:
    """Inside the block, the TensorRT backend loads an engine from `input_shape` to `output` without a build."""
    device = _Device(output)
    shapes = {"images": input_shape, "candidates": output.shape}
    execution_context = SimpleNamespace(set_tensor_address=_return_true, execute_async_v3=_return_true)
    engine = SimpleNamespace(
        get_tensor_shape=shapes.get,
        create_execution_context=lambda: execution_context,
    )
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda _: engine)
    trt = _create_module("tensorrt", __version__="8.5.2.2", ILogger=object, Runtime=lambda _: runtime)
    gpu = SimpleNamespace(
        name=lambda: "Null",
        compute_capability=lambda: (7, 2),
        retain_primary_context=lambda: SimpleNamespace(push=_return_true, pop=_return_true),
    )
    cuda = _create_module(
        "pycuda.driver",
        Error=OSError,
        MemoryError=MemoryError,
        event_flags=SimpleNamespace(BLOCKING_SYNC=1, DISABLE_TIMING=2),
        init=_return_true,
        Device=lambda _: gpu,
        Stream=lambda *_: SimpleNamespace(handle=1, synchronize=_return_true),
        Event=lambda *_: SimpleNamespace(record=_return_true, synchronize=_return_true),
        mem_alloc=lambda _: 1,
        pagelocked_empty=np.zeros,
        memcpy_htod_async=device.enqueue_upload,
        memcpy_dtoh_async=device.enqueue_download,
    )
    patch_modules = patch.dict(sys.modules, {"tensorrt": trt, "pycuda.driver": cuda})
    # ctypes caches loaded libraries as attributes of the loader.
    patch_driver = patch.dict(vars(ctypes.pydll), {DRIVER_LIBRARY: device})
    patch_engine_cache = patch.object(EngineKey, "load_entry", return_value=CacheEntry(b""))
    with patch_modules, patch_driver, patch_engine_cache:
        yield


def _create_module(name: str, **attributes: object) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=spec_from_file_location(name, __file__))
    return module
