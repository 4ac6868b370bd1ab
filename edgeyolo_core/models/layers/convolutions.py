"""Convolution blocks and residual connections. For inference, each block fuses into one convolution with a bias."""

from __future__ import annotations

import math
from typing import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH_NORM_MOMENTUM = 0.03
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.1),
    "relu": lambda: nn.ReLU(inplace=True),
    "mish": nn.Mish,
    "hard_swish": nn.Hardswish,
    "none": nn.Identity,
}


def _create_batch_norm(channel_count: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channel_count, eps=0.001, momentum=BATCH_NORM_MOMENTUM)


def _fold_batch_norm(kernel: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that are equivalent to a convolution with `kernel` followed by `norm`."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    gain = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    return kernel * gain.view(-1, 1, 1, 1), norm.bias - gain * norm.running_mean


class _UninitializedConv2d(nn.Conv2d):
    def reset_parameters(self) -> None:
        """Skip the random initialization, which imports SymPy on the meta device and takes 0.3 s."""


def create_fused_conv(weight: Tensor, bias: Tensor, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Create a convolution whose parameters are `weight` and `bias`, padded so that only `stride` changes the size.

    `stride` and `groups` are those of `nn.Conv2d`.
    """
    # While `fuse` is traced, the elements of a shape are tensors.
    out_channels, group_channels, kernel_size, _ = map(int, weight.shape)
    padding = (kernel_size - 1) // 2
    conv = _UninitializedConv2d(
        group_channels * groups, out_channels, kernel_size, stride, padding, groups=groups, device="meta"
    )
    conv.weight = nn.Parameter(weight)
    conv.bias = nn.Parameter(bias)
    return conv


def fuse_blocks(parent: nn.Module) -> None:
    """Fuse, in place, every descendant of `parent` that has a `fuse` method."""
    for module in list(parent.modules())[1:]:
        if callable(fuse := getattr(module, "fuse", None)):
            fuse()


class Conv(nn.Module):
    """A convolution, batch norm and activation. `activation` is a key of `ACTIVATIONS`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        activation: str,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.activation_name = activation
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, groups=groups, bias=False
        )
        self.norm: nn.Module = _create_batch_norm(out_channels)
        self.act = ACTIVATIONS[activation]()

    def forward(self, x: Tensor) -> Tensor:
        """Apply the convolution, the batch norm and the activation to `x`."""
        return self.act(self.norm(self.conv(x)))

    @torch.no_grad()
    def fuse(self) -> None:
        """Fold the batch norm into the convolution, in place. A second call does nothing."""
        if isinstance(self.norm, nn.BatchNorm2d):
            weight, bias = _fold_batch_norm(self.conv.weight, self.norm)
            self.conv = create_fused_conv(weight, bias, self.stride, self.conv.groups)
            self.norm = nn.Identity()


class RepConv(nn.Module):
    """A re-parameterizable convolution: 3x3, 1x1 and identity branches in training, one 3x3 convolution once fused.

    The identity branch exists if `has_identity` is set and the input and output shapes are equal. Omit it inside a
    residual or concatenating block, where the input already has a direct path.
    """

    def __init__(
        self, in_channels: int, out_channels: int, activation: str, stride: int = 1, has_identity: bool = True
    ) -> None:
        super().__init__()
        self.stride = stride
        self.activation_name = activation
        self.conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.norm = _create_batch_norm(out_channels)
        self.point_conv = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        self.point_norm = _create_batch_norm(out_channels)
        preserves_shape = in_channels == out_channels and stride == 1
        self.identity_norm = _create_batch_norm(out_channels) if has_identity and preserves_shape else None
        self.act = ACTIVATIONS[activation]()
        self.is_fused = False

    def forward(self, x: Tensor) -> Tensor:
        """Return the activation of the sum of all branches' outputs for `x`."""
        if self.is_fused:
            return self.act(self.conv(x))
        total = self.norm(self.conv(x)) + self.point_norm(self.point_conv(x))
        return self.act(total if self.identity_norm is None else total + self.identity_norm(x))

    @torch.no_grad()
    def fuse(self) -> None:
        """Merge all branches into `conv`, in place. A second call does nothing."""
        if self.is_fused:
            return
        weight, bias = _fold_batch_norm(self.conv.weight, self.norm)
        pointwise_branches = [_fold_batch_norm(self.point_conv.weight, self.point_norm)]
        if self.identity_norm is not None:
            identity_kernel = torch.eye(len(bias)).to(weight)[:, :, None, None]
            pointwise_branches.append(_fold_batch_norm(identity_kernel, self.identity_norm))
        for branch_weight, branch_bias in pointwise_branches:
            weight = weight + functional.pad(branch_weight, (1, 1, 1, 1))
            bias = bias + branch_bias
        self.conv = create_fused_conv(weight, bias, self.stride)
        del self.norm, self.point_conv, self.point_norm, self.identity_norm
        self.is_fused = True


class Shortcut(nn.Module):
    """The addition that ends a residual connection, optionally with learned weights (YOLOv4's weighted residuals)."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: Tensor | None = None
        self._fused_coefficients: list[float] = []

    def enable_weights(self) -> None:
        """Replace the sum with a learned weighted mean, which starts with equal weights."""
        self.weights = nn.Parameter(torch.ones(2))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        """Return the sum of `x` and `branch`, or their weighted mean after `enable_weights`."""
        coefficients = self._fused_coefficients if self.weights is None else self._normalize_weights(self.weights)
        if len(coefficients) == 0:
            return x + branch
        return coefficients[0] * x + coefficients[1] * branch

    def fuse(self) -> None:
        """Replace the learned weights, if any, with constants."""
        if self.weights is not None:
            self._fused_coefficients = self._normalize_weights(self.weights).tolist()
            self.weights = None

    @staticmethod
    def _normalize_weights(weights: Tensor) -> Tensor:
        return weights.relu() / (weights.relu().sum() + 1e-4)


class Residual(nn.Module):
    """A residual connection around a sequence of `layers`."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)
        self.shortcut = Shortcut()

    def forward(self, x: Tensor) -> Tensor:
        """Add `x` to the output of the layers."""
        return self.shortcut(x, self.branch(x))


def create_conv3x3(
    block_type: str, in_channels: int, out_channels: int, activation: str, stride: int = 1
) -> Conv | RepConv:
    """Create a 3x3 convolution block from `in_channels` to `out_channels`, with `activation` and `stride`.

    `block_type` is "C" for `Conv`, "D" for `Conv` with as many groups as possible (depthwise if the channel counts are
    equal), "R" for `RepConv`, or "N" for `RepConv` with no identity branch.
    """
    if block_type in ("R", "N"):
        return RepConv(in_channels, out_channels, activation, stride, has_identity=block_type == "R")
    groups = {"C": 1, "D": math.gcd(in_channels, out_channels)}[block_type]
    return Conv(in_channels, out_channels, activation, 3, stride, groups)
