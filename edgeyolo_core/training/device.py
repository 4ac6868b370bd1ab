"""The mixed-precision type of a device, and asynchronous copies to it."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

_CPU_INFO = Path("/proc/cpuinfo")
_MIN_BFLOAT16_CAPABILITY = (8, 0)


def select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that `device` computes natively, preferring bfloat16, or None if it has none."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= _MIN_BFLOAT16_CAPABILITY else torch.float16
    # Every CPU with AMX has this flag too. Without it, torch emulates bfloat16, which is slower than FP32.
    is_native = torch.backends.cpu.get_cpu_capability() == "AVX512" and "avx512_bf16" in _CPU_INFO.read_text()
    return torch.bfloat16 if is_native else None


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy the CPU `tensor` to `device` without waiting for the kernels that are queued there."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def convert_to_network_input(pixels: Tensor, device: torch.device) -> Tensor:
    """Convert uint8 NHWC `pixels` on the CPU to FP32 NCHW images on `device`, in the channels-last memory format."""
    return copy_to_device(pixels, device).permute(0, 3, 1, 2).float()
