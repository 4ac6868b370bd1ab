"""Inference with the teacher of knowledge distillation: a torch network on the training device, or a model file."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from edgeyolo_core.backends.cpu_graph import load_multi_output_graph
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.export.convert import CHECKPOINT_SUFFIXES
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.intermediate_outputs import expose_feature_maps
from edgeyolo_core.model_zoo.registry import KNOWN_MODELS, STARTER, resolve_model_path
from edgeyolo_core.training.device import convert_to_network_input, copy_to_device
from edgeyolo_core.training.initialization import load_pretrained_checkpoint
from edgeyolo_core.training.validation import convert_to_candidates


class TeacherModel(NamedTuple):
    """A loaded teacher."""

    classes: tuple[str, ...]
    device: torch.device
    """The device that computes its outputs."""
    compute_outputs: Callable[[Tensor], list[Tensor]]
    """Maps BGR uint8 pixels on the CPU, of shape (batch, height, width, 3), to tensors on the training device: the
    candidates of all cells in cell order, then the input feature maps of the last convolutions."""


def load_teacher_model(model: str, device: torch.device) -> TeacherModel:
    """Load `model`, a path or a model name, for training on `device`.

    A model file runs on the CPU, so on a GPU a name or a YOLOX model file selects its torch network.

    Raises:
        UserError: `model` cannot be loaded, or is not an FP32 model with a dynamic batch and input size.
    """
    is_name = model == STARTER or model in KNOWN_MODELS
    if expand_user_path(model).suffix.lower() in CHECKPOINT_SUFFIXES or (is_name and device.type != "cpu"):
        return _load_checkpoint_teacher(model, device)
    if device.type != "cpu":
        # Any other model file has no torch network. If it is invalid, loading it below reports why.
        with suppress(UserError):
            return _load_checkpoint_teacher(model, device)
    return _load_model_file_teacher(model, device)


def _load_checkpoint_teacher(model: str, device: torch.device) -> TeacherModel:
    checkpoint = load_pretrained_checkpoint(model)
    network = checkpoint.network.fuse().to(device)
    feature_maps = network.capture_predictor_inputs()

    @torch.no_grad()
    def compute_outputs(pixels: Tensor) -> list[Tensor]:
        feature_maps.clear()
        return [convert_to_candidates(network.predict(convert_to_network_input(pixels, device))), *feature_maps]

    # The class names in an official checkpoint can be missing or stale.
    classes = checkpoint.classes or ()
    return TeacherModel(classes if len(classes) == network.class_count else (), device, compute_outputs)


def _load_model_file_teacher(model: str, device: torch.device) -> TeacherModel:
    model_file = ModelFile.read(resolve_model_path(model))
    if model_file.fixed_batch or model_file.fixed_wh:
        raise UserError(
            f"The teacher {model} has a fixed batch size or input size. Export it with both dimensions dynamic."
        )
    if model_file.precision != "fp32":
        raise UserError(f"The teacher {model} is {model_file.precision}, but must be fp32. Use the fp32 model.")
    run_graph = load_multi_output_graph(expose_feature_maps(model_file.to_onnx(None)), model, torch.get_num_threads())

    def compute_outputs(pixels: Tensor) -> list[Tensor]:
        return [copy_to_device(torch.from_numpy(output), device) for output in run_graph(pixels.numpy())]

    return TeacherModel(model_file.info.classes, torch.device("cpu"), compute_outputs)
