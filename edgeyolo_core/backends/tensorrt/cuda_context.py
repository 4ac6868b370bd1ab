"""The CUDA context, which any thread makes current for the duration of a `with` block.

pycuda's context stack is per thread. An object that is freed outside such a block leaks, and a context that is still
current when its thread ends aborts the process.
"""

from __future__ import annotations

import traceback
from functools import lru_cache
from types import TracebackType
from typing import Any, NoReturn

from edgeyolo_core.backends.tensorrt.bindings import CPU_FALLBACK_HINT, OUT_OF_MEMORY_HINT
from edgeyolo_core.common.errors import UserError


class CudaContext:
    """The first GPU's primary context, which TensorRT's CUDA runtime uses too. Blocks may be nested.

    A pycuda error that leaves a block is raised as `UserError`.
    """

    def __init__(self, cuda: Any) -> None:
        self.cuda = cuda
        try:
            cuda.init()
            device = cuda.Device(0)
            self._context = device.retain_primary_context()
        except cuda.Error as error:
            self._raise_user_error(error)
        self.gpu_name = "{} (sm_{}{})".format(device.name(), *device.compute_capability())

    def __enter__(self) -> None:
        self._context.push()

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if trace is not None:
            # The traceback's local variables would carry CUDA objects out of the block.
            traceback.clear_frames(trace)
        self._context.pop()
        if isinstance(error, self.cuda.Error):
            self._raise_user_error(error)

    def _raise_user_error(self, error: BaseException) -> NoReturn:
        is_out_of_memory = isinstance(error, self.cuda.MemoryError)
        hint = OUT_OF_MEMORY_HINT if is_out_of_memory else f"Check the GPU and its driver. {CPU_FALLBACK_HINT}"
        raise UserError(f"CUDA failed: {error}. {hint}") from error


@lru_cache(maxsize=None)
def get_cuda_context(cuda: Any) -> CudaContext:
    """Return the process's context. `cuda` is `pycuda.driver`, which detaches a context when it is collected."""
    return CudaContext(cuda)
