"""The TensorRT backend: loads or builds the engine for each input shape, and runs it on the calling thread."""

from __future__ import annotations

import atexit
import logging
import threading
import weakref
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from typing import Callable

import numpy as np

from edgeyolo_core.backends.base import Backend, InferenceFunction
from edgeyolo_core.backends.tensorrt.bindings import import_cuda, import_tensorrt
from edgeyolo_core.backends.tensorrt.cuda_context import get_cuda_context
from edgeyolo_core.backends.tensorrt.dla import validate_dla_core
from edgeyolo_core.backends.tensorrt.engine import Engine, EngineLoadError
from edgeyolo_core.backends.tensorrt.engine_cache import EngineKey, FailureKey, TimingKey, acquire_build_lock
from edgeyolo_core.backends.tensorrt.int8_calibrator import CalibrationSet
from edgeyolo_core.backends.tensorrt.profiling import EngineProfile, profile_engine
from edgeyolo_core.common.atomic_write import check_cache_writable
from edgeyolo_core.common.child_process import run_in_child_process
from edgeyolo_core.common.detector_settings import NO_DLA
from edgeyolo_core.common.errors import UserError

log = logging.getLogger(__name__)


class TensorRtBackend(Backend):
    """Runs a model file on the first NVIDIA GPU or on a DLA core, with one cached engine per input shape."""

    display_name = "TensorRT"
    requires_static_shapes = True
    is_asynchronous = True

    def allocate_input(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a pinned input array if the engine for `shape` is loaded and has an idle one, else a pageable one."""
        engine = self._engines.get(shape)
        pinned_input = engine.lease_input() if engine else None
        return super().allocate_input(shape) if pinned_input is None else pinned_input

    def begin_inference(self, images: np.ndarray) -> Callable[[], np.ndarray]:
        """Enqueue `images` on the GPU. Call the returned function exactly once to wait for the candidates."""
        if self._model.fixed_batch not in (None, len(images)):
            return super().begin_inference(images)
        shape = images.shape
        with self._lock:
            self._get_or_load_network(shape)
            engine = self._engines[shape]
            # A list, so that `finish_inference` releases the slot even if the caller keeps the function.
            leases = [engine.begin_inference(images)]

        def finish_inference() -> np.ndarray:
            with self._lock:
                self._raise_if_closed()
                return engine.finish_inference(leases.pop())

        return finish_inference

    def profile_inference(self, images: np.ndarray, duration_s: float) -> EngineProfile:
        """Time the copies and the layers of the engine for `images`, for about `duration_s` seconds."""
        self.preload_shape(images.shape)
        # A second instance, because a profiler cannot be detached from an execution context.
        engine, _ = self._deserialize_cached_engine(self._create_engine_key(images.shape))
        with closing(engine):
            return profile_engine(self._trt, engine, images, duration_s)

    def close(self) -> None:
        """Wait for a running inference, then free all engines and their GPU memory."""
        super().close()
        self._close_engines()

    def _resolve_precision_for_fp32_model(self) -> str:
        settings = self._settings
        if settings.precision == "auto":
            return "int8" if settings.calibration_images else "fp16"
        if settings.precision == "int8" and not settings.calibration_images:
            message = "precision is int8, so set calibration_images to a directory of images."
            if settings.dla_core == NO_DLA:
                message += f" Or run `{self._int8_export_command}`."
            raise UserError(message)
        if settings.precision == "fp32" and settings.dla_core != NO_DLA:
            raise UserError(
                "precision is fp32, but the DLA runs only fp16 and int8. Set precision to auto, or dla_core to -1."
            )
        return settings.precision

    def _initialize_device(self) -> str:
        self._trt = import_tensorrt()
        cuda = import_cuda()
        self._calibration = self._load_calibration_set()
        self._context = get_cuda_context(cuda)
        self._engines: dict[tuple[int, ...], Engine] = {}
        self._open_engines = ExitStack()
        # Also runs if the backend is garbage-collected without being closed.
        self._close_engines = weakref.finalize(self, self._open_engines.close)
        self._close_engines.atexit = False
        atexit.register(_close_at_exit, weakref.ref(self), self._stop)
        description = f"{self._trt.__version__}, {self._context.gpu_name}"
        dla_core = self._settings.dla_core
        if dla_core == NO_DLA:
            return description
        with self._context:
            validate_dla_core(self._trt, dla_core)
        return f"{description}, DLA core {dla_core}"

    def _load_calibration_set(self) -> CalibrationSet | None:
        model = self._model
        if model.precision == "int8" and self._settings.dla_core != NO_DLA:
            raise UserError(
                f"{model.path} is already quantized, which the DLA does not support. Use the original fp32 model, "
                "with calibration_images set to a directory of images."
            )
        if not self._settings.calibration_images:
            return None
        if model.precision != "fp32":
            raise UserError(
                f"calibration_images is set, but {model.path} is in {model.precision}. Leave it empty, or use the "
                "fp32 model."
            )
        if self.precision != "int8":
            log.warning("calibration_images is ignored, because precision is %s.", self.precision)
            return None
        if not hasattr(self._trt, "IInt8EntropyCalibrator2"):
            raise UserError(
                f"calibration_images is set, but TensorRT {self._trt.__version__} has no calibrator. Leave it empty, "
                f"and run `{self._int8_export_command}`."
            )
        return CalibrationSet.from_directory(self._settings.calibration_images)

    def _create_engine_key(self, shape: tuple[int, ...]) -> EngineKey:
        return EngineKey(
            self._trt.__version__,
            self._context.gpu_name,
            self._model.sha256,
            shape,
            self.precision,
            on_dla=self._settings.dla_core != NO_DLA,
            calibration_sha256=self._calibration.sha256 if self._calibration else "",
        )

    def _load_network(self, shape: tuple[int, ...] | None) -> InferenceFunction:
        assert shape is not None
        key = self._create_engine_key(shape)
        with suppress(EngineLoadError):
            return self._load_cached_network(key)
        self.activity = "building engine"
        # An engine is about as large as its weights.
        check_cache_writable(key.path, len(self._model.content))
        with acquire_build_lock(self._stop):
            try:
                # The previous holder of the lock may have built this engine.
                return self._load_cached_network(key)
            except EngineLoadError as error:
                _raise_cached_failure(key)
                # A string, because a handler that stores its records would keep this backend alive via the traceback.
                log.info(
                    "%s Building an engine for %dx%d, which can take many minutes.", str(error), shape[2], shape[1]
                )
            self._build_and_cache_engine(key)
        return self._load_cached_network(key)

    def _build_and_cache_engine(self, key: EngineKey) -> None:
        # Imported here, because a start with a cached engine does not need the builder.
        from edgeyolo_core.backends.tensorrt.validated_build import build_validated_engine

        timing_key = TimingKey(key.tensorrt, key.gpu)
        arguments = {
            "model_path": self._model.path.resolve(),
            "key": key,
            "dla_core": self._settings.dla_core,
            "calibration": self._calibration,
            "timing_entry": timing_key.load_entry(),
        }
        engine_entry, timing_entry = run_in_child_process(
            "Building the engine", build_validated_engine, arguments, self._stop
        )
        if not engine_entry.content:
            # The timing cache is discarded, or a retry would select the same kernels.
            with suppress(UserError):
                FailureKey(**asdict(key)).store_entry(engine_entry)
            raise UserError(engine_entry.notes[0])
        key.store_entry(engine_entry)
        # The timing cache only speeds up later builds, so a failure to write it is not an error.
        with suppress(UserError):
            timing_key.store_entry(timing_entry)

    def _load_cached_network(self, key: EngineKey) -> InferenceFunction:
        engine, notes = self._deserialize_cached_engine(key)
        self._open_engines.callback(engine.close)
        self._engines[key.shape] = engine
        for line in (f"Loaded the engine {key.path}.", *notes):
            log.info("%s", line)
        return engine.infer

    def _deserialize_cached_engine(self, key: EngineKey) -> tuple[Engine, tuple[str, ...]]:
        entry = key.load_entry()
        if entry is None:
            raise EngineLoadError(f"{key.path} is corrupt." if key.path.exists() else "No engine is cached.")
        return Engine(self._trt, self._context, entry.content, self._settings.dla_core), entry.notes


def _close_at_exit(reference: weakref.ref[TensorRtBackend], stop: threading.Event) -> None:
    """Cancel a build and wait for a running inference. pycuda aborts if a daemon thread ends with a current context."""
    if backend := reference():
        stop.set()
        backend.close()


def _raise_cached_failure(key: EngineKey) -> None:
    if failure := FailureKey(**asdict(key)).load_entry():
        raise UserError(f"{failure.notes[0]} This result is cached from an earlier build; `edgeyolo build` retries.")
