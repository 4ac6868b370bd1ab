"""Conversion of an official EdgeYOLO checkpoint to ONNX, without torch."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.common.settings import check_stride
from edgeyolo_core.export.assemble import lift_constants
from edgeyolo_core.export.network_graph import assemble_and_verify
from edgeyolo_core.model_file.class_names import require_class_names
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.models.checkpoints.official import OFFICIAL_SIZE_WH, OfficialCheckpoint
from edgeyolo_core.models.checkpoints.official_archive import FUSED_MEMBER, FUSION_MEMBER, UNFUSED_MEMBER, read_member


def convert_official(
    source: Path, checkpoint: OfficialCheckpoint, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None
) -> onnx.ModelProto:
    """Return the verified model for `checkpoint`, which was read from `source`.

    `classes` and `size_wh` override the checkpoint's class names and the default input size.

    Raises:
        UserError: `classes` or `size_wh` does not fit the network, or the model fails verification.
    """
    class_names = require_class_names(classes or checkpoint.classes, checkpoint.class_count, source)
    info = ModelInfo(class_names, size_wh or OFFICIAL_SIZE_WH, checkpoint.origin)
    check_stride(info.default_wh, info.stride)
    fused = _bind_weights(checkpoint.name, FUSED_MEMBER, fuse_weights(checkpoint.name, checkpoint.weights))
    predict_unfused = load_graph(_bind_weights(checkpoint.name, UNFUSED_MEMBER, checkpoint.weights), str(source))
    return assemble_and_verify(fused, info, predict_unfused)


def fuse_weights(network_name: str, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the state_dict that `Network.fuse` produces from `weights`, by evaluating its traced graph in NumPy.

    `network_name` selects the official network whose graph is evaluated.
    """
    # Imported here, since it slows the start of every other export, and of `eval`.
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load_model_from_string(read_member(network_name, FUSION_MEMBER)))
    # A negative variance produces NaN, which the comparison with the unfused network reports.
    with np.errstate(all="ignore"):
        outputs = evaluator.run(None, {f"unfused.{key}": array for key, array in weights.items()})
    return dict(zip(evaluator.output_names, outputs))


def _bind_weights(network_name: str, member: str, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Load a weightless graph, and turn each input but the first into an initializer."""
    model = onnx.load_model_from_string(read_member(network_name, member))
    for value in model.graph.input[1:]:
        # The traced module has the network as its attribute `network`.
        model.graph.initializer.append(numpy_helper.from_array(weights[value.name.partition(".")[2]], value.name))
    lift_constants(model.graph)
    return model
