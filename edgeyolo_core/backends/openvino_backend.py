"""The OpenVINO backend, which runs on the CPU."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any, Callable

import numpy as np
import onnx

from edgeyolo_core.backends.base import Backend, InferenceFunction
from edgeyolo_core.backends.cpu_rewrites import create_cpu_graph
from edgeyolo_core.backends.integer_lowering import IntegerTarget
from edgeyolo_core.backends.openvino_validation import clamp_indices, validate_graph
from edgeyolo_core.common.dependencies import is_installed
from edgeyolo_core.common.errors import UserError

_CONVERTER_MODULE = "openvino.tools.ovc"


def import_openvino() -> Any:
    """Import and return `openvino` without its model converter, which sends telemetry to Intel on import."""
    # None in sys.modules makes the converter's import fail, which OpenVINO tolerates. The entry is removed afterwards.
    if "openvino" not in sys.modules:
        sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if sys.modules.get(_CONVERTER_MODULE) is None:
            sys.modules.pop(_CONVERTER_MODULE, None)
    return openvino


@lru_cache(maxsize=None)
def _get_core() -> Any:
    """Return the process's only `Core`, which is never freed.

    Each one installs an alternate signal stack. Unless they are freed in reverse order, the thread is left with an
    unmapped stack, and the next signal that Python handles kills the process.
    """
    return import_openvino().Core()


def _convert_activations_to_uint8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Change the zero point of quantized activations from int8 0 to uint8 128, in place. Return `model`.

    The arithmetic is equivalent. OpenVINO computes wrong results for signed activations after a Concat.
    """
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "QuantizeLinear" and len(node.input) == 3:
            input_name, _, zero_point_name = node.input
            if input_name not in constants and zero_point_name in constants:
                zero_point = onnx.numpy_helper.from_array(np.array(128, np.uint8), zero_point_name)
                constants[zero_point_name].CopyFrom(zero_point)
    return model


def load_multi_output_graph(
    model: onnx.ModelProto, name: str, threads: int
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Implement `cpu_graph.load_multi_output_graph`, with the same parameters and exceptions, on OpenVINO."""
    return _compile_graph(model, name, threads, integer_kernels=False)


def _compile_graph(
    model: onnx.ModelProto, name: str, threads: int, *, integer_kernels: bool, shape: tuple[int, ...] | None = None
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Compile `model`, with its input fixed to `shape` unless that is None."""
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        # The default is bfloat16 or float16 on CPUs that support them, which shifts boxes by a pixel or more.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        # With pinning, two detectors on one machine would contend for the same cores.
        "ENABLE_CPU_PINNING": False,
        "LP_TRANSFORMS_MODE": integer_kernels,
    }
    core = _get_core()
    try:
        validate_graph(model)
        graph = core.read_model(clamp_indices(model).SerializeToString())
        if shape:
            graph.reshape(list(shape))
        compiled = core.compile_model(graph, "CPU", options)
        request = compiled.create_infer_request()
    except Exception as error:  # Each C++ exception type becomes a different Python type.
        raise UserError(f"OpenVINO cannot load {name}: {error}") from error

    is_multithreaded = compiled.get_property("INFERENCE_NUM_THREADS") > 1

    def run_graph(images: np.ndarray) -> list[np.ndarray]:
        try:
            if is_multithreaded:
                return list(request.infer([images], share_inputs=True).to_tuple())
            # With one thread, the synchronous `infer` of OpenVINO 2026.5 returns stale memory instead of raising.
            request.start_async([images], share_inputs=True)
            request.wait()
            return list(request.results.to_tuple())
        except Exception as error:
            raise UserError(f"OpenVINO cannot run {name}: {error}") from error

    return run_graph


class OpenVinoBackend(Backend):
    """Runs a model file on OpenVINO's CPU plugin, with integer kernels for an INT8 file."""

    display_name = "OpenVINO"

    def _initialize_device(self) -> str:
        return f"{import_openvino().__version__.split('-')[0]}, CPU"

    def _load_network(self, shape: tuple[int, ...] | None) -> InferenceFunction:
        model = self._model
        graph = create_cpu_graph(model, None, IntegerTarget(fuses_activations=True))
        if model.precision == "int8" and not model.info.cpu_quantization:
            graph = _convert_activations_to_uint8(graph)
        name = f"{model.path} (try the backend onnxruntime)" if is_installed("onnxruntime") else str(model.path)
        run_graph = _compile_graph(graph, name, self._settings.threads, integer_kernels=True, shape=shape)
        return lambda images: run_graph(images)[0]
