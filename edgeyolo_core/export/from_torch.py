"""Conversion of a native checkpoint to ONNX, by tracing with torch."""

from __future__ import annotations

import copy
import io
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from edgeyolo_core.export.assemble import OPSET, lift_constants
from edgeyolo_core.export.network_graph import assemble_and_verify
from edgeyolo_core.model_file.class_names import require_class_names
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.models.checkpoints.native import parse_checkpoint
from edgeyolo_core.models.network import Network


def convert_native_checkpoint(
    source: Path, content: Any, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None
) -> onnx.ModelProto:
    """Return the verified model for a native or YOLOX checkpoint. `content` is the result of `read_torch_file(source)`.

    `classes` and `size_wh` override the checkpoint's class names and default input size.

    Raises:
        UserError: The checkpoint is invalid, `classes` or `size_wh` does not fit it, or the model fails verification.
    """
    checkpoint = parse_checkpoint(source, content)
    network = checkpoint.network
    class_names = require_class_names(classes or checkpoint.classes, network.class_count, source)
    info = network.spec.create_model_info(class_names, size_wh or checkpoint.size_wh, checkpoint.origin)
    return convert_network(network, replace(info, tile=checkpoint.tile))


def convert_network(network: Network, info: ModelInfo) -> onnx.ModelProto:
    """Export a fused copy of `network` with the metadata `info`. Raise `UserError` if it differs from `network`."""

    @torch.inference_mode()
    def predict_unfused(pixels: np.ndarray) -> np.ndarray:
        return network.predict(torch.from_numpy(pixels)).numpy()

    return assemble_and_verify(trace_network(copy.deepcopy(network).fuse()), info, predict_unfused)


class _ExportWrapper(nn.Module):
    """Returns the network's outputs as a list: decoded boxes, class logits and, optionally, objectness logits."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> list[Tensor]:
        (prediction,) = self.network(pixels)
        outputs = [prediction.boxes, prediction.classes]
        if prediction.objectness is not None:
            outputs.append(prediction.objectness)
        return outputs


def trace_network(network: Network) -> onnx.ModelProto:
    """Trace `network` to a graph with the outputs that `assemble_and_verify` expects."""
    output_names = ["boxes", "classes"]
    if network.head.has_objectness:
        output_names.append("objectness")
    return trace_on_pixels(_ExportWrapper(network), output_names)


def trace_on_pixels(module: nn.Module, output_names: list[str], **options: Any) -> onnx.ModelProto:
    """Trace `module` from NCHW images to (batch, cells, columns) outputs, with symbolic batch, height and width.

    `output_names` names the graph outputs. `options` go to `torch.onnx.export`.
    """
    dynamic_axes = {
        "pixels": {0: "batch", 2: "height", 3: "width"},
        **{name: {0: "batch", 1: "cells"} for name in output_names},
    }
    inputs = {"pixels": torch.zeros(1, 3, 128, 128)}
    return trace_module(module, inputs, output_names, dynamic_axes=dynamic_axes, **options)


def trace_module(
    module: nn.Module, inputs: dict[str, Tensor], output_names: list[str], **options: Any
) -> onnx.ModelProto:
    """Trace `module` in evaluation mode to an ONNX graph at `OPSET`, with the outputs `output_names`.

    `inputs` are the positional arguments of `module`, by graph input name. `options` go to `torch.onnx.export`.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but its successor cannot write opset 13.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=list(inputs),
            output_names=output_names,
            **options,
        )
    traced = onnx.load_model_from_string(buffer.getvalue())
    assert [opset.version for opset in traced.opset_import] == [OPSET]
    lift_constants(traced.graph)
    return traced
