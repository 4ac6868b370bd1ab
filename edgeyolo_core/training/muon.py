"""The Muon optimizer (Jordan et al. 2024), which orthogonalizes the momentum of each weight matrix."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Iterable

import torch
from torch import Tensor

# The coefficients of the quintic Newton-Schulz iteration.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATION_COUNT = 5
# The root mean square of a typical AdamW update, so that both take the same learning rate (Liu et al. 2025).
_UPDATE_RMS = 0.2
# Depthwise kernels and most predictors have fewer input or output channels.
_MIN_CHANNEL_COUNT = 8


class Muon(torch.optim.AdamW):
    """Muon for the convolution kernels that `is_orthogonalized` accepts, and AdamW for all other parameters.

    `torch.optim.Muon` takes only 2-dimensional parameters, one at a time and in bfloat16, which most CPUs emulate.

    Args:
        groups: The parameter groups.
        learning_rate: The initial learning rate of both algorithms.
        betas: AdamW's decay rates. The first is also Muon's momentum.
        dtype: The precision of the orthogonalization.
    """

    def __init__(
        self, groups: Iterable[dict[str, Any]], learning_rate: float, betas: tuple[float, float], dtype: torch.dtype
    ) -> None:
        super().__init__(groups, learning_rate, betas, fused=True)
        self._dtype = dtype

    def __setstate__(self, state: dict[str, Any]) -> None:
        # AdamW's version migrates old checkpoints, and expects a step count in the state of every parameter.
        torch.optim.Optimizer.__setstate__(self, state)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update all parameters. The gradients of the orthogonalized kernels are consumed."""
        for group in self.param_groups:
            kernels_by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None and is_orthogonalized(parameter):
                    kernels_by_shape[parameter.shape].append(parameter)
            for kernels in kernels_by_shape.values():
                self._update_kernels(kernels, group)
        # AdamW skips a parameter that has no gradient.
        super().step()

    def _update_kernels(self, kernels: list[Tensor], group: dict[str, Any]) -> None:
        """Apply one step with Nesterov momentum to `kernels`, which have the same shape."""
        momentum = group["betas"][0]
        gradients = [kernel.grad for kernel in kernels if kernel.grad is not None]
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)
            kernel.grad = None
        buffers = [self.state[kernel]["momentum_buffer"] for kernel in kernels]
        torch._foreach_lerp_(buffers, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, buffers, momentum)
        updates = orthogonalize(torch.stack(gradients).flatten(2), self._dtype)
        step_size = group["lr"] * _UPDATE_RMS * math.sqrt(max(updates.shape[1:]))
        torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(kernels, updates.reshape(-1, *kernels[0].shape).unbind(), alpha=-step_size)


def is_orthogonalized(parameter: Tensor) -> bool:
    """Return whether `parameter` is a convolution kernel that mixes enough channels to be treated as a matrix."""
    return parameter.ndim == 4 and min(parameter.shape[:2]) >= _MIN_CHANNEL_COUNT


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the batch `matrices` with all but the smallest singular values moved near 1, iterating in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    linear, cubic, quintic = _COEFFICIENTS
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(_ITERATION_COUNT):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.to(matrices.dtype)
