"""INT8 linear layers for a transformer on an x86 CPU."""

from __future__ import annotations

import torch
from torch import Tensor, nn

# Without VNNI, the CPU adds two uint8 x int8 products in 16 bits, which saturates if a weight exceeds 7 bits.
_MAX_WEIGHT = 63
_MAX_ACTIVATION = 255


class Int8Linear(nn.Module):
    """`linear` with weights quantized by output channel, and activations by token, so it needs no calibration.

    torch's `quantize_dynamic` is deprecated, and has one activation scale for all tokens, whose ranges vary widely.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self._weight_scales = weight.abs().amax(1).clamp(min=1e-12) / _MAX_WEIGHT
        self._weight_zero_points = torch.zeros(len(weight), dtype=torch.long)
        quantized = (weight / self._weight_scales[:, None]).round_()
        self._packed_weight = torch.ops.onednn.qlinear_prepack(quantized.to(torch.int8), None)
        # Multiplied by a token's (minimum, 1), this gives the output for its minimum, plus the bias.
        self._offset_weights = torch.stack([quantized.sum(1) * self._weight_scales, linear.bias.detach()])

    def forward(self, features: Tensor) -> Tensor:
        """Apply the layer to the last dimension of the FP32 `features`."""
        tokens = features.flatten(0, -2)
        minimums = tokens.amin(1, keepdim=True)
        scales = (tokens.amax(1, keepdim=True) - minimums).clamp_(min=1e-12) / _MAX_ACTIVATION
        quantized = (tokens - (minimums - scales / 2)).div_(scales).to(torch.uint8)
        weight = (self._packed_weight, self._weight_scales, self._weight_zero_points)
        output = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, 0, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        output.mul_(scales).addmm_(torch.cat([minimums, torch.ones_like(minimums)], 1), self._offset_weights)
        return output.unflatten(0, features.shape[:-1])


def quantize_linear_layers(module: nn.Module) -> None:
    """Replace each `nn.Linear` in `module`, which must have a bias, with an `Int8Linear`."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, Int8Linear(child))
        else:
            quantize_linear_layers(child)
