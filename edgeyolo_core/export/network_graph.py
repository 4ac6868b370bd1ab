"""Assembly and verification of a model from the ONNX graph of a fused `Network`."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import onnx

from edgeyolo_core.export.assemble import assemble_model
from edgeyolo_core.export.verification import verify_model
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates, build_xyxy

# The input size is symbolic, so a larger image verifies no more. This one has more cells than TopK keeps.
_MAX_VERIFIED_SIDE = 384


def assemble_and_verify(
    fused: onnx.ModelProto, info: ModelInfo, predict_unfused: Callable[[np.ndarray], np.ndarray]
) -> onnx.ModelProto:
    """Return the model for `fused`, with symbolic batch and size, after verifying it at two input shapes.

    Args:
        fused: A graph that outputs decoded boxes, class logits and, optionally, objectness logits.
        info: The metadata to embed.
        predict_unfused: The reference implementation: `Network.predict` on float32 NCHW arrays.

    Raises:
        UserError: The model's outputs differ from those of `predict_unfused`.
    """
    model = assemble_model(fused, _decode_candidates, info, ("batch", "height", "width", 3))

    def run_reference(images: np.ndarray) -> np.ndarray:
        return predict_unfused(np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32))

    width, height = (min(side, _MAX_VERIFIED_SIDE) for side in info.default_wh)
    verify_model(model, run_reference, 1, (width, height))
    verify_model(model, run_reference, 2, (5 * info.stride, 3 * info.stride))
    return model


def _decode_candidates(op: GraphBuilder, output_names: Sequence[str]) -> str:
    boxes, class_logits, *objectness = output_names
    xyxy = build_xyxy(op, op.slice_columns(boxes, 0, 2), op.slice_columns(boxes, 2, 4))
    return build_candidates(op, xyxy, class_logits, objectness[0] if objectness else None, apply_sigmoid=True)
