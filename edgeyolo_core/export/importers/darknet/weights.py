"""A reader of Darknet weights files: a header, then the float32 parameters of each convolution, without shapes."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np
from onnx import TensorProto, numpy_helper

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import read_bytes
from edgeyolo_core.export.importers.graph_rewrites import fold_batch_norm
from edgeyolo_core.model_file.onnx_loader import MAX_MODEL_BYTES

_BATCH_NORM_EPSILON = 1e-5


class ConvolutionSpec(NamedTuple):
    """A convolution's initializer names and its layout in the weights file. `kernel_shape` is OIHW."""

    kernel_name: str
    bias_name: str
    kernel_shape: tuple[int, int, int, int]
    has_batch_norm: bool

    @property
    def vector_count(self) -> int:
        """The number of per-filter vectors before the kernel: the bias, and any batch norm's scale, mean, variance."""
        return 4 if self.has_batch_norm else 1

    @property
    def parameter_count(self) -> int:
        """The number of float32 values that the convolution has in the file."""
        return self.vector_count * self.kernel_shape[0] + math.prod(self.kernel_shape)


def read_weights(path: Path, cfg_path: Path, convolutions: Sequence[ConvolutionSpec]) -> list[TensorProto]:
    """Return the kernel and bias initializers of `convolutions` from the file `path`, with batch norms folded in.

    Raises:
        UserError: The file's size does not match `convolutions`, which `cfg_path` defines, or a weight is not finite.
    """
    with open(path, "rb") as file:
        major, minor = (int.from_bytes(file.read(4), "little") for _ in range(2))
    # The header has three version numbers, then the training image count, which has 64 bits since version 0.2.
    offset = 20 if major * 10 + minor >= 2 else 16
    expected_size = offset + 4 * sum(convolution.parameter_count for convolution in convolutions)
    actual_size = path.stat().st_size
    if actual_size != expected_size:
        raise UserError(
            f"{path} has {actual_size:,} bytes, but {cfg_path.name} describes {expected_size:,}. Use the cfg that "
            "these weights were trained with, with the same classes= and filters=, and a complete weights file, such "
            "as NAME_best.weights. A file such as yolov4.conv.137 holds only the first layers."
        )
    content = read_bytes(path, MAX_MODEL_BYTES)
    initializers: list[TensorProto] = []
    for index, convolution in enumerate(convolutions):
        parameters = np.frombuffer(content, "<f4", convolution.parameter_count, offset)
        offset += parameters.nbytes
        kernel, bias = _unpack_parameters(parameters, convolution)
        if not (np.isfinite(kernel).all() and np.isfinite(bias).all()):
            raise UserError(
                f"{path}: convolution {index + 1} of {len(convolutions)} has non-finite weights. Either training "
                f"diverged, so use an earlier file, or {cfg_path.name} is not the cfg that they were trained with."
            )
        initializers.append(numpy_helper.from_array(kernel, convolution.kernel_name))
        initializers.append(numpy_helper.from_array(bias, convolution.bias_name))
    return initializers


def _unpack_parameters(parameters: np.ndarray, convolution: ConvolutionSpec) -> tuple[np.ndarray, np.ndarray]:
    vectors, kernel = np.split(parameters, [convolution.vector_count * convolution.kernel_shape[0]])
    kernel = kernel.reshape(convolution.kernel_shape)
    if not convolution.has_batch_norm:
        return kernel, vectors
    shift, scale, mean, variance = vectors.reshape(convolution.vector_count, -1)
    with np.errstate(all="ignore"):
        return fold_batch_norm(kernel, 0.0, (scale, shift, mean, variance), _BATCH_NORM_EPSILON)
