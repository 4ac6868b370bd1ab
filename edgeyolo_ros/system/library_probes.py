"""Imports and queries each library in a child process, because an incompatible library can crash on import."""

from __future__ import annotations

import threading
import time
from importlib import import_module, metadata
from typing import Any, Dict

from edgeyolo_core.common.child_process import run_in_child_process
from edgeyolo_core.common.errors import UserError

ProbeResult = Dict[str, Any]

_OPENCV_WHEELS = [f"opencv{contrib}-python{headless}" for contrib in ("", "-contrib") for headless in ("", "-headless")]


def run_probe(name: str) -> ProbeResult:
    """Run the probe `name`, a key of `_PROBES`, in a child process and return its values.

    Raises:
        UserError: The probe raised an exception or crashed.
    """
    return run_in_child_process("The probe", _execute_probe, {"name": name}, threading.Event())


def _execute_probe(name: str) -> ProbeResult:
    try:
        return _PROBES[name]()
    except Exception as error:  # A broken library can raise anything.
        raise UserError(" ".join(str(error).split()) or type(error).__name__) from error


def _probe_version(module_name: str) -> ProbeResult:
    return {"version": import_module(module_name).__version__}


def _probe_opencv() -> ProbeResult:
    installed = {distribution.metadata["Name"] for distribution in metadata.distributions()}
    return {
        **_probe_version("cv2"),
        "wheels": [name for name in _OPENCV_WHEELS if {name, name.replace("-", "_")} & installed],
    }


def _probe_onnxruntime() -> ProbeResult:
    from edgeyolo_core.backends.onnxruntime_backend import import_onnxruntime

    return {"version": import_onnxruntime().__version__}


def _probe_openvino() -> ProbeResult:
    from edgeyolo_core.backends.openvino_backend import import_openvino

    return {"version": import_openvino().__version__}


def _probe_gstreamer() -> ProbeResult:
    from edgeyolo_core.streams.live.gstreamer_library import load_gstreamer

    return {"version": load_gstreamer().gst_version_string().decode().partition(" ")[2]}


def _probe_rclpy() -> ProbeResult:
    from rclpy.utilities import get_rmw_implementation_identifier

    return {"rmw": get_rmw_implementation_identifier()}


def _probe_vision_msgs() -> ProbeResult:
    from edgeyolo_ros.nodes.common.detection_messages import VISION_MSGS_LAYOUT

    return {"layout": VISION_MSGS_LAYOUT}


def _probe_pycuda() -> ProbeResult:
    from edgeyolo_core.backends.tensorrt.cuda_context import get_cuda_context

    context = get_cuda_context(import_module("pycuda.driver"))
    return {"version": import_module("pycuda").VERSION_TEXT, "gpu": context.gpu_name}


def _probe_dla() -> ProbeResult:
    from edgeyolo_core.backends.tensorrt.cuda_context import get_cuda_context
    from edgeyolo_core.backends.tensorrt.dla import count_dla_cores

    with get_cuda_context(import_module("pycuda.driver")):
        return {"core_count": count_dla_cores(import_module("tensorrt"))}


def _probe_detection() -> ProbeResult:
    from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
    from edgeyolo_core.imaging.image_reader import read_image_file
    from edgeyolo_core.inference.detector import Detector
    from edgeyolo_core.model_zoo.registry import STARTER_FILE

    image = read_image_file(SAMPLE_IMAGE_PATH)
    with Detector(STARTER_FILE) as detector:
        # The first call loads the network.
        detector(image)
        start_time = time.perf_counter()
        detections = detector(image)
        latency_s = time.perf_counter() - start_time
    return {"scores": detections.score.tolist(), "latency_s": latency_s, "backend": detector.backend.description}


_PROBES = {
    "numpy": lambda: _probe_version("numpy"),
    "cv2": _probe_opencv,
    "av": lambda: _probe_version("av"),
    "gstreamer": _probe_gstreamer,
    "onnx": lambda: _probe_version("onnx"),
    "onnxruntime": _probe_onnxruntime,
    "openvino": _probe_openvino,
    "tensorrt": lambda: _probe_version("tensorrt"),
    "pycuda": _probe_pycuda,
    "dla": _probe_dla,
    "rclpy": _probe_rclpy,
    "vision_msgs": _probe_vision_msgs,
    "detection": _probe_detection,
}
