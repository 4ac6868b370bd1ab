"""Builds a serialized TensorRT engine from an ONNX graph. The API differs by version, so features are detected."""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx

from edgeyolo_core.backends.tensorrt.bindings import (
    CPU_FALLBACK_HINT,
    OUT_OF_MEMORY_HINT,
    get_tensorrt_logger,
    is_out_of_memory,
)
from edgeyolo_core.backends.tensorrt.build_progress import BuildProgressMonitor
from edgeyolo_core.backends.tensorrt.dla import assign_layers_to_dla, format_dla_placement
from edgeyolo_core.backends.tensorrt.fp16 import constrain_decoding_to_fp32, convert_convolutions_to_fp16
from edgeyolo_core.common.detector_settings import NO_DLA
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.model_file.format import detect_precision

# The default is all GPU memory, which on a Jetson is all system memory.
_WORKSPACE_BYTES = 1 << 30


class EngineBuildResult(NamedTuple):
    """The serialized engine, the serialized timing cache, and log messages about the build."""

    engine: bytes
    timing_cache: bytes
    notes: tuple[str, ...]


def build_engine(
    trt: Any,
    model: onnx.ModelProto,
    precision: str,
    dla_core: int = NO_DLA,
    calibrator: Any = None,
    serialized_timing_cache: bytes = b"",
) -> EngineBuildResult:
    """Build an engine whose convolutional subgraph runs in `precision` and whose decoding runs in FP32.

    Args:
        trt: The `tensorrt` module.
        model: A graph with a static input shape.
        precision: "fp32", "fp16" or "int8". "int8" requires a quantized `model` or a `calibrator`.
        dla_core: The DLA core to build for, or `NO_DLA` for the GPU.
        calibrator: The value that `create_calibrator` yields, or None.
        serialized_timing_cache: The timing cache of an earlier build, or empty.

    Raises:
        UserError: TensorRT cannot parse `model` or build the engine.
    """
    logger = get_tensorrt_logger(trt)
    builder = trt.Builder(logger)
    explicit_batch = getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
    network = builder.create_network(0 if explicit_batch is None else 1 << int(explicit_batch))
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)

    has_precision_flags = hasattr(trt.BuilderFlag, "FP16")
    if precision == "fp16" and detect_precision(model) == "fp32" and not has_precision_flags:
        model = convert_convolutions_to_fp16(model)
    # The parser owns the weights, so it must outlive the build.
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString()):
        error_text = " ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise UserError(f"TensorRT {trt.__version__} cannot parse the model: {error_text} {CPU_FALLBACK_HINT}")
    if precision != "fp32" and has_precision_flags:
        # An INT8 engine also uses FP16, for the layers that are not quantized.
        config.set_flag(trt.BuilderFlag.FP16)
        if detect_precision(model) == "int8":
            # With OBEY, TensorRT 8.5 fails an assertion in filterQDQFormats on a quantized convolution.
            config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
        else:
            config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        constrain_decoding_to_fp32(trt, network)
    if precision == "int8" and has_precision_flags:
        config.set_flag(trt.BuilderFlag.INT8)
    if calibrator is not None:
        config.int8_calibrator = calibrator
    # TF32 is the default on Ampere and later GPUs, and has only the 10 mantissa bits of FP16.
    if precision == "fp32" and hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)
    on_dla = dla_core != NO_DLA
    dla_support = assign_layers_to_dla(trt, network, config, dla_core) if on_dla else {}
    timing_cache = _attach_timing_cache(trt, config, serialized_timing_cache)

    convolution_names = [node.name for node in model.graph.node if node.op_type == "Conv"]
    with BuildProgressMonitor(logger, convolution_names) as monitor:
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        error_text = logger.pop_errors()
        hint = OUT_OF_MEMORY_HINT if is_out_of_memory(error_text) else format_precision_hint(precision, on_dla)
        raise UserError(f"TensorRT {trt.__version__} could not build an engine: {error_text} {hint}")
    notes = (format_dla_placement(dla_support, monitor.gpu_layer_names),) if on_dla else ()
    return EngineBuildResult(bytes(engine), bytes(timing_cache.serialize()), notes)


def format_precision_hint(precision: str, on_dla: bool) -> str:
    """Return the settings to try next, after an engine with `precision` and `on_dla` fails to build or validate."""
    if precision == "int8":
        return "Run the fp32 model with precision fp16."
    if on_dla:
        return "Set dla_core to -1 for the GPU."
    if precision == "fp16":
        return "Set precision to fp32, with a model exported in fp32."
    return CPU_FALLBACK_HINT


def _attach_timing_cache(trt: Any, config: Any, serialized_timing_cache: bytes) -> Any:
    timing_cache = config.create_timing_cache(serialized_timing_cache)
    if timing_cache is None or not config.set_timing_cache(timing_cache, ignore_mismatch=False):
        # The cache is from a device with the same name but different properties. Start an empty one.
        get_tensorrt_logger(trt).pop_errors()
        timing_cache = config.create_timing_cache(b"")
        config.set_timing_cache(timing_cache, ignore_mismatch=False)
    return timing_cache
