"""Optional dependencies and version checks. setup.py runs this file, so it imports only the standard library."""

from __future__ import annotations

import re
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec

# The minimum for training, and for loading a checkpoint into a torch network.
MIN_TORCH_VERSION = "2.6"
_DATA = {"rapidjson": "python-rapidjson", "faster_coco_eval": "faster-coco-eval>=1.7.2", "jinja2": "Jinja2>=3"}
_BAGS = {"rosbags": "rosbags>=0.9.23"}
_PLOTS = {"matplotlib": "matplotlib>=3.5"}
_TORCH = {"torch": "torch>=2.6"}
# For each extra, the pip requirement of each module. An extra precedes any extra that is a superset of it.
EXTRAS = {
    "bags": _BAGS,
    "survey": {**_BAGS, **_PLOTS},
    "video": {"av": "av>=12.3"},
    "openvino": {"openvino": "openvino>=2024.4"},
    "data": _DATA,
    "torch": _TORCH,
    "prompts": {**_TORCH, "transformers": "transformers>=5.20"},
    "train": {
        **_TORCH,
        **_DATA,
        **_PLOTS,
        "tensorboardX": "tensorboardX>=2.6",
        "huggingface_hub": "huggingface_hub",
        "safetensors": "safetensors",
        "cmaes": "cmaes>=0.12",
    },
}


def format_install_hint(extra: str) -> str:
    """Return a sentence with the pip command that installs the missing packages of `extra`."""
    # Not `edgeyolo_ros[train]`: this project is not on PyPI, so a third party could register that name.
    missing = [requirement for module, requirement in EXTRAS[extra].items() if find_spec(module) is None]
    if _TORCH["torch"] in missing and sys.version_info[:2] == (3, 8):
        return f"It comes with the `{extra}` extra, which needs Python 3.9 or later."
    requirements = missing or EXTRAS[extra].values()
    return f"Add the `{extra}` extra: {format_pip_command(*requirements)}"


def format_pip_command(*requirements: str) -> str:
    """Return the shell command that installs `requirements` for the running interpreter.

    If NumPy 1 is installed, the command pins it, because the system's ROS and OpenCV are compiled against it.
    """
    command = [sys.executable, "-m", "pip", "install", *requirements]
    if any(distribution.version.startswith("1.") for distribution in metadata.distributions(name="numpy")):
        command.append("numpy<2")
    return shlex.join(command)


def is_installed(module: str) -> bool:
    """Return whether the top-level `module` is installed, without importing it."""
    # A directory such as ./tensorrt is found as a namespace package, which has no origin.
    return bool(getattr(find_spec(module), "origin", None))


def is_version_at_least(version: str, min_version: str) -> bool:
    """Return whether `version` >= `min_version` by major and minor number, ignoring a suffix as in 2.1.0a0+nv23.06."""
    return _parse_major_minor(version) >= _parse_major_minor(min_version)


def _parse_major_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
