"""A strict fake of TensorRT, which runs the real graph on ONNX Runtime.

It has only the non-deprecated names of its version, and reports errors like TensorRT: it logs the message and returns
None or False. It also rejects an engine whose decoding would run in FP16. Before version 11 it has two DLA cores and a
calibrator, and it emulates FP16 and INT8 rounding.

Environment variables:
    FAKE_TENSORRT: The version. Required.
    FAKE_GPU, FAKE_DRIVER: The device that engines and timing caches are bound to.
    FAKE_BUILDS: A file to which each build appends its precision and process ID.
    FAKE_BUILD_S: The duration of a build in seconds.
    FAKE_CALIBRATION: A .npy file that receives the calibration batches.
    FAKE_DLA_DECLINES: The name of a layer that the DLA compiler rejects.
    FAKE_FAULT: "build", "build memory", "load memory", "execute", "capture" or "swapped channels".
"""

import os

from .api_types import (
    IS_WEAKLY_TYPED,
    BuilderFlag,
    DataType,
    DeviceType,
    ILogger,
    IProfiler,
    LayerType,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    float32,
)
from .builder import Builder, IBuilderConfig, ITimingCache
from .network import ILayer, INetworkDefinition, ITensor, OnnxParser
from .runtime import ICudaEngine, IExecutionContext, Runtime, loaded_dla_cores

__all__ = [
    "Builder",
    "BuilderFlag",
    "DataType",
    "DeviceType",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "ILayer",
    "ILogger",
    "INetworkDefinition",
    "IProfiler",
    "ITensor",
    "ITimingCache",
    "LayerType",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "Runtime",
    "float32",
    "loaded_dla_cores",
]
__version__ = os.environ["FAKE_TENSORRT"]

if IS_WEAKLY_TYPED:

    class IInt8EntropyCalibrator2:
        def __init__(self):
            self._is_initialized = True
