"""The self-describing ONNX file to which every model is converted. docs/models.md specifies the format."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Iterable

import onnx

from edgeyolo_core.common.detector_settings import NMS_KINDS, TILE_SIZE
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.settings import DEFAULT_STRIDE, MAX_CLASSES, MAX_INPUT_SIDE
from edgeyolo_core.common.text_io import INVALID_CHARACTER, MAX_NAME_LENGTH, read_bytes
from edgeyolo_core.model_file.cpu_quantization import CpuQuantization
from edgeyolo_core.model_file.onnx_loader import MAX_MODEL_BYTES, find_unsupported_feature, parse_onnx

FORMAT_VERSION = 1
METADATA_KEY = "edgeyolo_ros"
INPUT_NAME = "images"
OUTPUT_NAME = "candidates"
FIT_MODES = ("letterbox", "stretch")
MAX_CANDIDATES = 100_000
MAX_FIXED_BATCH = 256


@dataclass(frozen=True)
class ModelInfo:
    """The metadata of a model file, which is stored as JSON under `METADATA_KEY`.

    Attributes:
        classes: The class names, by class index.
        default_wh: The default input width and height, in pixels.
        origin: A description of the source of the weights.
        stride: The divisor of every valid input width and height.
        candidates: The number of output rows per image.
        fit: How an image is resized to the input: one of `FIT_MODES`.
        nms_kind: The NMS that the model expects: one of `NMS_KINDS`.
        cpu_quantization: How the CPU backends quantize an INT8 file. With None, they use its Q/DQ pairs.
        tile: The tile size, in frame pixels, for which the model was trained, or 0. It is the default of `tile`.
    """

    classes: tuple[str, ...]
    default_wh: tuple[int, int]
    origin: str
    stride: int = DEFAULT_STRIDE
    candidates: int = 2048
    fit: str = "letterbox"
    nms_kind: str = "iou"
    cpu_quantization: CpuQuantization | None = None
    tile: int = 0

    def to_json(self) -> str:
        """Return the fields and `format_version` as a JSON object."""
        # `origin` contains a file name, which may not be UTF-8.
        values = {"format_version": FORMAT_VERSION, **asdict(self), "origin": INVALID_CHARACTER.sub("?", self.origin)}
        for optional_key in ("cpu_quantization", "tile"):
            if not values[optional_key]:
                del values[optional_key]
        return json.dumps(values, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> ModelInfo:
        """Parse `text`. Raise `ValueError`, `KeyError` or `TypeError` if it is invalid or of another format version."""
        try:
            values = json.loads(text)
        except RecursionError as error:
            raise ValueError("its metadata is nested too deeply") from error
        if values["format_version"] != FORMAT_VERSION:
            raise ValueError(f"format {values['format_version']!r:.60}, but this version reads {FORMAT_VERSION}")
        size_wh = validate_input_size(values["default_wh"])
        classes = validate_model_classes(values["classes"])
        stride = values["stride"]
        candidate_count = values["candidates"]
        if not all(type(value) is int and value > 0 for value in (stride, candidate_count)):
            raise ValueError("stride or candidates is not a positive integer")
        if any(side % stride for side in size_wh):
            raise ValueError(f"the size {size_wh[0]}x{size_wh[1]} is not a multiple of the stride, {stride}")
        if candidate_count > MAX_CANDIDATES:
            raise ValueError(f"{candidate_count:,} candidates, but the limit is {MAX_CANDIDATES:,}")
        if values["fit"] not in FIT_MODES:
            raise ValueError(f"unknown fit {values['fit']!r:.60}")
        nms_kind = values.get("nms_kind", cls.nms_kind)
        if nms_kind not in NMS_KINDS:
            raise ValueError(f"unknown nms_kind {nms_kind!r:.60}")
        origin = INVALID_CHARACTER.sub("?", str(values["origin"]))
        cpu_values = values.get("cpu_quantization")
        cpu_quantization = None if cpu_values is None else CpuQuantization.from_json_object(cpu_values)
        tile = validate_tile_size(values.get("tile", 0))
        return cls(classes, size_wh, origin, stride, candidate_count, values["fit"], nms_kind, cpu_quantization, tile)


def validate_model_classes(names: Any) -> tuple[str, ...]:
    """Return `names` as a tuple. Raise `ValueError` unless they are a non-empty list of strings within the limits."""
    if not (isinstance(names, (list, tuple)) and names and all(isinstance(name, str) for name in names)):
        raise ValueError("no list of class names")
    if len(names) > MAX_CLASSES:
        raise ValueError(f"{len(names):,} classes, but the limit is {MAX_CLASSES:,}")
    for name in names:
        if len(name) > MAX_NAME_LENGTH or INVALID_CHARACTER.search(name):
            raise ValueError(f"the class name {name[:60]!r} is not text of up to {MAX_NAME_LENGTH} characters")
    return tuple(names)


def check_class_names(names: Iterable[str], classes: tuple[str, ...], setting_name: str, model_name: str) -> None:
    """Raise `UserError`, with a suggestion, if one of `names` of `setting_name` is not in `classes` of `model_name`."""
    for name in names:
        if name not in classes:
            hint = format_suggestion(name, classes) or f" It has: {', '.join(classes)}."
            raise UserError(f"{setting_name} names {name!r}, which {model_name} does not have.{hint}")


def validate_tile_size(tile: Any) -> int:
    """Return the stored `tile` as an integer. Raise `ValueError` unless it is 0 or a valid tile size."""
    if type(tile) is not int or not 0 <= tile <= MAX_INPUT_SIDE or not TILE_SIZE.accepts(tile):
        raise ValueError(f"tile is {tile!r:.60}, but must be {TILE_SIZE.description}")
    return tile


def validate_input_size(size_wh: Any, batch_size: int = 1) -> tuple[int, int]:
    """Return `size_wh` as a tuple. Raise `ValueError` unless it and `batch_size` are within the input limits."""
    if not (isinstance(size_wh, (list, tuple)) and [type(side) for side in size_wh] == [int, int]):
        raise ValueError("the size is not two integers")
    width, height = size_wh
    if not all(0 < side <= MAX_INPUT_SIDE for side in size_wh):
        raise ValueError(f"the size is {width}x{height}, where a side must be from 1 to {MAX_INPUT_SIDE}")
    max_batch_size = min(MAX_FIXED_BATCH, MAX_INPUT_SIDE**2 // (width * height))
    if batch_size > max_batch_size:
        raise ValueError(f"a batch size of {batch_size:,}, but the limit is {max_batch_size} at {width}x{height}")
    return width, height


@dataclass(frozen=True, repr=False)
class ModelFile:
    """A validated model file.

    Attributes:
        path: The path, for messages.
        content: The serialized ONNX model.
        info: Its metadata.
        fixed_batch: The static batch size, or None if it is dynamic.
        fixed_wh: The static input width and height, or None if they are dynamic.
        precision: "fp32", "fp16" or "int8".
    """

    path: Path
    content: bytes
    info: ModelInfo
    fixed_batch: int | None
    fixed_wh: tuple[int, int] | None
    precision: str

    @classmethod
    def read(cls, path: Path) -> ModelFile:
        """Read and validate `path`. Raise `UserError` if it is not a valid model file."""
        _reject_other_formats(path)
        return cls.parse(read_bytes(path, MAX_MODEL_BYTES), path)

    @classmethod
    def parse(cls, content: bytes, path: Path) -> ModelFile:
        """Validate `content`. Raise `UserError`, naming `path`, if it is not a valid model file."""
        model = parse_onnx(content, path)
        metadata = get_model_metadata(model)
        if metadata is None:
            raise UserError(
                f"{path} is an ONNX file, but not an edgeyolo_ros model. Convert it: edgeyolo export {path} "
                "-o model.onnx --from PROJECT. `edgeyolo export --help` lists the projects."
            )
        if feature := find_unsupported_feature(model):
            raise UserError(f"{path} has {feature}, and only standard ONNX operators are supported. Export it again.")
        try:
            info = ModelInfo.from_json(metadata)
            fixed_batch, fixed_wh = _validate_graph(model.graph, info)
        except (ValueError, KeyError, TypeError) as error:
            problem = f"its metadata has no {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{path} cannot be read as a model ({problem}). Export it again, or update edgeyolo_ros."
            ) from error
        return cls(path, content, info, fixed_batch, fixed_wh, detect_precision(model))

    @property
    def sha256(self) -> str:
        """The hexadecimal SHA-256 digest of `content`."""
        return hashlib.sha256(self.content).hexdigest()

    def check_class_names(self, names: Iterable[str], setting_name: str = "classes") -> None:
        """Raise `UserError`, with a suggestion, if one of `names`, from `setting_name`, is not a class of the model."""
        check_class_names(names, self.info.classes, setting_name, self.path.name)

    def to_onnx(self, shape: tuple[int, ...] | None) -> onnx.ModelProto:
        """Return a copy of the model. Unless `shape` is None, fix its input to that NHWC shape for the optimizers."""
        model = onnx.load_model_from_string(self.content)
        if shape:
            set_dimensions(model.graph.input[0], shape)
            set_dimensions(model.graph.output[0], (shape[0], self.info.candidates, 6))
        return model


def get_model_metadata(model: onnx.ModelProto) -> str | None:
    """Return the JSON under `METADATA_KEY` in `model`, or None if it is another project's model."""
    return next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)


def detect_precision(model: onnx.ModelProto) -> str:
    """Return "int8" if `model` has a QuantizeLinear node, else "fp16" if it has FP16 weights, else "fp32"."""
    if any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        return "int8"
    has_fp16_weights = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    return "fp16" if has_fp16_weights else "fp32"


def get_dimensions(value: onnx.ValueInfoProto) -> list[int | None]:
    """Return the shape of `value`, with None for each symbolic dimension."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def set_dimensions(value: onnx.ValueInfoProto, shape: tuple[int | str, ...]) -> None:
    """Set the shape of `value` in place. A string in `shape` names a symbolic dimension."""
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))


def _validate_graph(graph: onnx.GraphProto, info: ModelInfo) -> tuple[int | None, tuple[int, int] | None]:
    """Return `fixed_batch` and `fixed_wh`. Raise `ValueError` if `graph` contradicts `info`."""
    inputs = [(value.name, value.type.tensor_type.elem_type, get_dimensions(value)[3:]) for value in graph.input]
    outputs = [(value.name, value.type.tensor_type.elem_type, get_dimensions(value)[1:]) for value in graph.output]
    expected_input = (INPUT_NAME, onnx.TensorProto.UINT8, [3])
    expected_output = (OUTPUT_NAME, onnx.TensorProto.FLOAT, [info.candidates, 6])
    if inputs != [expected_input] or outputs != [expected_output]:
        raise ValueError("its input or output does not match the metadata")
    if info.cpu_quantization:
        convolution_names = {name for node in graph.node if node.op_type == "Conv" for name in node.output}
        if unknown_names := set(info.cpu_quantization.convolutions) - convolution_names:
            raise ValueError(f"its cpu_quantization names {min(unknown_names)!r:.60}, which is not a convolution")
    batch_size, height, width, _ = get_dimensions(graph.input[0])
    if (width, height) not in ((None, None), info.default_wh):
        raise ValueError("its fixed input size differs from the metadata's default_wh")
    validate_input_size(info.default_wh, batch_size or 1)
    fixed_wh = info.default_wh if width else None
    return batch_size, fixed_wh


def _reject_other_formats(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in (".pth", ".pt"):
        raise UserError(f"{path} is a checkpoint. Convert it to a model file: edgeyolo export {path} -o model.onnx")
    if suffix in (".cfg", ".weights"):
        raise UserError(f"{path} is a Darknet file. Convert it: edgeyolo export {path} --from darknet -o model.onnx")
    if suffix in (".engine", ".trt", ".plan"):
        raise UserError(
            f"{path} is a TensorRT engine, which is specific to the TensorRT version, GPU and input size of its build. "
            "Give the .onnx model file instead (edgeyolo export SOURCE -o model.onnx); the engine for this machine "
            "is built from it and cached."
        )
