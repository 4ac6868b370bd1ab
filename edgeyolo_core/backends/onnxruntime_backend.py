"""The ONNX Runtime backend, which runs on the CPU."""

from __future__ import annotations

import logging
import os
import platform
from typing import Any, Callable

import numpy as np
import onnx

from edgeyolo_core.backends.base import Backend, InferenceFunction
from edgeyolo_core.backends.cpu_rewrites import create_cpu_graph
from edgeyolo_core.backends.integer_lowering import IntegerTarget
from edgeyolo_core.common.errors import UserError

log = logging.getLogger(__name__)


def import_onnxruntime() -> Any:
    """Import and return `onnxruntime` with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def load_multi_output_graph(
    model: onnx.ModelProto, name: str, threads: int
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Implement `cpu_graph.load_multi_output_graph`, with the same parameters and exceptions, on ONNX Runtime."""
    return _create_session(model, name, threads, integer_kernels=False)


def _create_session(
    model: onnx.ModelProto, name: str, threads: int, *, integer_kernels: bool
) -> Callable[[np.ndarray], list[np.ndarray]]:
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    # ONNX Runtime's own core detection aborts if cores are offline, as in a Jetson's low power modes.
    options.intra_op_num_threads = threads or count_available_cores()
    options.inter_op_num_threads = 1
    # Busy-waiting between frames would take CPU time from the other pipeline stages and other processes.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Memory patterns hold a second copy of all working memory, and are no faster.
    options.enable_mem_pattern = False
    # Without integer kernels, Q/DQ nodes are computed in floating point, exactly as written.
    options.add_session_config_entry("session.disable_quant_qdq", "0" if integer_kernels else "1")
    # Otherwise the format is detected from four bytes of untrusted content, and an unvalidated graph could be loaded.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.log_severity_level = 4
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise UserError(f"ONNX Runtime cannot load {name}: {error}") from error
    input_name = session.get_inputs()[0].name

    def run_graph(images: Any) -> Any:
        try:
            return session.run(None, {input_name: images})
        except Exception as error:
            raise UserError(f"ONNX Runtime cannot run {name}: {error}") from error

    return run_graph


def count_available_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class OnnxRuntimeBackend(Backend):
    """Runs a model file on the CPU execution provider. An INT8 file needs `cpu_quantization` for integer kernels."""

    display_name = "ONNX Runtime"

    def _initialize_device(self) -> str:
        if self._model.precision == "int8" and not self._model.info.cpu_quantization:
            log.warning(
                "%s has no activation ranges, so ONNX Runtime computes it in float, more slowly than the FP32 model. "
                "Export it again from that model.",
                self._model.path,
            )
        return f"{import_onnxruntime().__version__}, CPU"

    def _load_network(self, shape: tuple[int, ...] | None) -> InferenceFunction:
        model = self._model
        # The fastest x86 kernels take uint8 activations, and the fastest ARM64 kernels int8. The results are equal.
        activation_type = np.int8 if platform.machine() in ("aarch64", "arm64") else np.uint8
        graph = create_cpu_graph(model, shape, IntegerTarget(fuses_activations=False, activation_type=activation_type))
        is_lowered = model.info.cpu_quantization is not None
        run_graph = _create_session(graph, str(model.path), self._settings.threads, integer_kernels=is_lowered)
        return lambda images: run_graph(images)[0]
