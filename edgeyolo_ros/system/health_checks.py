"""The health checks of `edgeyolo doctor`. This module imports no third-party library, because any may be broken."""

from __future__ import annotations

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Iterator, NamedTuple

from edgeyolo_core.common.atomic_write import check_cache_writable
from edgeyolo_core.common.dependencies import format_install_hint, format_pip_command, is_installed, is_version_at_least
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import get_cache_directory
from edgeyolo_core.common.reference_backend import select_reference_backend
from edgeyolo_ros.system.install_hints import JETSON_REQUIREMENTS_HINT, get_install_hint
from edgeyolo_ros.system.jetson import BoardInfo
from edgeyolo_ros.system.library_probes import ProbeResult, run_probe

OK = "ok"
WARNING = "warning"
FAULT = "FAULT"


class CheckResult(NamedTuple):
    """One row of the report.

    Attributes:
        component: What was checked, such as "OpenCV".
        text: Its version or state.
        level: `OK`, `WARNING` or `FAULT`.
        hint: How to fix a warning or a fault, or "".
    """

    component: str
    text: str
    level: str = OK
    hint: str = ""


class _Assessment(NamedTuple):
    """A `CheckResult` without its component, for a library that could be imported."""

    text: str
    level: str = OK
    hint: str = ""


def run_health_checks(board: BoardInfo) -> Iterator[CheckResult]:
    """Check `board`, ROS, the libraries and the cache, then run a detection. Yield each result when it is ready."""
    yield from _check_board(board)
    yield CheckResult("Python", platform.python_version())
    ros_result = _check_library("rclpy", board)
    yield ros_result
    if ros_result.level != FAULT:
        yield _check_library("vision_msgs", board)
    prerequisite_levels = []
    for result in _check_detection_prerequisites(board):
        prerequisite_levels.append(result.level)
        yield result
    yield from _check_stream_libraries(board)
    if FAULT in prerequisite_levels:
        yield CheckResult("Detection", "skipped, because of the faults above", WARNING)
    else:
        yield _check_detection()


def _check_board(board: BoardInfo) -> Iterator[CheckResult]:
    if not board.is_jetson:
        yield CheckResult("Board", f"{board.name or platform.machine()}, not a Jetson")
        return
    yield CheckResult("Board", board.name or "a Jetson")
    release = f"{board.jetpack} (Linux for Tegra {board.l4t})"
    if not board.l4t:
        yield CheckResult("JetPack", "unknown, because /etc/nv_tegra_release is missing", WARNING)
    elif is_version_at_least(board.l4t, "35.2"):
        yield CheckResult("JetPack", release)
    else:
        yield CheckResult("JetPack", release, FAULT, "Flash JetPack 5.1 or later, for TensorRT 8.5.")
    if "MAXN" in board.power_mode:
        yield CheckResult("Power mode", board.power_mode)
    else:
        hint = "For full speed, select the highest power mode in /etc/nvpmodel.conf with `sudo nvpmodel -m ID`."
        yield CheckResult("Power mode", board.power_mode or "unknown, because `nvpmodel -q` failed", WARNING, hint)


def _check_detection_prerequisites(board: BoardInfo) -> Iterator[CheckResult]:
    module_names = ("numpy", "cv2", "onnx", select_reference_backend())
    # Each thread waits for a child process.
    with ThreadPoolExecutor(len(module_names)) as executor:
        yield from executor.map(lambda module_name: _check_library(module_name, board), module_names)
    yield from _check_gpu(board)
    yield _check_cache()


def _check_library(module_name: str, board: BoardInfo) -> CheckResult:
    component, assess_library = _LIBRARY_CHECKS[module_name]
    install_hint = get_install_hint(module_name, board)
    if not is_installed(module_name):
        return CheckResult(component, "not found", FAULT, install_hint)
    try:
        return CheckResult(component, *assess_library(run_probe(module_name), board))
    except UserError as error:
        return CheckResult(component, f"failed to load: {error}", FAULT, install_hint)


def _check_stream_libraries(board: BoardInfo) -> Iterator[CheckResult]:
    with ThreadPoolExecutor() as executor:
        pyav_probe, gstreamer_probe = (executor.submit(run_probe, name) for name in ("av", "gstreamer"))
    try:
        yield CheckResult("PyAV", pyav_probe.result()["version"])
    except UserError as error:
        text = f"unavailable, so RTSP, UDP and H.264 topics cannot be read: {error}"
        yield CheckResult("PyAV", text, WARNING, format_install_hint("video"))
    try:
        yield CheckResult("GStreamer", gstreamer_probe.result()["version"])
    except UserError as error:
        text = "unavailable, so csi:// and pipelines cannot be read"
        yield CheckResult("GStreamer", text, WARNING, str(error)) if board.is_jetson else CheckResult("GStreamer", text)


def _check_gpu(board: BoardInfo) -> Iterator[CheckResult]:
    if not board.is_jetson and not is_installed("tensorrt"):
        yield CheckResult("TensorRT", "not installed, so models run on the CPU and pycuda is not needed")
        return
    results = [_check_library("tensorrt", board), _check_library("pycuda", board)]
    yield from results
    if board.is_jetson and all(result.level == OK for result in results):
        try:
            yield CheckResult("DLA", f"cores: {run_probe('dla')['core_count']}")
        except UserError as error:
            yield CheckResult("DLA", f"query failed: {error}", WARNING)


def _check_cache() -> CheckResult:
    try:
        check_cache_writable(get_cache_directory() / "any")
    except UserError as error:
        return CheckResult("Cache", "not writable", WARNING, str(error))
    return CheckResult("Cache", str(get_cache_directory()))


def _check_detection() -> CheckResult:
    try:
        probe = run_probe("detection")
    except UserError as error:
        return CheckResult("Detection", "failed", FAULT, str(error))
    backend = probe["backend"]
    if not probe["scores"]:
        text = f"the starter model detects no person in the sample image, on {backend}"
        hint = "Compare `edgeyolo detect` with each --backend, and report the one that is wrong."
        return CheckResult("Detection", text, FAULT, hint)
    latency_ms = probe["latency_s"] * 1000
    return CheckResult(
        "Detection", f"a person, with score {probe['scores'][0]:.2f}, in {latency_ms:.0f} ms on {backend}"
    )


def _accept_any_version(probe: ProbeResult, _: BoardInfo) -> _Assessment:
    return _Assessment(probe["version"])


def _assess_rclpy(probe: ProbeResult, _: BoardInfo) -> _Assessment:
    distro = os.environ.get("ROS_DISTRO") or "an unnamed distro"
    return _Assessment(f"{distro}, with the RMW {probe['rmw']}")


def _assess_vision_msgs(probe: ProbeResult, _: BoardInfo) -> _Assessment:
    text = f"vision_msgs in the {probe['layout']} layout"
    distro = os.environ.get("ROS_DISTRO", "")
    expected_layout = distro.capitalize() if distro in ("foxy", "galactic") else "Humble"
    if distro and probe["layout"] != expected_layout:
        hint = "All subscribers need the same layout. Remove vision_msgs from your workspace, or build them against it."
        return _Assessment(f"{text}, but {distro} ships the {expected_layout} layout", WARNING, hint)
    return _Assessment(text)


def _assess_numpy(probe: ProbeResult, board: BoardInfo) -> _Assessment:
    version = probe["version"]
    jetpack_major = board.jetpack.partition(".")[0]
    if jetpack_major in ("5", "6") and is_version_at_least(version, "2.0"):
        text = f"{version}, but JetPack's OpenCV and ROS are compiled for NumPy 1"
        return _Assessment(text, FAULT, JETSON_REQUIREMENTS_HINT)
    if jetpack_major == "5" and is_version_at_least(version, "1.24"):
        text = f"{version}, which breaks TensorRT 8.5's nptype() in other programs"
        return _Assessment(text, WARNING, JETSON_REQUIREMENTS_HINT)
    return _Assessment(version)


def _assess_opencv(probe: ProbeResult, board: BoardInfo) -> _Assessment:
    version = probe["version"]
    if not is_version_at_least(version, "4.2"):
        return _Assessment(version, FAULT, "Install OpenCV 4.2 or later.")
    if board.is_jetson and probe["wheels"]:
        hint = f"Run `pip uninstall {' '.join(probe['wheels'])}`."
        return _Assessment(f"{version} from pip, which shadows JetPack's", WARNING, hint)
    return _Assessment(version)


def _assess_onnxruntime(probe: ProbeResult, board: BoardInfo) -> _Assessment:
    version = probe["version"]
    # These versions index a table of the online cores by Linux's CPU number, and fail a bounds assertion.
    is_affected_version = is_version_at_least(version, "1.19") and not is_version_at_least(version, "1.27")
    if platform.machine() == "aarch64" and is_affected_version:
        requirement = "onnxruntime>=1.27" if sys.version_info >= (3, 11) else "onnxruntime==1.18.1"
        hint = JETSON_REQUIREMENTS_HINT if board.is_jetson else f"Run `{format_pip_command(requirement)}`."
        text = f"{version}, which aborts while CPU cores are offline, as in the lower power modes"
        return _Assessment(text, WARNING, hint)
    return _Assessment(version)


def _assess_tensorrt(probe: ProbeResult, board: BoardInfo) -> _Assessment:
    version = probe["version"]
    if is_version_at_least(version, "8.5"):
        return _Assessment(version)
    requirement = "JetPack 5.1" if board.is_jetson else "TensorRT 8.5"
    return _Assessment(version, FAULT, f"Install {requirement} or later.")


def _assess_pycuda(probe: ProbeResult, _: BoardInfo) -> _Assessment:
    return _Assessment(f"{probe['version']}, on {probe['gpu']}")


# Component name and assessment function by module name.
_LIBRARY_CHECKS: dict[str, tuple[str, Callable[[ProbeResult, BoardInfo], _Assessment]]] = {
    "numpy": ("NumPy", _assess_numpy),
    "cv2": ("OpenCV", _assess_opencv),
    "onnx": ("ONNX", _accept_any_version),
    "onnxruntime": ("ONNX Runtime", _assess_onnxruntime),
    "openvino": ("OpenVINO", _accept_any_version),
    "tensorrt": ("TensorRT", _assess_tensorrt),
    "pycuda": ("pycuda", _assess_pycuda),
    "rclpy": ("ROS 2", _assess_rclpy),
    "vision_msgs": ("Messages", _assess_vision_msgs),
}
