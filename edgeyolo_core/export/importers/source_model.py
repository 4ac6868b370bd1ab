"""Loading, inspection and validation of a third-party ONNX file."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgeyolo_core.backends.cpu_graph import load_multi_output_graph
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import read_bytes
from edgeyolo_core.export.assemble import lift_constants
from edgeyolo_core.export.importers.fp32_conversion import convert_to_fp32
from edgeyolo_core.model_file.format import (
    detect_precision,
    get_dimensions,
    get_model_metadata,
    validate_input_size,
    validate_model_classes,
)
from edgeyolo_core.model_file.onnx_loader import MAX_MODEL_BYTES, STANDARD_DOMAINS, find_unsupported_feature, parse_onnx

# The limits of JetPack 5's ONNX Runtime. Later versions add only data types to a detector's operators.
_MAX_IR_VERSION = 10
_MAX_OPSET = 21
# Strings and integers in one pair of brackets. Python 3.8's parser crashes on a long enough chain of operators.
_FLAT_LITERAL = re.compile(r"""\s*[\[({](?:[\d\s,:]|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")*[\])}]\s*""")


@dataclass(frozen=True)
class SourceModel:
    """A third-party ONNX model. Error messages name its `family`, such as YOLOX, and end with `export_hint`."""

    path: Path
    model: onnx.ModelProto
    family: str
    export_hint: str

    @classmethod
    def read(cls, path: Path, family: str, export_hint: str) -> SourceModel:
        """Load the file `path` in FP32, and clamp its IR version and opset to those that the CPU backends support.

        `family` names the model family in error messages, and `export_hint` is appended to them.

        Raises:
            UserError: The file is not valid ONNX, is quantized, or is already a model file.
        """
        try:
            model = parse_onnx(read_bytes(path, MAX_MODEL_BYTES), path)
        except UserError as error:
            raise UserError(f"{error} {export_hint}") from error
        if get_model_metadata(model) is not None:
            raise UserError(f"{path} is an edgeyolo_ros model already. Use it directly, or omit --from.")
        lift_constants(model.graph)
        # Before IR 4, every initializer had to be an input as well.
        model.ir_version = min(max(model.ir_version, 4), _MAX_IR_VERSION)
        opset = max((item.version for item in model.opset_import if item.domain in STANDARD_DOMAINS), default=0)
        del model.opset_import[:]
        model.opset_import.append(helper.make_opsetid("", min(opset, _MAX_OPSET)))
        source = cls(path, model, family, export_hint)
        precision = detect_precision(model)
        if precision == "int8":
            raise source.create_error("is in int8, but must be in fp32 or fp16; --precision can lower it afterwards")
        if precision == "fp16":
            try:
                convert_to_fp32(model)
            except (ValueError, onnx.shape_inference.InferenceError) as error:
                raise source.create_error(f"cannot be converted from fp16 to fp32: {error}") from error
        return source

    def create_error(self, problem: str) -> UserError:
        """Return an error of the form "PATH `problem`. EXPORT_HINT"."""
        return UserError(f"{self.path} {problem}. {self.export_hint}")

    def create_shape_error(self, outputs: Sequence[np.ndarray], size_wh: tuple[int, int], expected: str) -> UserError:
        """Return the error for `outputs`, at the input size `size_wh`, whose shapes are not the `expected` ones."""
        shapes = " and ".join(str(output.shape) for output in outputs)
        return self.create_error(f"outputs {shapes} at {size_wh[0]}x{size_wh[1]}, but {self.family} outputs {expected}")

    def create_value_error(self) -> UserError:
        """Return the error for outputs that have the family's shapes, but implausible values."""
        return self.create_error(f"has {self.family}'s output shapes, but another encoding of boxes or scores")

    def get_input_shape(self) -> tuple[int | None, tuple[int, int] | None]:
        """Return the batch size and (width, height), each None if it is symbolic.

        Raises:
            UserError: The model does not have exactly one float32 NCHW input with 3 channels.
        """
        inputs = self.model.graph.input
        shape = get_dimensions(inputs[0]) if len(inputs) == 1 else []
        if len(shape) != 4 or shape[1] not in (3, None) or inputs[0].type.tensor_type.elem_type != TensorProto.FLOAT:
            raise self.create_error(
                f"does not have {self.family}'s layout, with one float32 input of batch x 3 x height x width"
            )
        batch_size, _, height, width = shape
        fixed_wh = (width, height) if width and height else None
        return batch_size, fixed_wh

    def check_input_size(self, size_wh: tuple[int, int]) -> None:
        """Raise `UserError` if a batch of `size_wh` exceeds the limits. Call this before allocating such a batch."""
        try:
            validate_input_size(size_wh, self.get_input_shape()[0] or 1)
        except ValueError as error:
            raise self.create_error(f"has an unsupported input shape ({error})") from error

    def load_runner(self, model: onnx.ModelProto) -> Callable[[np.ndarray], list[np.ndarray]]:
        """Return a function that runs `model`, this graph or a variant of it, on the CPU.

        Raises:
            UserError: `model` has a nonstandard feature, or the backend cannot load it.
        """
        # Checked here and not in `read`, since `truncate_graph` may remove the unsupported nodes.
        if feature := find_unsupported_feature(model):
            raise self.create_error(f"has {feature}, and only standard ONNX operators are supported")
        try:
            return load_multi_output_graph(model, "it", 0)
        except UserError as error:
            raise self.create_error(f"is not usable. {error}") from error

    def find_nms_node(self) -> onnx.NodeProto | None:
        """Return the first standard or plugin NMS node, or None."""
        nodes = self.model.graph.node
        return next((node for node in nodes if node.op_type == "NonMaxSuppression" or "NMS" in node.op_type), None)

    def reject_embedded_nms(self) -> None:
        """Raise `UserError` if the graph contains an NMS node."""
        if node := self.find_nms_node():
            raise self.create_error(f"has an embedded NMS ({node.op_type})")

    def get_metadata(self, key: str) -> str | None:
        """Return the value of the metadata property `key`, or None if it is absent."""
        return next((entry.value for entry in self.model.metadata_props if entry.key == key), None)

    def parse_metadata_literal(self, key: str) -> Any:
        """Parse the metadata property `key` as a Python literal. Return None unless it is a flat collection."""
        text = self.get_metadata(key) or ""
        try:
            return ast.literal_eval(text) if _FLAT_LITERAL.fullmatch(text) else None
        except (ValueError, SyntaxError):
            return None

    def parse_class_names(self) -> tuple[str, ...] | None:
        """Return the class names in the metadata property `names`, or None. Raise `UserError` if they are invalid."""
        text = self.get_metadata("names")
        if text is None:
            return None
        names = self.parse_metadata_literal("names")
        if isinstance(names, dict):
            names_by_index = {str(index): name for index, name in names.items()}
            names = [names_by_index.get(str(index)) for index in range(len(names))]
        if isinstance(names, list):
            names = [str(name) if isinstance(name, int) else name for name in names]
        try:
            return validate_model_classes(names)
        except ValueError as error:
            raise UserError(
                f"The class names in {self.path}, {text!r:.60}, are invalid ({error}). Pass --classes FILE."
            ) from error
