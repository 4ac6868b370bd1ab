"""The steps common to all ONNX importers: wrap the source graph, make its shape dynamic, and verify the result."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Callable, Sequence

import numpy as np
import onnx

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import check_stride
from edgeyolo_core.export.assemble import OPSET, Decoder, RgbNormalization, assemble_model
from edgeyolo_core.export.importers.dynamic_shapes import make_shapes_dynamic
from edgeyolo_core.export.importers.graph_rewrites import simplify_graph
from edgeyolo_core.export.importers.opset_conversion import convert_opset
from edgeyolo_core.export.importers.person_probe import is_person_detected
from edgeyolo_core.export.importers.resize_verification import make_kernels_pointwise, verify_at_double_width
from edgeyolo_core.export.importers.source_model import SourceModel
from edgeyolo_core.export.lint import MAX_IR_VERSION, lint_for_tensorrt
from edgeyolo_core.export.verification import Reference, create_probe_images, verify_model
from edgeyolo_core.model_file.class_names import resolve_class_names
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates

log = logging.getLogger(__name__)

DEFAULT_SIZE_WH = (640, 640)
# The strides of the supported feature pyramids, the most common first.
_PYRAMID_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


@dataclass(frozen=True)
class ModelLayout:
    """The input and output conventions of a model family."""

    parse_outputs: Callable[[Sequence[np.ndarray], tuple[int, int]], np.ndarray]
    """Maps the outputs and the input size to the first image's `Reference` predictions, or raises `UserError`."""
    decode: Callable[[int, GraphBuilder, Sequence[str]], str]
    """A `Decoder` whose first argument is the class count."""
    normalization: RgbNormalization | None
    """None for BGR input from 0 to 255."""
    anchors_per_cell: int = 1
    fit: str = "letterbox"
    nms_kind: str = "iou"
    default_wh: tuple[int, int] = DEFAULT_SIZE_WH
    """The input size to use if the source's is symbolic."""
    replace_decoding: (
        Callable[[onnx.ModelProto, tuple[int, ...], int], tuple[onnx.ModelProto, Decoder] | None] | None
    ) = None
    """Maps the network, its strides and its class count to a truncated network and a decoder to try before `decode`."""
    legacy_normalization: RgbNormalization | None = None
    """The normalization that the family's early weights expect, in an otherwise identical graph."""


def wrap_source_model(
    source: SourceModel, layout: ModelLayout, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None
) -> onnx.ModelProto:
    """Convert `source` to a verified model. Its batch size and input size are dynamic if it then passes verification.

    Args:
        source: The third-party model.
        layout: The conventions of its family.
        classes: Class names that override those in its metadata.
        size_wh: A default input size, in pixels, that overrides the source's.

    Raises:
        UserError: `source` does not match `layout`, `classes` or `size_wh`, or TensorRT 8.5 cannot run it.
    """
    fixed_batch, fixed_wh = source.get_input_shape()
    source_batch = fixed_batch or 1
    source_wh = fixed_wh or layout.default_wh
    width, height = source_wh
    source.check_input_size(source_wh)
    create_reference = partial(_create_reference, source, source.load_runner(source.model), batch_size=source_batch)
    layout = _resolve_normalization(layout, create_reference, source_wh)
    reference = create_reference(layout)
    (predictions,) = reference(create_probe_images(1, source_wh))
    strides = _infer_strides(source, layout, len(predictions), source_wh)
    stride = strides[-1]
    class_count = predictions.shape[1] - 5
    default_wh = size_wh or source_wh
    check_stride(default_wh, stride)
    class_names = resolve_class_names(classes or source.parse_class_names(), class_count, source.path)
    origin = f"{source.family} from {source.path.name}"
    info = ModelInfo(class_names, default_wh, origin, stride, fit=layout.fit, nms_kind=layout.nms_kind)
    network = _prepare_network(source)
    variants: list[tuple[onnx.ModelProto, Decoder]] = [(network, partial(layout.decode, class_count))]
    if layout.replace_decoding and (truncated := layout.replace_decoding(network, strides, class_count)):
        variants.insert(0, truncated)

    def build_model(
        variant: onnx.ModelProto, decode: Decoder, dynamic_batch: bool, dynamic_size: bool
    ) -> onnx.ModelProto:
        if (dynamic_batch and fixed_batch) or (dynamic_size and fixed_wh):
            variant = make_shapes_dynamic(variant, source_batch, source_wh, strides, dynamic_size)
        size_hw = ("height", "width") if dynamic_size else (height, width)
        shape = ("batch" if dynamic_batch else source_batch, *size_hw, 3)
        model = assemble_model(variant, decode, info, shape, layout.normalization)
        verify_model(model, reference, 2 if dynamic_batch else source_batch, source_wh)
        if dynamic_size and fixed_wh:
            run_pointwise = source.load_runner(make_kernels_pointwise(source.model))
            pointwise_reference = _create_reference(source, run_pointwise, layout, source_batch)
            verify_at_double_width(model, pointwise_reference, source_wh, strides, layout.anchors_per_cell)
        elif dynamic_size:
            verify_model(model, reference, 2, (width + 2 * stride, height + stride))
        return model

    for variant in variants:
        try:
            return build_model(*variant, dynamic_batch=True, dynamic_size=True)
        except (UserError, ValueError) as error:
            reason = error if isinstance(error, ValueError) else "its outputs are wrong at another size"
            log.debug("The input size of %s cannot be dynamic: %s", source.path, error)
    if default_wh != source_wh:
        raise UserError(f"{source.path} runs only at {width}x{height}. Omit --size, or export the source at that size.")
    log.info("The input size stays fixed at %dx%d, since %s.", width, height, reason)
    for variant in variants:
        with suppress(UserError, ValueError):
            return build_model(*variant, dynamic_batch=True, dynamic_size=False)
    return build_model(*variants[-1], dynamic_batch=False, dynamic_size=False)


def create_predictions(xyxy: np.ndarray, class_scores: np.ndarray) -> np.ndarray:
    """Convert one image's `xyxy` and `class_scores` to `Reference` predictions, with an objectness of 1."""
    top_left = xyxy[:, :2]
    bottom_right = xyxy[:, 2:]
    return np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left, np.ones_like(xyxy[:, :1]), class_scores])


def parse_xyxy_outputs(outputs: Sequence[np.ndarray], size_wh: tuple[int, int]) -> np.ndarray:
    """Implement `ModelLayout.parse_outputs` for a single output whose rows are xyxy, then class scores."""
    return create_predictions(outputs[0][0, :, :4], outputs[0][0, :, 4:])


def decode_xyxy_candidates(class_count: int, op: GraphBuilder, output_names: Sequence[str]) -> str:
    """Implement `ModelLayout.decode` for a single output whose rows are xyxy, then class scores."""
    rows = output_names[0]
    return build_candidates(op, op.slice_columns(rows, 0, 4), op.slice_columns(rows, 4, 4 + class_count))


def _resolve_normalization(
    layout: ModelLayout, create_reference: Callable[[ModelLayout], Reference], size_wh: tuple[int, int]
) -> ModelLayout:
    """Return `layout`, with its legacy normalization if the model detects a person only with that."""
    if layout.legacy_normalization is None:
        return layout
    alternatives = (layout, replace(layout, normalization=layout.legacy_normalization))
    return next((item for item in alternatives if is_person_detected(create_reference(item), size_wh)), layout)


def _create_reference(
    source: SourceModel, run_network: Callable[[np.ndarray], list[np.ndarray]], layout: ModelLayout, batch_size: int
) -> Reference:
    """Return a reference that preprocesses and decodes in NumPy, independently of the graph under verification.

    It runs one image at a time, repeated to fill `batch_size`.
    """

    def predict_image(image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        if layout.normalization:
            image = (image[..., ::-1] - np.array(layout.normalization.mean)) / layout.normalization.std
        try:
            outputs = run_network(np.repeat(image.transpose(2, 0, 1)[None], batch_size, 0).astype(np.float32))
        except UserError as error:
            raise source.create_error(f"fails at {width}x{height}. {error}") from error
        predictions = layout.parse_outputs(outputs, (width, height))
        has_probabilities = (np.abs(predictions[:, 4:] - 0.5) <= 0.501).all()
        # Normalized centers, or offsets within a cell, would all be far below the image width.
        if not has_probabilities or predictions[:, 0].max() < width / 4:
            raise source.create_value_error()
        return predictions

    return lambda images: np.stack([predict_image(image) for image in images])


def _infer_strides(
    source: SourceModel, layout: ModelLayout, box_count: int, size_wh: tuple[int, int]
) -> tuple[int, ...]:
    """Return the strides of the feature pyramid that predicts `box_count` boxes at `size_wh`."""
    width, height = size_wh
    expected_counts = [
        layout.anchors_per_cell * sum((width // stride) * (height // stride) for stride in strides)
        for strides in _PYRAMID_STRIDES
    ]
    if box_count not in expected_counts:
        raise source.create_error(
            f"outputs {box_count} boxes at {width}x{height}, but {source.family} usually outputs {expected_counts[0]}, "
            "so it may need another --from"
        )
    return _PYRAMID_STRIDES[expected_counts.index(box_count)]


def _prepare_network(source: SourceModel) -> onnx.ModelProto:
    """Return a simplified copy of the source graph that TensorRT 8.5 supports, or raise `UserError`."""
    try:
        network = convert_opset(source.model)
    except ValueError as error:
        raise source.create_error(f"cannot be converted to opset {OPSET}: {error}") from error
    simplify_graph(network.graph)
    network.ir_version = min(network.ir_version, MAX_IR_VERSION)
    if problems := lint_for_tensorrt(network):
        raise source.create_error(f"would not run on a Jetson's TensorRT 8.5: {'; '.join(problems[:3])}")
    return network
