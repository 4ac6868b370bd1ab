"""Assigns a network's convolutional subgraph to a Jetson's Deep Learning Accelerator (DLA)."""

from __future__ import annotations

from typing import Any, Collection

from edgeyolo_core.backends.tensorrt.bindings import get_tensorrt_logger
from edgeyolo_core.backends.tensorrt.network_layers import list_layer_operations, list_layers
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.model_file.graph_partition import find_dla_subgraph


def count_dla_cores(trt: Any) -> int:
    """Return the number of DLA cores that TensorRT can use. The CUDA context must be current."""
    return trt.Runtime(get_tensorrt_logger(trt)).num_DLA_cores


def validate_dla_core(trt: Any, dla_core: int) -> None:
    """Raise `UserError` if `dla_core` does not exist. On a machine without a DLA, TensorRT would ignore it silently."""
    core_count = count_dla_cores(trt)
    if dla_core >= core_count:
        valid_cores = " or ".join(map(str, range(core_count)))
        available = f"only core {valid_cores}" if core_count else "no DLA that TensorRT can use"
        raise UserError(f"dla_core is {dla_core}, but this machine has {available}. Set it to -1 for the GPU.")


def assign_layers_to_dla(trt: Any, network: Any, config: Any, dla_core: int) -> dict[str, bool]:
    """Assign the supported layers of the convolutional subgraph to `dla_core`, and all other layers to the GPU.

    DLA support depends on the precision, so set the precision flags of `config` first.

    Returns:
        For each layer name in the subgraph, whether TensorRT reports that the DLA supports the layer.

    Raises:
        UserError: The DLA supports no layer of `network`.
    """
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = dla_core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    layers = list_layers(network)
    subgraph_indices = sorted(find_dla_subgraph(list_layer_operations(trt, layers)))
    dla_support = {layers[index].name: config.can_run_on_DLA(layers[index]) for index in subgraph_indices}
    for layer in layers:
        # This includes all decoding layers. The DLA supports some of them, but not in FP32.
        if not dla_support.get(layer.name):
            config.set_device_type(layer, trt.DeviceType.GPU)
    if not any(dla_support.values()):
        raise UserError(
            f"dla_core is {dla_core}, but the DLA supports no layer of this model. Set it to -1 for the GPU."
        )
    # Discard the errors about unsupported layers, or they would be reported as the cause of a later failure.
    get_tensorrt_logger(trt).pop_errors()
    return dla_support


def format_dla_placement(dla_support: dict[str, bool], gpu_layer_names: Collection[str]) -> str:
    """Return a log message that names the layers of the convolutional subgraph that fell back to the GPU.

    Args:
        dla_support: The result of `assign_layers_to_dla`.
        gpu_layer_names: The GPU layers in the build log. The DLA compiler can reject a layer that was reported as
            supported, which only the log shows.
    """
    fallback_names = [name for name, is_supported in dla_support.items() if not is_supported or name in gpu_layer_names]
    fallback_list = ", ".join(fallback_names) or "none"
    # The input conversion always runs on the GPU, so an empty list means that the log could not be parsed.
    if not gpu_layer_names:
        return (
            f"TensorRT's log does not list each layer's device. Layers expected to fall back to the GPU: "
            f"{fallback_list}."
        )
    if not fallback_names:
        return (
            f"The DLA runs all {len(dla_support)} layers of the convolutional subgraph. The GPU runs the input "
            "conversion and the decoding."
        )
    return (
        f"{len(fallback_names)} of the {len(dla_support)} layers of the convolutional subgraph fell back to the GPU: "
        f"{fallback_list}."
    )
