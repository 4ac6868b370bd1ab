"""Importer for PP-YOLOE and PP-YOLOE+, exported from PaddleDetection with paddle2onnx.

The two have the same graph but different input normalization, which comes from infer_cfg.yml or from the user.
"""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.yaml_io import read_yaml
from edgeyolo_core.export.assemble import IMAGENET_NORMALIZATION, RgbNormalization
from edgeyolo_core.export.importers.graph_rewrites import truncate_graph
from edgeyolo_core.export.importers.source_model import SourceModel
from edgeyolo_core.export.importers.wrapping import (
    DEFAULT_SIZE_WH,
    ModelLayout,
    create_predictions,
    decode_xyxy_candidates,
    parse_xyxy_outputs,
    wrap_source_model,
)
from edgeyolo_core.model_file.format import validate_input_size, validate_model_classes
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates

log = logging.getLogger(__name__)

_EXPORT_HINT = (
    "Export it in PaddleDetection's directory: python tools/export_model.py -c CONFIG.yml -o weights=MODEL.pdparams "
    "exclude_nms=True, then paddle2onnx --model_dir output_inference/CONFIG --model_filename model.pdmodel "
    "--params_filename model.pdiparams --opset_version 13 --save_file output_inference/CONFIG/model.onnx"
)
_CONFIG_FILE_NAME = "infer_cfg.yml"
_IDENTITY_NORMALIZATION = RgbNormalization(std=(1.0, 1.0, 1.0))
_EDITION_NORMALIZATIONS = {"original": IMAGENET_NORMALIZATION, "plus": RgbNormalization()}


def import_ppyoloe(
    path: Path, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None, edition: str | None = None
) -> onnx.ModelProto:
    """Convert a PP-YOLOE export, with the infer_cfg.yml in its directory if there is one.

    Args:
        path: The ONNX file.
        classes: Class names that override those in infer_cfg.yml.
        size_wh: A default input size, in pixels, that overrides the export's.
        edition: "original" or "plus", which selects the normalization. None reads it from infer_cfg.yml.

    Raises:
        UserError: The layout is unsupported, or the normalization is unknown or contradictory.
    """
    source = SourceModel.read(path, "PP-YOLOE", _EXPORT_HINT)
    _remove_postprocessing(source)
    _, fixed_wh = source.get_input_shape()
    default_wh = fixed_wh or DEFAULT_SIZE_WH
    config_normalization = None
    config_classes = None
    config_path = path.with_name(_CONFIG_FILE_NAME)
    if config_path.exists():
        config_normalization, default_wh, config_classes = _read_config(config_path)
        if fixed_wh not in (None, default_wh):
            raise UserError(
                f"The target_size in {config_path} differs from the input size of {path.name}. Use the file that was "
                "exported with the model."
            )
        log.info("Using the normalization and the class names in %s.", config_path)
    normalization = _select_normalization(source, config_normalization, edition)
    layout = ModelLayout(
        partial(_parse_outputs, source), _decode_candidates, normalization, fit="stretch", default_wh=default_wh
    )
    return wrap_source_model(source, layout, classes or config_classes, size_wh)


def _remove_postprocessing(source: SourceModel) -> None:
    graph = source.model.graph
    if nms_node := source.find_nms_node():
        # Any node between the rescaling Div and the NMS has transformed the boxes for the NMS.
        if not any(node.op_type == "Div" and node.output[0] == nms_node.input[0] for node in graph.node):
            source.reject_embedded_nms()
        truncate_graph(graph, nms_node.input[:2])
    # The host rescales boxes to the source image, so the graph keeps them in input pixels.
    for value in [value for value in graph.input if value.name == "scale_factor"]:
        graph.initializer.append(numpy_helper.from_array(np.ones((1, 2), np.float32), value.name))
        graph.input.remove(value)


def _select_normalization(
    source: SourceModel, configured: RgbNormalization | None, edition: str | None
) -> RgbNormalization:
    graph = source.model.graph
    config_path = source.path.with_name(_CONFIG_FILE_NAME)
    # With fuse_normalize, a Mul or Div consumes the input. Otherwise a convolution does.
    if any(node.op_type in ("Mul", "Div") and graph.input[0].name in node.input for node in graph.node):
        if configured not in (None, _IDENTITY_NORMALIZATION):
            raise UserError(
                f"{source.path} normalizes its input, and {config_path} would normalize it again. Use the file that "
                "was exported with the model, or remove it."
            )
        return _IDENTITY_NORMALIZATION
    if edition is None:
        if configured is None:
            raise UserError(
                f"{source.path} may be PP-YOLOE or PP-YOLOE+, which differ in input normalization. Copy the export's "
                f"{_CONFIG_FILE_NAME} to its directory, or pass --from ppyoloe-original or --from ppyoloe-plus."
            )
        return configured
    requested = _EDITION_NORMALIZATIONS[edition]
    if configured and not np.allclose([configured.mean, configured.std], [requested.mean, requested.std], atol=0.01):
        raise UserError(
            f"The normalization in {config_path} differs from that of ppyoloe-{edition}. Pass --from ppyoloe to use "
            "the file's, or remove the file."
        )
    return requested


def _read_config(path: Path) -> tuple[RgbNormalization, tuple[int, int], tuple[str, ...] | None]:
    """Return the normalization, the input size as (width, height), and any class names in an infer_cfg.yml."""
    config = read_yaml(path)
    try:
        steps = {step["type"]: step for step in config["Preprocess"]}
        unsupported = sorted(steps.keys() - {"Resize", "NormalizeImage", "Permute"})
        if unsupported or _parse_boolean(steps["Resize"]["keep_ratio"]):
            raise UserError(
                f"{path} requires {unsupported[0] if unsupported else 'keep_ratio'}, but only PP-YOLOE's resize "
                f"without padding is supported. {_EXPORT_HINT}"
            )
        height, width = map(int, steps["Resize"]["target_size"])
        normalization = _IDENTITY_NORMALIZATION
        if "NormalizeImage" in steps:
            normalization = _parse_normalization(steps["NormalizeImage"])
        class_names = validate_model_classes(config["label_list"]) if config.get("label_list") else None
        return normalization, validate_input_size((width, height)), class_names
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a valid PaddleDetection config: {problem}. Copy it from the export.") from error


def _parse_normalization(step: dict[str, Any]) -> RgbNormalization:
    scale = 255.0 if _parse_boolean(step.get("is_scale", "true")) else 1.0
    norm_type = step.get("norm_type", "mean_std")
    if norm_type == "none":
        return RgbNormalization(std=(scale,) * 3)
    mean, std = (tuple(scale * float(value) for value in step[key]) for key in ("mean", "std"))
    if norm_type != "mean_std" or len(mean) != 3 or len(std) != 3 or not all(value > 0 for value in std):
        raise ValueError("NormalizeImage needs a norm_type of mean_std or none, three means and three positive std")
    return RgbNormalization(mean, std)


def _parse_boolean(text: str) -> bool:
    lowercase = str(text).lower()
    if lowercase not in ("true", "false"):
        raise ValueError(f"{text!r} is neither true nor false")
    return lowercase == "true"


def _parse_outputs(source: SourceModel, outputs: Sequence[np.ndarray], size_wh: tuple[int, int]) -> np.ndarray:
    if len(outputs) == 1 and outputs[0].ndim == 3 and outputs[0].shape[2] > 4:
        return parse_xyxy_outputs(outputs, size_wh)
    if len(outputs) == 2:
        xyxy, class_scores = outputs
        if class_scores.ndim == 3 and xyxy.shape[1:] == (class_scores.shape[2], 4):
            return create_predictions(xyxy[0], class_scores[0].T)
    raise source.create_shape_error(outputs, size_wh, "(batch, boxes, 4) and (batch, classes, boxes)")


def _decode_candidates(class_count: int, op: GraphBuilder, output_names: Sequence[str]) -> str:
    if len(output_names) == 1:
        return decode_xyxy_candidates(class_count, op, output_names)
    return build_candidates(op, output_names[0], output_names[1], classes_first=True)
