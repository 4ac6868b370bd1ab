"""Conversion of the state dict in a Megvii YOLOX checkpoint to our YOLOX networks."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import MAX_CLASSES
from edgeyolo_core.models.checkpoints.torch_file import find_non_finite_key
from edgeyolo_core.models.families.yolox import NETWORKS
from edgeyolo_core.models.network import Network

STEM_KEY = "backbone.stem.0.conv.weight"
_CLASS_BIAS_KEY = "head.levels.0.predictor.classes.bias"
# For normalized pixels, the variance of a unit-norm stem filter's output is at most about its 108 inputs.
_MAX_NORMALIZED_STEM_VARIANCE = 300

# Regular expression substitutions from an official key to ours, in order of application.
_KEY_SUBSTITUTIONS = (
    (r"\.bn\.", ".norm."),
    (r"\.dconv\.", ".0."),
    (r"\.pconv\.", ".1."),
    (r"^backbone\.backbone\.stem\.conv\.", "backbone.stem.0."),
    *((rf"^backbone\.backbone\.dark{index + 2}\.", f"backbone.stages.{index}.") for index in range(4)),
    (r"^backbone\.lateral_conv0\.", "neck.reducers.0."),
    (r"^backbone\.reduce_conv1\.", "neck.reducers.1."),
    (r"^backbone\.C3_p4\.", "neck.tops.0."),
    (r"^backbone\.C3_p3\.", "neck.tops.1."),
    (r"^backbone\.bu_conv2\.", "neck.downs.0."),
    (r"^backbone\.bu_conv1\.", "neck.downs.1."),
    (r"^backbone\.C3_n3\.", "neck.bottoms.0."),
    (r"^backbone\.C3_n4\.", "neck.bottoms.1."),
    # Spatial pyramid pooling.
    (r"(stages\.3\.1)\.conv1\.", r"\1.0."),
    (r"(stages\.3\.1)\.conv2\.", r"\1.2."),
    # The bottlenecks of the first three stages are residual.
    (r"(stages\.[012]\.1\.m\.\d+)\.", r"\1.branch."),
    (r"\.m\.(\d+(?:\.branch)?)\.conv1\.", r".chain.\1.0."),
    (r"\.m\.(\d+(?:\.branch)?)\.conv2\.", r".chain.\1.1."),
    (r"\.conv1\.", ".entry."),
    (r"\.conv2\.", ".bypass."),
    (r"\.conv3\.", ".mix."),
    (r"^head\.stems\.(\d)", r"head.levels.\1.stem"),
    (r"^head\.cls_convs\.(\d)", r"head.levels.\1.class_branch"),
    (r"^head\.reg_convs\.(\d)", r"head.levels.\1.box_branch"),
    (r"^head\.cls_preds\.(\d)", r"head.levels.\1.predictor.classes"),
    (r"^head\.reg_preds\.(\d)", r"head.levels.\1.predictor.box"),
    (r"^head\.obj_preds\.(\d)", r"head.levels.\1.predictor.objectness"),
)


def load_official_yolox(path: Path, tensors: Mapping[Any, Any]) -> tuple[str, Network]:
    """Return the key in `NETWORKS` and the network for `tensors`, the `model` entry of the checkpoint at `path`.

    Raises:
        UserError: The tensors are not those of one of `NETWORKS`, or were trained on normalized pixels.
    """
    weights = {_convert_key(str(key)): tensor for key, tensor in tensors.items() if isinstance(tensor, Tensor)}
    weights[STEM_KEY] = convert_focus_kernel(weights.get(STEM_KEY, torch.empty(0)))
    class_count = weights.get(_CLASS_BIAS_KEY, torch.empty(0)).numel()
    for name, spec in NETWORKS.items() if 0 < class_count <= MAX_CLASSES else ():
        network = Network(spec, class_count).eval()
        if _list_shapes(network.state_dict()) == _list_shapes(weights):
            network.load_state_dict(weights)
            if non_finite_key := find_non_finite_key(network.state_dict()):
                raise UserError(f"{path}: {non_finite_key} is not finite. Use an earlier checkpoint.")
            _reject_normalized_input(path, network)
            return name, network
    raise UserError(
        f"{path} is a YOLOX checkpoint, but not of an unfused YOLOX-Nano, -Tiny or -S. To run it, export it with "
        "YOLOX's tools/export_onnx.py, and convert that file with `edgeyolo export --from yolox`."
    )


def convert_focus_kernel(kernel: Tensor) -> Tensor:
    """Return the 6x6 kernel that equals a Focus layer with the 3x3 `kernel`. Return any other shape unchanged."""
    if kernel.shape[1:] != (12, 3, 3):
        return kernel
    # The 12 input channels are ordered by column parity, then row parity, then color.
    return kernel.reshape(-1, 2, 2, 3, 3, 3).permute(0, 3, 4, 2, 5, 1).reshape(-1, 3, 6, 6)


def _convert_key(key: str) -> str:
    for pattern, replacement in _KEY_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    return key


def _list_shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in weights.items()}


def _reject_normalized_input(path: Path, network: Network) -> None:
    squared_norms = network.get_parameter(STEM_KEY).square().sum((1, 2, 3))
    variances = network.get_buffer("backbone.stem.0.norm.running_var")
    if variances.sum() < _MAX_NORMALIZED_STEM_VARIANCE * squared_norms.sum():
        raise UserError(
            f"{path} was not trained on pixels from 0 to 255, as YOLOX is since release 0.1.1. Use newer weights."
        )
