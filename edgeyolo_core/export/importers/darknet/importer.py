"""Importer that builds an ONNX graph directly from a Darknet cfg file and its weights."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import MAX_INPUT_SIDE, check_stride
from edgeyolo_core.export.assemble import RgbNormalization, assemble_model
from edgeyolo_core.export.importers.darknet.cfg import read_cfg
from edgeyolo_core.export.importers.darknet.heads import decode_heads
from edgeyolo_core.export.importers.darknet.layers import IMAGE_TENSOR_NAME, DarknetGraph
from edgeyolo_core.export.importers.darknet.weights import read_weights
from edgeyolo_core.model_file.class_name_files import read_class_names
from edgeyolo_core.model_file.class_names import resolve_class_names
from edgeyolo_core.model_file.format import ModelInfo

log = logging.getLogger(__name__)


def import_darknet(path: Path, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None) -> onnx.ModelProto:
    """Convert a Darknet model.

    Args:
        path: The .cfg file or the .weights file. The other must have the same directory and stem.
        classes: Class names that override those of a .names file in that directory.
        size_wh: A default input size, in pixels, that overrides the cfg's.

    Raises:
        UserError: A file is missing or invalid, or the cfg has an unsupported layer or key.
    """
    cfg_path = _require_sibling(path, ".cfg") if path.suffix.lower() == ".weights" else path
    net, sections = read_cfg(cfg_path)
    # The other keys of [net] affect only training.
    net.require_values(channels=3)
    cfg_wh = (net.get_integer("width"), net.get_integer("height"))
    fit = "letterbox" if net.get_flag("letter_box") else "stretch"
    if max(cfg_wh) > MAX_INPUT_SIDE:
        key = "width" if cfg_wh[0] > MAX_INPUT_SIDE else "height"
        raise net.create_error(f"exceeds the limit of {MAX_INPUT_SIDE}. Reduce it, which needs no retraining.", key)
    network = DarknetGraph(sections)
    if not (network.heads and network.convolutions):
        raise UserError(f"{cfg_path} has no [yolo] layer, so it is not a detector or is truncated. Use a complete cfg.")
    default_wh = size_wh or cfg_wh
    check_stride(default_wh, network.stride)
    weights_path = _require_sibling(path, ".weights") if cfg_path == path else path
    weights = read_weights(weights_path, cfg_path, network.convolutions)
    # Darknet takes nms_kind from the last head.
    last_head = network.heads[-1]
    class_count = last_head.class_count
    class_names = resolve_class_names(classes or _read_sibling_names(cfg_path, class_count), class_count, cfg_path)
    origin = f"Darknet from {cfg_path.name}"
    info = ModelInfo(class_names, default_wh, origin, network.stride, fit=fit, nms_kind=last_head.nms_kind)

    inputs = [helper.make_tensor_value_info(IMAGE_TENSOR_NAME, TensorProto.FLOAT, None)]
    outputs = [helper.make_tensor_value_info(head.tensor_name, TensorProto.FLOAT, None) for head in network.heads]
    graph = helper.make_graph(network.op.nodes, "darknet", inputs, outputs, [*weights, *network.op.constants])
    decode = partial(decode_heads, network.heads)
    return assemble_model(helper.make_model(graph), decode, info, ("batch", "height", "width", 3), RgbNormalization())


def _find_siblings(path: Path, suffix: str) -> tuple[Path | None, list[Path]]:
    """Return the sibling with the stem of `path`, and all visible siblings, that have `suffix` in any case."""
    files = [file for file in sorted(path.parent.iterdir()) if file.suffix.lower() == suffix and file.is_file()]
    # The reversed order prefers m.weights to m.WEIGHTS.
    same_stem = next((file for file in reversed(files) if file.stem == path.stem), None)
    # macOS writes a hidden AppleDouble file, ._NAME, for each file on a USB drive.
    return same_stem, [file for file in files if not file.name.startswith(".")]


def _require_sibling(path: Path, suffix: str) -> Path:
    same_stem, siblings = _find_siblings(path, suffix)
    if same_stem:
        return same_stem
    message = f"{path} needs {path.stem}{suffix} in its directory. Copy or link the model's {suffix} file to that name."
    if siblings:
        message += f" The directory contains: {', '.join(sibling.name for sibling in siblings)}."
    raise UserError(message)


def _read_sibling_names(cfg_path: Path, class_count: int) -> tuple[str, ...] | None:
    same_stem, siblings = _find_siblings(cfg_path, ".names")
    paths = [same_stem] if same_stem else siblings
    if not paths:
        return None
    if len(paths) > 1:
        file_names = ", ".join(path.name for path in paths)
        raise UserError(f"{cfg_path} has {file_names} in its directory. Choose one with --classes.")
    class_names = read_class_names(paths[0])
    if len(class_names) != class_count:
        raise UserError(
            f"{cfg_path} predicts {class_count} classes, but {paths[0]} lists {len(class_names)}. Pass --classes FILE."
        )
    log.info("Using the class names in %s.", paths[0])
    return class_names
