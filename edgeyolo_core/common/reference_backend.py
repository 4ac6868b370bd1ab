"""Selection of the CPU backend that computes reference outputs. It must not import NumPy, for `doctor`."""

from __future__ import annotations

import sys

from edgeyolo_core.common.dependencies import is_installed


def select_reference_backend() -> str:
    """Return the module name of the preferred CPU backend that is installed, or else of the one to install."""
    # ONNX Runtime has no build for Python 3.15.
    installable = "onnxruntime" if sys.version_info < (3, 15) else "openvino"
    return next(filter(is_installed, ("onnxruntime", "openvino")), installable)
