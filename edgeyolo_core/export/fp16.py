"""Conversion of a model file to FP16 weights, which halves its size."""

from __future__ import annotations

import numpy as np
import onnx

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.backends.output_comparison import (
    TOLERANCES,
    compare_outputs,
    compute_reference_candidates,
    create_validation_images,
)
from edgeyolo_core.backends.tensor_ranges import measure_ranges
from edgeyolo_core.backends.tensorrt.fp16 import convert_convolutions_to_fp16
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.model_file.format import ModelFile

_FP16_MAX = float(np.finfo(np.float16).max)
_FP32_HINT = "Nothing was written. Export it in fp32, and run it with precision fp32."


def convert_to_fp16(model: ModelFile) -> onnx.ModelProto:
    """Return the graph of the FP32 `model` with its convolutional subgraph in FP16.

    Raises:
        UserError: On the validation images, an activation overflows FP16 or the outputs exceed the FP16 tolerance.
    """
    images = create_validation_images(model.info.default_wh)[np.arange(model.fixed_batch or 2) % 2]
    # A CPU computes an FP16 graph in FP32, so the comparison below would show no overflow.
    peak = _measure_max_activation(model.to_onnx(None), images)
    if peak > _FP16_MAX:
        raise UserError(
            f"A layer's output reaches {peak:,.0f}, and fp16 overflows above {_FP16_MAX:,.0f}. {_FP32_HINT}"
        )
    fp16_model = convert_convolutions_to_fp16(model.to_onnx(None))
    candidates = load_graph(fp16_model, "the exported model")(images)
    comparison = compare_outputs(candidates, compute_reference_candidates(model, images), TOLERANCES["fp16"])
    if not comparison.passed:
        raise UserError(f"In fp16, {comparison}. {_FP32_HINT}")
    return fp16_model


def _measure_max_activation(model: onnx.ModelProto, images: np.ndarray) -> float:
    tensor_names = [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
    return float(np.abs(measure_ranges(model, tensor_names, [images])).max())
