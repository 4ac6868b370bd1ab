"""The available inference backends, and the resolution of the `backend` setting."""

from __future__ import annotations

import threading

from edgeyolo_core.backends.auto_selection import CPU_BACKENDS, select_fastest_cpu_backend
from edgeyolo_core.backends.base import Backend
from edgeyolo_core.backends.tensorrt.backend import TensorRtBackend
from edgeyolo_core.common.dependencies import EXTRAS, format_install_hint, is_installed
from edgeyolo_core.common.detector_settings import NO_DLA, BackendSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.reference_backend import select_reference_backend
from edgeyolo_core.model_file.format import ModelFile

# Each key is also the name of the module that the backend imports. Accelerators come first, in order of preference.
BACKENDS: dict[str, type[Backend]] = {"tensorrt": TensorRtBackend, **CPU_BACKENDS}


def list_installed_backends() -> list[str]:
    """Return the keys of `BACKENDS` whose library is installed, in order, without importing any library."""
    return [name for name in BACKENDS if is_installed(name)]


def open_backend(model: ModelFile, settings: BackendSettings, stop: threading.Event) -> Backend:
    """Create the backend that `settings.backend` names for `model`.

    `auto` selects an installed accelerator and never falls back from it, because a robot that silently ran on its CPU
    would be far too slow. Without an accelerator, it selects the fastest CPU backend.

    Raises:
        UserError: The backend is not installed, or does not support `settings`.
        Cancelled: `stop` was set during the CPU backend benchmark.
    """
    installed = list_installed_backends()
    if not installed:
        raise UserError(
            f"No backend is installed. Run `pip install {select_reference_backend()}`, or install TensorRT."
        )
    _validate_tensorrt_only_settings(settings, installed)
    name = settings.backend
    if name == "auto":
        needs_benchmark = installed[0] in CPU_BACKENDS and len(installed) > 1
        name = select_fastest_cpu_backend(model, installed, settings.threads, stop) if needs_benchmark else installed[0]
    if name not in installed:
        message = f"backend is {name}, which is not installed; use {' or '.join(installed)}."
        raise UserError(f"{message} {format_install_hint(name)}" if name in EXTRAS else message)
    return BACKENDS[name](model, settings, stop)


def _validate_tensorrt_only_settings(settings: BackendSettings, installed: list[str]) -> None:
    if settings.calibration_images:
        setting_name, default = "calibration_images", '""'
    elif settings.dla_core != NO_DLA:
        setting_name, default = "dla_core", str(NO_DLA)
    else:
        return
    if settings.backend not in ("auto", "tensorrt"):
        cause = f"backend is {settings.backend}"
    elif "tensorrt" not in installed:
        cause = "TensorRT is not installed"
    else:
        return
    raise UserError(f"{setting_name} is set, which needs TensorRT, but {cause}. Set it to {default} to run on the CPU.")
