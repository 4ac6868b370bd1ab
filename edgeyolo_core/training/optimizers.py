"""The optimizer of a recipe: its parameter groups, and the validation of its stored state."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from edgeyolo_core.models.network import Network
from edgeyolo_core.training.muon import Muon, is_orthogonalized
from edgeyolo_core.training.recipe import Recipe

# The key of a parameter group's learning rate multiplier. Checkpoints store it.
LEARNING_RATE_MULTIPLIER_KEY = "rate_share"
# A new class starts from random weights, and a short run would end before its logits have grown.
_CLASS_LAYER_MULTIPLIER = 10.0


def create_optimizer(
    network: Network, recipe: Recipe, is_pretrained: bool, autocast_dtype: torch.dtype | None
) -> torch.optim.Optimizer:
    """Create `recipe.optimizer` for the trainable parameters of `network`.

    If `is_pretrained`, the backbone has a lower learning rate, and with Muon the class layers have a higher one.
    Muon orthogonalizes in `autocast_dtype`, or in FP32 for None.
    """
    uses_muon = recipe.optimizer == "muon" or (recipe.optimizer == "auto" and is_pretrained)
    multipliers = {
        "backbone": recipe.pretrained_rate if is_pretrained else 1.0,
        "classes": _CLASS_LAYER_MULTIPLIER,
        "other": 1.0,
    }
    # A checkpoint indexes the optimizer state by position, so the order of groups and parameters must not change.
    grouped_parameters: dict[tuple[str, bool], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if is_pretrained and uses_muon and ".predictor.classes." in name:
            group_key = ("classes", False)
        else:
            is_kernel = name.endswith(".weight") and parameter.ndim == 4
            group_key = ("backbone" if name.startswith("backbone.") else "other", is_kernel)
        if parameter.requires_grad:
            grouped_parameters.setdefault(group_key, []).append(parameter)
    groups = [
        {
            "params": parameters,
            "weight_decay": recipe.weight_decay if has_decay else 0.0,
            LEARNING_RATE_MULTIPLIER_KEY: multipliers[part],
        }
        for (part, has_decay), parameters in grouped_parameters.items()
    ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, recipe.rate, recipe.momentum, nesterov=True, fused=True)
    betas = (recipe.momentum, 0.999)
    if uses_muon:
        return Muon(groups, recipe.rate, betas, autocast_dtype or torch.float32)
    return torch.optim.AdamW(groups, recipe.rate, betas, fused=True)


def copy_optimizer_state(
    optimizer: torch.optim.Optimizer, state: dict[str, Tensor], parameter: Tensor
) -> dict[str, Tensor]:
    """Return an FP32 copy of the `state` of `parameter`. Raise `ValueError` if it does not match `optimizer`."""
    if isinstance(optimizer, torch.optim.SGD) or (isinstance(optimizer, Muon) and is_orthogonalized(parameter)):
        expected_shapes = {"momentum_buffer": parameter.shape}
    else:
        expected_shapes = {"step": torch.Size(), "exp_avg": parameter.shape, "exp_avg_sq": parameter.shape}
    if {key: tensor.shape for key, tensor in state.items()} != expected_shapes or state.get("step", 0) < 0:
        raise ValueError("the optimizer state does not match the network")
    # The fused optimizers require the memory format of the parameter.
    return {
        key: (torch.empty(()) if key == "step" else torch.empty_like(parameter)).copy_(tensor.detach())
        for key, tensor in state.items()
    }
