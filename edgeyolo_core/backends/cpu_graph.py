"""Runs an arbitrary ONNX graph on the reference backend: ONNX Runtime where it is installed, else OpenVINO."""

from __future__ import annotations

from typing import Callable

import numpy as np
import onnx

from edgeyolo_core.backends import onnxruntime_backend, openvino_backend
from edgeyolo_core.backends.base import InferenceFunction
from edgeyolo_core.common.dependencies import format_pip_command, is_installed
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.reference_backend import select_reference_backend

# Display name and graph loader by module name.
_REFERENCE_BACKENDS = {
    "onnxruntime": (onnxruntime_backend.OnnxRuntimeBackend.display_name, onnxruntime_backend.load_multi_output_graph),
    "openvino": (openvino_backend.OpenVinoBackend.display_name, openvino_backend.load_multi_output_graph),
}


def get_reference_backend_name() -> str:
    """Return "ONNX Runtime" or "OpenVINO", for messages. Raise `UserError` if neither is installed."""
    display_name, _ = _REFERENCE_BACKENDS[require_reference_backend()]
    return display_name


def load_graph(model: onnx.ModelProto, name: str, threads: int = 0) -> InferenceFunction:
    """Load `model` like `load_multi_output_graph`, and return a function that computes only its first output.

    `name`, `threads` and the exceptions are those of `load_multi_output_graph`.
    """
    run_graph = load_multi_output_graph(model, name, threads)
    return lambda images: run_graph(images)[0]


def load_multi_output_graph(
    model: onnx.ModelProto, name: str, threads: int
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Return a function from the single input of `model` to its outputs, which the caller owns.

    The arithmetic is FP32, also between Q/DQ pairs.

    Args:
        model: The graph. Check an untrusted one first with `parse_onnx` and `find_unsupported_feature`.
        name: Identifies the graph in error messages.
        threads: The number of inference threads, or 0 for one per core.

    Raises:
        UserError: The graph cannot be loaded. The returned function raises it too, if inference fails.
    """
    _, loader = _REFERENCE_BACKENDS[require_reference_backend()]
    return loader(model, name, threads)


def require_reference_backend() -> str:
    """Return the `backend` setting that selects the reference backend. Raise `UserError` if it is not installed."""
    module = select_reference_backend()
    if not is_installed(module):
        raise UserError(f"No CPU backend is installed. Run `{format_pip_command(module)}`.")
    return module
