"""Creation of a new run's network: pretrained for fine-tuning, or randomly initialized."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.evaluation.coco_metrics import match_class_names
from edgeyolo_core.export.yolox_recovery import recover_yolox_checkpoint
from edgeyolo_core.model_zoo.registry import resolve_checkpoint_path
from edgeyolo_core.models.backbones.mobilenet import MobileNet
from edgeyolo_core.models.catalog import CATALOG, format_network_name
from edgeyolo_core.models.checkpoints.native import Checkpoint, load_checkpoint
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.imagenet_weights import download_weights, load_imagenet_weights
from edgeyolo_core.models.necks.slim import SlimNeck
from edgeyolo_core.models.network import Network
from edgeyolo_core.training.recipe import Recipe

log = logging.getLogger(__name__)

# The keys of `NETWORKS` by their command-line spelling.
_NETWORK_KEYS = {format_network_name(name): name for name in NETWORKS}


@dataclass(frozen=True)
class InitialModel:
    """The network that a run starts from, with its key in `NETWORKS` and its default input size and tile size."""

    name: str
    network: Network
    size_wh: tuple[int, int]
    is_pretrained: bool
    tile: int = 0


def create_initial_model(recipe: Recipe, classes: tuple[str, ...]) -> InitialModel:
    """Seed torch, and build or load `recipe.model` with a head for `classes`.

    A pretrained head keeps the weights of the classes whose names match.

    Raises:
        UserError: The model is unknown or not trainable, or a recipe key contradicts it.
    """
    torch.manual_seed(recipe.seed)
    if name := _NETWORK_KEYS.get(recipe.model.replace("_", "-")):
        return _create_untrained_model(name, recipe, len(classes))
    return _load_pretrained_model(recipe, classes)


def load_pretrained_checkpoint(model: str) -> Checkpoint:
    """Load `model`: a known name, or the path of a checkpoint or of a YOLOX model file.

    Raises:
        UserError: `model` is unknown, invalid or not trainable, or its download failed.
    """
    path = resolve_checkpoint_path(model, _NETWORK_KEYS)
    return recover_yolox_checkpoint(path) if path.suffix.lower() == ".onnx" else load_checkpoint(path)


def _load_pretrained_model(recipe: Recipe, classes: tuple[str, ...]) -> InitialModel:
    if recipe.imagenet:
        raise UserError(f"imagenet is true, but {recipe.model} is already pretrained. Use it with model=edgeyolo-nano.")
    checkpoint = load_pretrained_checkpoint(recipe.model)
    network = checkpoint.network
    for key, requested in recipe.get_variant_overrides().items():
        stored = getattr(network.variant, key)
        if requested != stored and not (key == "neck" and isinstance(network.neck, SlimNeck)):
            raise UserError(
                f"{key} is {requested!r}, but {recipe.model} was trained with {stored!r}. Remove {key}, or train from "
                f"scratch with --model {format_network_name(checkpoint.name)}."
            )
    stored_classes = checkpoint.classes or ()
    # The class names in an official checkpoint can be stale.
    if len(stored_classes) != network.class_count:
        stored_classes = ()
    class_map = match_class_names(classes, stored_classes)
    network.remap_classes(class_map)
    pretrained_classes = [name for name, stored_id in zip(classes, class_map) if stored_id is not None]
    log.info("Fine-tuning %s. Pretrained classes: %s.", recipe.model, ", ".join(pretrained_classes) or "none")
    return InitialModel(checkpoint.name, network, checkpoint.size_wh, is_pretrained=True, tile=checkpoint.tile)


def _create_untrained_model(name: str, recipe: Recipe, class_count: int) -> InitialModel:
    network = Network(NETWORKS[name], class_count, recipe)
    backbone = network.backbone
    if recipe.imagenet:
        if not isinstance(backbone, MobileNet):
            raise UserError(
                "imagenet is true, but only edgeyolo-nano and edgeyolo-nano-slim have ImageNet weights, not "
                f"{recipe.model}."
            )
        load_imagenet_weights(backbone, download_weights(backbone.imagenet_weights))
    elif recipe.freeze in ("stem", "backbone"):
        raise UserError(f"freeze is {recipe.freeze}, but {recipe.model} starts from random weights. Set freeze=auto.")
    else:
        log.info("Training %s from random weights.", recipe.model)
    side = CATALOG[name].input_side
    return InitialModel(name, network, (side, side), is_pretrained=recipe.imagenet)
