"""Validation of untrusted ONNX files, so that no backend that loads the graph reads another file or runs its code."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Iterator, Sequence

import onnx
from google.protobuf.message import DecodeError, Message

from edgeyolo_core.common.errors import UserError

MAX_MODEL_BYTES = 2_000_000_000
MAX_NODES = 50_000
MAX_METADATA_BYTES = 4_000_000
_MAX_TENSOR_RANK = 32

STANDARD_DOMAINS = ("", "ai.onnx")


def parse_onnx(content: bytes, path: Path) -> onnx.ModelProto:
    """Parse and validate `content`, the bytes of the ONNX file `path`.

    Raises:
        UserError: The model is corrupt or empty, exceeds a size limit, or refers to external data.
    """
    corrupt_message = f"{path} is not an ONNX file, or is truncated. Copy or export it again."
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise UserError(corrupt_message) from error
    except MemoryError as error:
        raise UserError(f"{path} does not fit in memory. Use a smaller network.") from error
    node_count = len(model.graph.node)
    if not node_count:
        raise UserError(f"{path} has an empty graph. Copy or export it again.")
    if node_count > MAX_NODES:
        raise UserError(f"{path} has {node_count:,} nodes, but the limit is {MAX_NODES:,}. Use a smaller network.")
    metadata_bytes = sum(entry.ByteSize() for entry in model.metadata_props)
    if metadata_bytes > MAX_METADATA_BYTES:
        raise UserError(
            f"{path} has {metadata_bytes:,} bytes of metadata, but the limit is {MAX_METADATA_BYTES:,}. "
            "Export it again."
        )
    for item in _walk_messages(model):
        if isinstance(item, onnx.NodeProto) and not _has_input_and_output(item):
            raise UserError(f"{path} is corrupt: its {item.op_type!r:.60} has no input or output. Export it again.")
        # A backend that loads from bytes would resolve external data relative to the working directory.
        if isinstance(item, onnx.TensorProto) and (item.data_location == item.EXTERNAL or item.external_data):
            raise UserError(f"{path} stores weights as external data, which is never read. Save it as a single file.")
        if isinstance(item, (onnx.TensorProto, onnx.SparseTensorProto)) and not _fits_in_file(item.dims, len(content)):
            raise UserError(f"{path} has a tensor that is larger than the file. Copy or export it again.")
        if isinstance(item, bytes):
            raise UserError(corrupt_message)
    _check_convolution_weights(model.graph, path)
    return model


def find_unsupported_feature(model: onnx.ModelProto) -> str | None:
    """Return a description of the first custom operator, subgraph or local function in `model`, or None.

    A custom operator can load a library, and a loop may never terminate.
    """
    for node in model.graph.node:
        if node.domain not in STANDARD_DOMAINS:
            return f"the operator {node.op_type!r:.60} of {node.domain!r:.60}"
        if any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute):
            return f"a subgraph in its {node.op_type!r:.60}"
    return "local functions" if model.functions else None


def _check_convolution_weights(graph: onnx.GraphProto, path: Path) -> None:
    """Reject a Conv whose weight has no spatial axis, on which ONNX Runtime 1.18 aborts the process."""
    low_rank_names = {tensor.name for tensor in graph.initializer if len(tensor.dims) < 3}
    for node in graph.node:
        if node.op_type == "Conv" and not low_rank_names.isdisjoint(node.input[1:2]):
            raise UserError(
                f"{path} is corrupt: the weight of its Conv {node.name!r:.60} has fewer than 3 axes. Export it again."
            )


def _has_input_and_output(node: onnx.NodeProto) -> bool:
    """Return whether `node` has both; a Constant's input is its attribute. OpenVINO crashes on any other node."""
    inputs = node.attribute if node.op_type == "Constant" else node.input
    return bool(node.output and inputs)


def _fits_in_file(shape: Sequence[int], file_size: int) -> bool:
    return len(shape) <= _MAX_TENSOR_RANK and min(shape, default=0) >= 0 and math.prod(shape) <= file_size


def _walk_messages(message: Message) -> Iterator[Message | bytes]:
    """Yield `message`, every nested message, and each string that is not UTF-8, which protobuf returns as bytes."""
    yield message
    # ListFields would copy a tensor's weights.
    if isinstance(message, onnx.TensorProto):
        if isinstance(message.name, bytes):
            yield message.name
        return
    for field, value in message.ListFields():
        items = [value] if isinstance(value, (Message, str, bytes)) else value
        if field.message_type is not None:
            for item in items:
                yield from _walk_messages(item)
        elif field.type == field.TYPE_STRING and field.name != "doc_string":
            yield from (item for item in items if isinstance(item, bytes))
