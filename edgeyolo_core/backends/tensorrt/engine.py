"""One loaded engine, with its device buffers and a pool of pinned host buffers."""

from __future__ import annotations

import hashlib
import logging
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import cv2
import numpy as np

from edgeyolo_core.backends.buffer_pool import Lease
from edgeyolo_core.backends.tensorrt.bindings import OUT_OF_MEMORY_HINT, get_tensorrt_logger, is_out_of_memory
from edgeyolo_core.backends.tensorrt.cuda_context import CudaContext
from edgeyolo_core.backends.tensorrt.cuda_graph import CudaGraph
from edgeyolo_core.common.detector_settings import NO_DLA
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.model_file.format import INPUT_NAME, OUTPUT_NAME

log = logging.getLogger(__name__)

# A camera's pipeline has one frame being letterboxed, one waiting, one queued and one running. A batch is assembled
# just before it is queued, so it needs only the last two.
_SINGLE_IMAGE_SLOT_COUNT = 4
_BATCH_SLOT_COUNT = 2
# CU_STREAM_NON_BLOCKING: another library's work on the default stream neither delays ours nor invalidates a capture.
_NON_BLOCKING_STREAM = 1


class EngineLoadError(UserError):
    """A cached engine is missing or corrupt, or TensorRT rejects it. Rebuilding the engine fixes this."""


class Slot:
    """The pinned input and output of one batch. A leased input can outlive its engine, so a slot frees itself."""

    def __init__(self, context: CudaContext, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> None:
        self._context = context
        cuda = context.cuda
        self.graph: CudaGraph | None = None
        self.images = cuda.pagelocked_empty(input_shape, np.uint8)
        self.candidates = cuda.pagelocked_empty(output_shape, np.float32)
        # Waiting on this event sleeps, whereas waiting on the stream would busy-wait for the entire inference.
        self.done_event = cuda.Event(cuda.event_flags.BLOCKING_SYNC | cuda.event_flags.DISABLE_TIMING)

    def __del__(self) -> None:
        with self._context:
            self.images = self.candidates = self.done_event = None


class Engine:
    """A deserialized engine, run on the calling thread. The caller serializes all methods except `lease_input`.

    The device buffers are bound once, so every slot's CUDA graph records the same execution context state. For that
    reason a Jetson also copies its input and output, although it could map host memory.

    Args:
        trt: The `tensorrt` module.
        context: The process's CUDA context.
        serialized: The engine's bytes.
        dla_core: The DLA core to run on, or `NO_DLA` for the GPU.

    Raises:
        EngineLoadError: TensorRT rejects `serialized`.
        UserError: The GPU is out of memory, or another CUDA call fails.
    """

    def __init__(self, trt: Any, context: CudaContext, serialized: bytes, dla_core: int = NO_DLA) -> None:
        self.context = context
        self._cuda = context.cuda
        self._logger = get_tensorrt_logger(trt)
        self._runtime: Any = None
        self._engine: Any = None
        self.execution_context: Any = None
        self.stream: Any = None
        self._device_buffers: dict[str, Any] = {}
        self._slots: list[Slot] = []
        self._idle_slots: deque[Slot] = deque()
        # Used when callers hold all other slots. `lease_input` never returns these, which bounds their number.
        self._staging_slots: deque[Slot] = deque()
        self._expected_digests: list[bytes] = []
        # A DLA's work cannot be captured.
        self.uses_graphs = dla_core == NO_DLA
        try:
            with context:
                self._deserialize_and_bind(trt, serialized, dla_core)
        except BaseException:
            self.close()
            raise

    def lease_input(self) -> np.ndarray | None:
        """Return a pinned input array that `begin_inference` does not have to copy, or None if all are leased."""
        return _lease_slot_input(self._idle_slots)

    def infer(self, images: np.ndarray) -> np.ndarray:
        """Run the engine on `images` and wait for the candidates."""
        return self.finish_inference(self.begin_inference(images))

    def begin_inference(self, images: np.ndarray) -> Lease[Slot]:
        """Enqueue the upload, inference and download of `images`. Return the lease to pass to `finish_inference`."""
        with self.context:
            lease: Any = images.base
            if not (isinstance(lease, Lease) and lease.pool is self._idle_slots):
                pinned_input = self._lease_staging_input()
                np.copyto(pinned_input, images)
                lease = pinned_input.base
            slot = lease.buffer
            if self.uses_graphs:
                slot.graph.launch()
            else:
                self._enqueue_batch(slot)
            slot.done_event.record(self.stream)
        return lease

    def finish_inference(self, lease: Lease[Slot]) -> np.ndarray:
        """Wait for the batch of `lease`, and return a copy of its candidates."""
        with self.context:
            lease.buffer.done_event.synchronize()
        return lease.buffer.candidates.copy()

    def enqueue_upload(self, slot: Slot) -> None:
        """Enqueue the host-to-device copy of `slot.images`. The CUDA context must be current."""
        self._cuda.memcpy_htod_async(self._device_buffers[INPUT_NAME], slot.images, self.stream)

    def enqueue_inference(self) -> None:
        """Enqueue the engine's layers without a CUDA graph. The CUDA context must be current."""
        self._check_status(self.execution_context.execute_async_v3(self.stream.handle), "run the engine")

    def enqueue_download(self, slot: Slot) -> None:
        """Enqueue the device-to-host copy into `slot.candidates`. The CUDA context must be current."""
        self._cuda.memcpy_dtoh_async(slot.candidates, self._device_buffers[OUTPUT_NAME], self.stream)

    def close(self) -> None:
        """Wait for the stream, then free the engine. A leased input stays allocated until it is dropped."""
        # After a fault on the GPU every call fails, and the first failure has been raised already.
        with self.context:
            with suppress(self._cuda.Error, UserError):
                if self.stream is not None:
                    self.stream.synchronize()
                for graph in filter(None, [slot.graph for slot in self._slots]):
                    graph.close()
            # Dropping an object frees it, and each must be freed before the object that created it.
            self.execution_context = None
            self._engine = None
            self._runtime = None
            self._device_buffers.clear()
            # New pools, so that a slot that is still leased returns to an unreferenced one and is freed.
            self._slots = []
            self._idle_slots = deque()
            self._staging_slots = deque()
            self.stream = None

    def _deserialize_and_bind(self, trt: Any, serialized: bytes, dla_core: int) -> None:
        self._runtime = trt.Runtime(self._logger)
        if dla_core != NO_DLA:
            self._runtime.DLA_core = dla_core
        self._engine = self._runtime.deserialize_cuda_engine(serialized)
        if self._engine is None:
            error_text = self._logger.pop_errors()
            if is_out_of_memory(error_text):
                # Not an EngineLoadError: the engine is valid, and a rebuild would need even more memory.
                raise UserError(f"TensorRT cannot load the engine: {error_text} {OUT_OF_MEMORY_HINT}")
            raise EngineLoadError(f"TensorRT cannot load the engine: {error_text}")
        self.execution_context = self._engine.create_execution_context()
        self._check_status(self.execution_context is not None, "create an execution context")
        self.stream = self._cuda.Stream(_NON_BLOCKING_STREAM)
        self._shapes = {name: tuple(self._engine.get_tensor_shape(name)) for name in (INPUT_NAME, OUTPUT_NAME)}
        for name, dtype in ((INPUT_NAME, np.uint8), (OUTPUT_NAME, np.float32)):
            size_bytes = int(np.prod(self._shapes[name])) * np.dtype(dtype).itemsize
            self._device_buffers[name] = self._cuda.mem_alloc(size_bytes)
            self._check_status(
                self.execution_context.set_tensor_address(name, int(self._device_buffers[name])), f"bind {name}"
            )
        slot_count = _SINGLE_IMAGE_SLOT_COUNT if self._shapes[INPUT_NAME][0] == 1 else _BATCH_SLOT_COUNT
        self._idle_slots.extend(self._create_slots(slot_count))

    def _lease_staging_input(self) -> np.ndarray:
        """Return a pinned input array from any idle slot, and create a slot if there is none."""
        pinned_input = self.lease_input()
        while pinned_input is None:
            if not self._staging_slots:
                self._staging_slots.extend(self._create_slots(1))
            pinned_input = _lease_slot_input(self._staging_slots)
        return pinned_input

    def _create_slots(self, count: int) -> list[Slot]:
        slots = [Slot(self.context, self._shapes[INPUT_NAME], self._shapes[OUTPUT_NAME]) for _ in range(count)]
        self._slots += slots
        if self.uses_graphs and (failure_reason := self._capture_graphs(slots)):
            self.uses_graphs = False
            log.warning("The engine is enqueued layer by layer, which takes more CPU time. %s", failure_reason)
        return slots

    def _capture_graphs(self, slots: list[Slot]) -> str:
        """Capture a graph for each of `slots` and validate its replay on two inputs. Return "" or the error message."""
        probes = [_create_probe_image(self._shapes[INPUT_NAME][1:], seed) for seed in (0, 1)]
        # These runs also let TensorRT finish its deferred initialization, which cannot be captured.
        expected = self._expected_digests or [self._run_probe(slots[0], probe) for probe in probes]
        self._expected_digests = expected
        if expected[0] == expected[1]:
            return "A CUDA graph cannot be validated, because the model gives the same output for both test images."
        try:
            for slot in slots:
                slot.graph = CudaGraph(self.stream.handle, partial(self._enqueue_batch, slot))
            for slot in slots:
                actual = [self._run_probe(slot, probe) for probe in probes]
                if actual != expected:
                    return "The CUDA graph's output differs from that of a direct enqueue."
        except (UserError, self._cuda.Error) as error:
            # CUDA's runtime keeps the error, and TensorRT may report it at the next enqueue.
            with suppress(UserError):
                self.enqueue_inference()
            self._logger.pop_errors()
            return str(error)
        return ""

    def _run_probe(self, slot: Slot, image: np.ndarray) -> bytes:
        """Run `image` through `slot`, and return the SHA-256 digest of the output."""
        slot.images[:] = image
        slot.candidates[:] = np.nan
        if slot.graph:
            slot.graph.launch()
        else:
            self._enqueue_batch(slot)
        self.stream.synchronize()
        return hashlib.sha256(slot.candidates).digest()

    def _enqueue_batch(self, slot: Slot) -> None:
        self.enqueue_upload(slot)
        self.enqueue_inference()
        self.enqueue_download(slot)

    def _check_status(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            error_text = self._logger.pop_errors()
            hint = f" {OUT_OF_MEMORY_HINT}" if is_out_of_memory(error_text) else ""
            raise UserError(f"TensorRT could not {action}: {error_text}{hint}")


def _lease_slot_input(pool: deque[Slot]) -> np.ndarray | None:
    try:
        slot = pool.pop()
    except IndexError:
        return None
    return np.asarray(Lease(slot.images, slot, pool))


def _create_probe_image(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Return a grid of randomly colored blocks. Pixel noise would average to the same gray for every seed."""
    blocks = np.random.RandomState(seed).randint(0, 2, (16, 16, 3), dtype=np.uint8) * np.uint8(255)
    return cv2.resize(blocks, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST)
