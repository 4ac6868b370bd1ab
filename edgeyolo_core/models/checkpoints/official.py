"""Strict validation of an official EdgeYOLO checkpoint, and conversion to our state dict keys, without torch."""

from __future__ import annotations

import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import MAX_CLASSES
from edgeyolo_core.common.yaml_io import parse_yaml
from edgeyolo_core.model_file.format import validate_model_classes
from edgeyolo_core.models.checkpoints.official_archive import HEAD_LAYER_INDICES, LayerLayout, TensorLayout, read_layout
from edgeyolo_core.models.checkpoints.torch_file import find_non_finite_key

OFFICIAL_SIZE_WH = (640, 640)

_FIRST_LAYER_PREFIX = "backbone.stem.0."
_CONFIG_ACTIVATIONS = {"nn.SiLU()": "silu", "true": "silu", "nn.LeakyReLU(0.1)": "leaky_relu"}


@dataclass(frozen=True)
class OfficialCheckpoint:
    """The validated content of an official checkpoint."""

    name: str
    """A key of `HEAD_LAYER_INDICES`."""
    weights: dict[str, np.ndarray]
    """The state dict of our unfused network in FP32, for pixels from 0 to 255 regardless of the range in training."""
    class_count: int
    classes: tuple[str, ...] | None
    origin: str


def parse_official_checkpoint(path: Path, content: Any) -> OfficialCheckpoint:
    """Identify the network in the `content` that `read_torch_file` returned for `path`, and convert its tensors.

    Raises:
        UserError: The content is not one of the five official networks, unfused and with finite weights.
    """
    tensors = content.get("model") if isinstance(content, dict) else None
    if not (isinstance(tensors, dict) and tensors and all(isinstance(item, np.ndarray) for item in tensors.values())):
        raise UserError(f"{path} is not an EdgeYOLO checkpoint: it has no 'model' entry that contains tensors.")
    matches = (re.match(r"model\.(\d{1,9})\.", str(key)) for key in tensors)
    layer_indices = sorted({int(match[1]) for match in matches if match})
    class_bias = tensors.get(f"model.{layer_indices[-1]}.cls_preds.0.bias") if layer_indices else None
    if class_bias is None:
        raise UserError(f"{path} is not an EdgeYOLO checkpoint: its last layer is not EdgeYOLO's head.")

    class_count = class_bias.size
    if not 0 < class_count <= MAX_CLASSES:
        raise UserError(f"{path} predicts {class_count:,} classes, but a model has from 1 to {MAX_CLASSES:,}.")
    name, layers = _identify_network(path, tensors, layer_indices, class_count)
    # A float64 beyond the range of float32 becomes infinite, and is rejected below.
    with np.errstate(all="ignore"):
        tensors = {key: tensor.astype(np.float32, copy=False) for key, tensor in tensors.items()}
    if non_finite_key := find_non_finite_key(tensors):
        raise UserError(f"{path}: {non_finite_key} is not finite, so training diverged. Use an earlier checkpoint.")
    _check_config(path, content.get("cfg_data"), name, layers)
    weights = {tensor.key: tensors[official_key] for official_key, tensor in _index_by_official_key(layers).items()}
    _fold_pixel_range(path, content.get("pixel_range", 255), weights)
    classes = _parse_class_names(path, content.get("class_names"))
    return OfficialCheckpoint(name, weights, class_count, classes, f"{name} from {path.name}")


def _index_by_official_key(layers: dict[int, LayerLayout]) -> dict[str, TensorLayout]:
    return {
        f"model.{index}.{tensor.official_name}": tensor for index, layer in layers.items() for tensor in layer.tensors
    }


def _identify_network(
    path: Path, tensors: dict[str, np.ndarray], layer_indices: list[int], class_count: int
) -> tuple[str, dict[int, LayerLayout]]:
    """Return the name of the network whose keys and shapes match `tensors`, and its layers by their `layer_indices`."""
    differences = {}
    for name, head_index in HEAD_LAYER_INDICES.items():
        if head_index != layer_indices[-1]:
            continue
        layout = read_layout(name)
        if len(layout) != len(layer_indices):
            raise UserError(
                f"{path} has tensors for {len(layer_indices)} layers, but an official network of its depth has "
                f"{len(layout)}. Only the five official networks, unfused, can be read."
            )
        layers = dict(zip(layer_indices, layout))
        shapes = {key: tensor.compute_shape(class_count) for key, tensor in _index_by_official_key(layers).items()}
        differences[name] = [
            *(f"{key} is missing" for key in shapes if key not in tensors),
            *(f"{key} is not expected" for key in tensors if key not in shapes),
            *(
                f"{key} is {tensor.shape} instead of {shapes[key]}"
                for key, tensor in tensors.items()
                if key in shapes and tensor.shape != shapes[key]
            ),
        ]
        if not differences[name]:
            return name, layers
    detail = f"its head is layer {layer_indices[-1]}"
    if differences:
        nearest = min(differences, key=lambda name: len(differences[name]))
        detail = f"it is nearest to {nearest}, but {differences[nearest][0]} (differences: {len(differences[nearest])})"
    raise UserError(f"{path} is not an unfused checkpoint of one of the five official networks: {detail}.")


def _check_config(path: Path, config: Any, name: str, layers: dict[int, LayerLayout]) -> None:
    """Compare the strides and activations in `config` with `layers`, because the tensors do not determine them."""
    try:
        config = (parse_yaml(config, f"{path}: cfg_data") if isinstance(config, str) else config) or {}
        rows = [*config.get("backbone", []), *config.get("head", [])]
        # A row is [source, repeats, block, arguments]. The arguments of a convolution are [channels, kernel size,
        # stride, padding, groups, activation].
        arguments = [[str(item).replace(" ", "") for item in row[3]] for row in rows]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path}: cfg_data is not a list of layers, so the network cannot be checked.") from error
    for index, layer in layers.items():
        if index >= len(rows) or layer.stride is None:
            continue
        stride = arguments[index][2] if len(arguments[index]) > 2 else "1"
        activation_arguments = [
            item for item in arguments[index][3:] if item.lower() == "false" or item.startswith("nn.")
        ]
        activation = _CONFIG_ACTIVATIONS.get(activation_arguments[-1] if activation_arguments else "true")
        if (stride, activation) != (str(layer.stride), layer.activation):
            raise UserError(
                f"{path} has {name}'s tensors, but cfg_data describes layer {index} as {rows[index]!r:.200}, where "
                f"{name} has stride {layer.stride} and {layer.activation}. "
                "Only the five official networks can be read."
            )


def _fold_pixel_range(path: Path, pixel_range: Any, weights: dict[str, np.ndarray]) -> None:
    """Scale the first layer's kernels in `weights`, trained on 0 to `pixel_range`, for input from 0 to 255."""
    if not isinstance(pixel_range, (int, float)) or pixel_range not in (1, 255):
        raise UserError(f"{path}: pixel_range is {reprlib.repr(pixel_range)}, but only 1 and 255 are supported.")
    for key, tensor in weights.items():
        if key.startswith(_FIRST_LAYER_PREFIX) and tensor.ndim == 4:
            weights[key] = tensor * np.float32(pixel_range / 255)


def _parse_class_names(path: Path, names: Any) -> tuple[str, ...] | None:
    if not (isinstance(names, (list, tuple)) and names):
        return None
    try:
        # The official dataset files are YAML, in which a name can parse as a number or a boolean.
        return validate_model_classes([str(name) if isinstance(name, (int, float)) else name for name in names])
    except ValueError as error:
        raise UserError(f"{path}: class_names is corrupt ({error}). Copy or download it again.") from error
