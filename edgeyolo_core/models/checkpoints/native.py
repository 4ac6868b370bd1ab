"""Saving native checkpoints, and loading native or official ones. docs/training.md specifies the native format."""

from __future__ import annotations

import io
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.common.dependencies import MIN_TORCH_VERSION, is_version_at_least
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import check_stride
from edgeyolo_core.model_file.class_names import COCO_CLASSES
from edgeyolo_core.model_file.format import validate_input_size, validate_model_classes, validate_tile_size
from edgeyolo_core.models.catalog import CATALOG
from edgeyolo_core.models.checkpoints.official import OFFICIAL_SIZE_WH, parse_official_checkpoint
from edgeyolo_core.models.checkpoints.torch_file import (
    find_non_finite_key,
    is_native_checkpoint,
    is_yolox_checkpoint,
    read_torch_file,
    replace_values,
)
from edgeyolo_core.models.checkpoints.yolox_official import load_official_yolox
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network
from edgeyolo_core.models.variant import Variant

FORMAT_VERSION = 1

_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "network": (str,),
    "variant": (dict,),
    "origin": (str,),
    "ap": (float, int, type(None)),
    "weights": (dict,),
    "training": (dict, type(None)),
}


@dataclass(frozen=True)
class Checkpoint:
    """A network with its weights and metadata."""

    name: str
    """A key of `NETWORKS`."""
    network: Network
    """The unfused network. In the checkpoints of a training run, it has the EMA weights."""
    classes: tuple[str, ...] | None
    """None if an official checkpoint has no class names."""
    size_wh: tuple[int, int]
    origin: str
    ap: float | None = None
    """The mAP of these weights on the run's val split, in percent, if they were evaluated."""
    training: dict[str, Any] | None = None
    """The state that is needed to resume the training run."""
    tile: int = 0
    """The tile size for which the network was trained, or 0."""


def save_checkpoint(path: Path, checkpoint: Checkpoint, fp16: bool = False) -> None:
    """Write `checkpoint` to `path` atomically. Raise `UserError` if a weight is not finite.

    `fp16` stores the 4-dimensional tensors in FP16. Batch norms stay in FP32, because the variance of unnormalized
    pixels can exceed the FP16 maximum of 65,504.
    """
    weights = {
        key: (tensor.half() if fp16 and tensor.ndim == 4 else tensor).cpu().contiguous()
        for key, tensor in checkpoint.network.state_dict().items()
    }
    if non_finite_key := find_non_finite_key(weights):
        raise UserError(
            f"{non_finite_key} is not finite, so {path} was not written. Train with a lower learning rate (`rate`)."
        )
    content = {
        "format": "edgeyolo_ros",
        "format_version": FORMAT_VERSION,
        "network": checkpoint.name,
        "variant": checkpoint.network.variant.get_variant_overrides(),
        "classes": list(checkpoint.classes or ()),
        "size_wh": list(checkpoint.size_wh),
        "tile": checkpoint.tile,
        "origin": checkpoint.origin,
        "ap": checkpoint.ap,
        "weights": weights,
        "training": checkpoint.training,
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())


def load_checkpoint(path: Path) -> Checkpoint:
    """Load the native or official checkpoint at `path`, in eval mode. Raise `UserError` if it is invalid."""
    return parse_checkpoint(path, read_torch_file(path))


def parse_checkpoint(path: Path, content: Any) -> Checkpoint:
    """Build a checkpoint, in eval mode, from the `content` that `read_torch_file` returned for `path`.

    Raises:
        UserError: The content is invalid or has an unsupported format version, or the installed torch is too old.
    """
    if not is_version_at_least(torch.__version__, MIN_TORCH_VERSION):
        raise UserError(
            f"torch is {torch.__version__}, but loading {path.name} into a network needs {MIN_TORCH_VERSION} or later. "
            f"On a PC, run `edgeyolo export {path.name} -o model.onnx`, and copy that file here."
        )
    if is_yolox_checkpoint(content):
        name, network = load_official_yolox(path, replace_values(content["model"], np.ndarray, torch.from_numpy))
        classes = COCO_CLASSES if network.class_count == len(COCO_CLASSES) else None
        side = CATALOG[name].input_side
        return Checkpoint(name, network, classes, (side, side), f"{name} from {path.name}")
    if not is_native_checkpoint(content):
        official = parse_official_checkpoint(path, content)
        network = Network(NETWORKS[official.name], official.class_count).eval()
        network.load_state_dict(replace_values(official.weights, np.ndarray, torch.from_numpy))
        return Checkpoint(official.name, network, official.classes, OFFICIAL_SIZE_WH, official.origin)
    content = replace_values(content, np.ndarray, torch.from_numpy)
    version = content.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {reprlib.repr(version)}, but this version reads {FORMAT_VERSION}. "
            "Update edgeyolo_ros."
        )
    try:
        checkpoint = _parse_native_checkpoint({"variant": {}, **content})
    except (KeyError, TypeError, ValueError, RuntimeError, UserError) as error:
        raise UserError(
            f"{path} is corrupt, or contains a network that this version does not support: {str(error)[:200]}"
        ) from error
    if non_finite_key := find_non_finite_key(checkpoint.network.state_dict()):
        raise UserError(f"{path}: {non_finite_key} is not finite. Use an earlier checkpoint.")
    return checkpoint


def _parse_native_checkpoint(content: dict[str, Any]) -> Checkpoint:
    for key, allowed_types in _FIELD_TYPES.items():
        if not isinstance(content[key], allowed_types):
            raise TypeError(f"{key} is {reprlib.repr(content[key])}")
    if not 0 <= (content["ap"] or 0) <= 100:
        raise ValueError(f"ap is {content['ap']}")
    if not all(isinstance(key, str) for key in content["weights"]):
        raise TypeError("a key of weights is not a string")
    name = content["network"]
    classes = validate_model_classes(content["classes"])
    size_wh = validate_input_size(content["size_wh"])
    check_stride(size_wh, NETWORKS[name].strides[-1])
    network = Network(NETWORKS[name], len(classes), Variant(**content["variant"])).eval()
    network.load_state_dict(content["weights"])
    tile = validate_tile_size(content.get("tile", 0))
    return Checkpoint(name, network, classes, size_wh, content["origin"], content["ap"], content["training"], tile)
