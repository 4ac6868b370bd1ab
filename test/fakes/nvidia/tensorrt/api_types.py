"""The enums and callback interfaces of the faked TensorRT version, and the device tag of serialized data."""

import enum
import os

MAJOR_VERSION = int(os.environ["FAKE_TENSORRT"].split(".")[0])
# From version 11, precision comes only from the graph, and there is no DLA support or calibrator.
IS_WEAKLY_TYPED = MAJOR_VERSION < 11

DataType = enum.Enum("DataType", "FLOAT HALF INT8 INT32 UINT8" + (" INT64" if MAJOR_VERSION >= 10 else ""))
float32 = DataType.FLOAT
LayerType = enum.Enum("LayerType", "CONVOLUTION ELEMENTWISE")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
DeviceType = enum.Enum("DeviceType", "GPU DLA")
if IS_WEAKLY_TYPED:
    BuilderFlag = enum.Enum(
        "BuilderFlag", "TF32 GPU_FALLBACK FP16 INT8 OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS"
    )
    NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "EXPLICIT_BATCH", start=0)
else:
    BuilderFlag = enum.Enum("BuilderFlag", "TF32 GPU_FALLBACK")
    NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED", start=0)


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class IProfiler:
    def __init__(self):
        self._is_initialized = True


def log_error(logger, message):
    logger.log(ILogger.Severity.ERROR, message)


def get_device_tag():
    """Return the prefix that binds an engine or a timing cache to its TensorRT version, GPU and driver."""
    device = os.environ.get("FAKE_GPU", "Xavier"), os.environ.get("FAKE_DRIVER")
    return f"{os.environ['FAKE_TENSORRT']} {device}\n".encode()
