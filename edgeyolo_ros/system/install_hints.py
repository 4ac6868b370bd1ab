"""Installation instructions for each runtime dependency. This module imports no third-party library."""

from __future__ import annotations

from edgeyolo_core.common.dependencies import format_pip_command
from edgeyolo_ros.system.jetson import BoardInfo

JETSON_REQUIREMENTS_HINT = "Run `pip install -r requirements/jetson.txt` in the environment of docs/jetson.md."
_JETPACK_HINT_TEMPLATE = "Run `sudo apt install {}`, and create the virtual environment with --system-site-packages."

# All tables are keyed by module name. On a Jetson, these packages come from requirements/jetson.txt.
_PIP_PACKAGES = {
    "numpy": "numpy",
    "onnx": "onnx",
    "google": "protobuf",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
    "pymap3d": "pymap3d",
    "tqdm": "tqdm",
    "yaml": "PyYAML",
}
_DEFAULT_HINTS = {
    "cv2": "Run `sudo apt install python3-opencv`, which needs NumPy 1, or `pip install opencv-python-headless`.",
    "tensorrt": "Install TensorRT 8.5 or later, or uninstall it.",
    "pycuda": "Run `pip install pycuda`, with CUDA's nvcc on the PATH.",
    "rclpy": "Source your ROS 2 installation, or start the command with scripts/run.",
    "vision_msgs": "Run `sudo apt install ros-$ROS_DISTRO-vision-msgs`, or build it in your workspace.",
}
_JETSON_HINTS = {
    **_DEFAULT_HINTS,
    "cv2": f"{_JETPACK_HINT_TEMPLATE.format('libopencv-python')} It does not work with NumPy 2.",
    "tensorrt": _JETPACK_HINT_TEMPLATE.format("python3-libnvinfer"),
    "pycuda": "Install it as in docs/jetson.md.",
}


def get_install_hint(module_name: str, board: BoardInfo) -> str:
    """Return how to install `module_name` on `board`, or "" if it is not a runtime dependency."""
    if module_name in _PIP_PACKAGES:
        if board.is_jetson:
            return JETSON_REQUIREMENTS_HINT
        return f"Run `{format_pip_command(_PIP_PACKAGES[module_name])}`."
    hints = _JETSON_HINTS if board.is_jetson else _DEFAULT_HINTS
    return hints.get(module_name, "")
