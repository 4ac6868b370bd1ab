"""The engine builder: precision, DLA placement, calibration and build errors."""

import os
import re
import time
from pathlib import Path

import numpy as np
import onnx
from pycuda import driver

from . import precision_emulation
from .api_types import (
    IS_WEAKLY_TYPED,
    DataType,
    DeviceType,
    ILogger,
    LayerType,
    MemoryPoolType,
    float32,
    get_device_tag,
    log_error,
)
from .network import INetworkDefinition

_DLA_OPERATORS = ("Conv", "Relu", "LeakyRelu", "Sigmoid", "Add", "Mul", "MaxPool", "AveragePool", "Concat", "Resize")


class ITimingCache:
    """Its content is the device tag, followed by one "." for each build that has used it."""

    def __init__(self, content):
        self._content = bytes(content)

    def serialize(self):
        return memoryview(self._content)


class IBuilderConfig:
    __slots__ = (
        "DLA_core",
        "_flags",
        "_gpu_layer_names",
        "_timing_cache",
        "default_device_type",
    )
    if IS_WEAKLY_TYPED:
        __slots__ += ("int8_calibrator",)

    def __init__(self):
        self._flags = {"TF32"}
        self._gpu_layer_names = set()
        self._timing_cache = None
        self.default_device_type = DeviceType.GPU

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache or get_device_tag())

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timing_cache = cache if cache._content.startswith(get_device_tag()) else None
        return self._timing_cache is not None

    def set_device_type(self, layer, device_type):
        assert device_type is DeviceType.GPU
        self._gpu_layer_names.add(layer.name)

    def can_run_on_DLA(self, layer):
        node = layer._node
        kernel_size = max((max(item.ints) for item in node.attribute if item.name == "kernel_shape"), default=1)
        max_kernel_size = 8 if "Pool" in node.op_type else 32
        is_supported = node.op_type in _DLA_OPERATORS and kernel_size <= max_kernel_size
        return is_supported and bool(self._flags & {"FP16", "INT8"})

    def set_memory_pool_limit(self, pool, pool_size):
        assert pool is MemoryPoolType.WORKSPACE

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)


class Builder:
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags=0):
        return INetworkDefinition(flags)

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        convolutions = [layer for layer in network._layers if layer.type is LayerType.CONVOLUTION]
        if build_log_path := os.environ.get("FAKE_BUILDS"):
            with Path(build_log_path).open("a") as file:
                print(_detect_precision(network, convolutions, config), os.getpid(), file=file)
        for layer in convolutions:
            self._logger.log(ILogger.Severity.VERBOSE, f"--------------- Timing Runner: {layer.name} + PWN(x) (Cask)")
            time.sleep(float(os.environ.get("FAKE_BUILD_S", 0)) / len(convolutions))
        if error_message := _find_build_error(network, config):
            log_error(self._logger, error_message)
            return None
        model = onnx.load_model_from_string(network._model.SerializeToString())
        if "INT8" in config._flags and not _has_quantize_layers(network):
            batches = _read_calibration_batches(model, config)
            if not batches:
                log_error(self._logger, "Calibration failure occurred with no scaling factors detected.")
                return None
            precision_emulation.emulate_int8(model, batches)
        if "FP16" in config._flags:
            float_layers = [layer for layer in network._layers if layer._outputs[0].dtype is float32]
            precision_emulation.emulate_fp16(
                model, {layer.name for layer in float_layers if _may_run_in_fp16(layer, config)}
            )
        self._logger.log(ILogger.Severity.INFO, "---------- Layers Running on GPU ----------")
        for layer in network._layers:
            if not _is_on_dla(layer, config) or layer.name == os.environ.get("FAKE_DLA_DECLINES"):
                self._logger.log(ILogger.Severity.INFO, f"[GpuLayer] {layer.type.name}: {layer.name}")
        config._timing_cache._content += b"."
        return memoryview(get_device_tag() + model.SerializeToString())


def _detect_precision(network, convolutions, config):
    if "INT8" in config._flags or _has_quantize_layers(network):
        return "int8"
    if all(_may_run_in_fp16(layer, config) for layer in convolutions):
        return "fp16"
    return "tf32" if "TF32" in config._flags else "fp32"


def _has_quantize_layers(network):
    return any(layer._node.op_type == "QuantizeLinear" for layer in network._layers)


def _is_on_dla(layer, config):
    is_assigned = config.default_device_type is DeviceType.DLA and layer.name not in config._gpu_layer_names
    return is_assigned and config.can_run_on_DLA(layer)


def _read_calibration_batches(model, config):
    calibrator = getattr(config, "int8_calibrator", None)
    if calibrator is None:
        return []
    assert calibrator._is_initialized
    assert (calibrator.get_batch_size(), calibrator.read_calibration_cache()) == (1, None)
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    batches = []
    while addresses := calibrator.get_batch(["images"]):
        batches.append(driver.read_memory(addresses[0], int(np.prod(shape))).reshape(shape))
    calibrator.write_calibration_cache(memoryview(b"ranges"))
    if output_path := os.environ.get("FAKE_CALIBRATION"):
        np.save(output_path, batches)
    return batches


def _may_run_in_fp16(layer, config):
    if any(tensor.dtype is DataType.HALF for tensor in layer._outputs):
        return True
    float_indices = [index for index, tensor in enumerate(layer._outputs) if tensor.dtype is float32]
    computes_floats = layer._inputs[0].dtype is float32
    is_constrained = (
        config._flags & {"OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS"}
        and all(layer._output_types.get(index) is float32 for index in float_indices)
        and (getattr(layer, "precision", None) is float32 or not computes_floats)
    )
    return "FP16" in config._flags and bool(float_indices) and not is_constrained


def _find_build_error(network, config):
    if os.environ.get("FAKE_FAULT") == "build":
        return "Could not find any implementation for node Conv_0."
    if os.environ.get("FAKE_FAULT") == "build memory":
        return "2: [virtualMemoryBuffer.cpp::resizePhysical::145] Error Code 2: OutOfMemory (no further information)"
    if IS_WEAKLY_TYPED and _has_quantize_layers(network) and "INT8" not in config._flags:
        return "Int8 precision has been set for a layer or layer output, but int8 is not configured in the builder"
    if _has_quantize_layers(network) and "OBEY_PRECISION_CONSTRAINTS" in config._flags:
        return "[optimizer.cpp::filterQDQFormats::4422] Internal Error (Assertion !n->candidateRequirements.empty())"
    if config.default_device_type is DeviceType.DLA and "GPU_FALLBACK" not in config._flags:
        return "Default DLA is enabled but layer Cast_0 is not supported on DLA and falling back to GPU is not enabled."
    if network._parser() is None:
        return "The parser, which owns the weights, has been destroyed."
    if not all(dim.dim_value for dim in network._model.graph.input[0].type.tensor_type.shape.dim):
        return "Network has dynamic inputs, but no optimization profile has been defined."
    # The fake identifies decoding layers by name, independently of the graph analysis in the code under test.
    for layer in network._layers[2:]:
        is_decoding = layer.name and not re.search("network/|/fp16", layer.name)
        if is_decoding and (_may_run_in_fp16(layer, config) or _is_on_dla(layer, config)):
            return f"Decoding layer {layer.name} would run in FP16."
        constrained_tensors = [layer._outputs[index] for index in layer._output_types]
        if hasattr(layer, "precision"):
            constrained_tensors += layer._inputs[:1]
        if any(tensor.dtype is not float32 for tensor in constrained_tensors):
            return f"{layer.name}: cannot use precision Float for a layer that computes indices."
    return ""
