"""The entry point of export: converts any supported source format to a model file."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Callable, Optional, Tuple

import onnx

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.common.dependencies import format_install_hint, is_installed
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import check_stride
from edgeyolo_core.export.from_official import convert_official
from edgeyolo_core.export.importers.darknet.importer import import_darknet
from edgeyolo_core.export.importers.ppyoloe import import_ppyoloe
from edgeyolo_core.export.importers.ultralytics import import_ultralytics
from edgeyolo_core.export.importers.yolov7 import import_yolov7
from edgeyolo_core.export.importers.yolox import import_yolox
from edgeyolo_core.export.lint import lint_for_tensorrt
from edgeyolo_core.model_file.class_names import require_class_names
from edgeyolo_core.model_file.format import METADATA_KEY, ModelFile
from edgeyolo_core.models.checkpoints.official import parse_official_checkpoint
from edgeyolo_core.models.checkpoints.torch_file import is_native_checkpoint, is_yolox_checkpoint, read_torch_file

CHECKPOINT_SUFFIXES = (".pth", ".pt")

# Maps a source path, class names and a default input size to a model. It validates the size against the model's stride.
Converter = Callable[[Path, Optional[Tuple[str, ...]], Optional[Tuple[int, int]]], onnx.ModelProto]


def convert_model(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    source_format: str | None = None,
    classes: tuple[str, ...] | None = None,
    size_wh: tuple[int, int] | None = None,
) -> None:
    """Convert `source` to an FP32 model file, or copy a model file with new metadata.

    Args:
        source: The path of a checkpoint, a model file or a third-party model.
        destination: The path of the model file to write.
        source_format: A key of `CONVERTERS`. Only a third-party model requires it.
        classes: Class names that override the source's.
        size_wh: A default input size, in pixels, that overrides the source's.

    Raises:
        UserError: The source is invalid or unsupported, or the result fails verification. No file is written.
    """
    source_path = Path(source)
    destination_path = Path(destination)
    validate_destination(source_path, destination_path)
    converter = _select_converter(source_path, source_format)
    write_model(converter(source_path, classes, size_wh), source_path, destination_path)


def validate_destination(source: Path, destination: Path) -> None:
    """Raise `UserError` if writing `destination` would overwrite `source`."""
    if destination.exists() and destination.samefile(source):
        raise UserError(f"{destination} is the source itself. Choose another output path.")


def write_model(model: onnx.ModelProto, source: Path, destination: Path) -> None:
    """Write `model` to `destination` atomically.

    Raises:
        UserError: TensorRT 8.5 or the model file loader would reject `model`. The message names `source`.
    """
    if problems := lint_for_tensorrt(model):
        raise UserError(f"{source} would not run on a Jetson's TensorRT 8.5: {'; '.join(problems[:3])}.")
    write_atomically(destination, ModelFile.parse(model.SerializeToString(), source).content)


def _select_converter(source: Path, source_format: str | None) -> Converter:
    if source_format:
        return CONVERTERS[source_format]
    return _convert_checkpoint if source.suffix.lower() in CHECKPOINT_SUFFIXES else _replace_metadata


def _convert_checkpoint(
    source: Path, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None
) -> onnx.ModelProto:
    content = read_torch_file(source)
    if is_yolox_checkpoint(content):
        if not is_installed("torch"):
            raise UserError(
                f"{source} is a YOLOX checkpoint, so exporting it needs torch, which is not installed. Import YOLOX's "
                f"ONNX file with --from yolox instead. {format_install_hint('torch')}"
            )
    elif not is_native_checkpoint(content):
        return convert_official(source, parse_official_checkpoint(source, content), classes, size_wh)
    elif not is_installed("torch"):
        raise UserError(
            f"{source} was written by `edgeyolo train`, so exporting it needs torch, which is not installed. Use the "
            f"run's best.onnx, or export it on another machine. {format_install_hint('torch')}"
        )
    from edgeyolo_core.export.from_torch import convert_native_checkpoint

    return convert_native_checkpoint(source, content, classes, size_wh)


def _replace_metadata(
    source: Path, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None
) -> onnx.ModelProto:
    """Return the unchanged graph of the model file `source`, with `classes` and `size_wh` if they are given."""
    model_file = ModelFile.read(source)
    info = model_file.info
    check_stride(size_wh or info.default_wh, info.stride)
    if size_wh and model_file.fixed_wh not in (None, size_wh):
        raise UserError(f"{source} runs only at {info.default_wh[0]}x{info.default_wh[1]}. Omit --size.")
    class_names = require_class_names(classes or info.classes, len(info.classes), source)
    new_info = replace(info, classes=class_names, default_wh=size_wh or info.default_wh)
    model = model_file.to_onnx(None)
    # Loading validates the graph, which the later steps assume to be well formed.
    load_graph(model, str(source))
    onnx.helper.set_model_props(model, {METADATA_KEY: new_info.to_json()})
    return model


CONVERTERS: dict[str, Converter] = {
    "edgeyolo": _convert_checkpoint,
    "darknet": import_darknet,
    "ppyoloe": import_ppyoloe,
    "ppyoloe-original": partial(import_ppyoloe, edition="original"),
    "ppyoloe-plus": partial(import_ppyoloe, edition="plus"),
    "ultralytics": import_ultralytics,
    "yolov7": import_yolov7,
    "yolox": import_yolox,
}
