"""Measures the time that an engine spends in its memory copies and in each layer."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import numpy as np
import onnx

from edgeyolo_core.backends.tensorrt.build_progress import split_layer_name
from edgeyolo_core.backends.tensorrt.cuda_graph import CudaGraph
from edgeyolo_core.backends.tensorrt.engine import Engine
from edgeyolo_core.common.timing import measure_median_ms
from edgeyolo_core.model_file.graph_partition import find_convolutional_subgraph, list_graph_operations

_PROFILED_RUN_COUNT = 20


@dataclass(frozen=True)
class EngineProfile:
    """Median durations of one batch, in milliseconds.

    Attributes:
        upload_ms: The host-to-device copy.
        inference_ms: The engine, launched as a CUDA graph if it uses one.
        plain_inference_ms: The engine, enqueued layer by layer.
        download_ms: The device-to-host copy.
        layers_ms: Each layer by name. These include the profiler's overhead, so their sum exceeds `inference_ms`.
    """

    upload_ms: float
    inference_ms: float
    plain_inference_ms: float
    download_ms: float
    layers_ms: dict[str, float]


def profile_engine(trt: Any, engine: Engine, images: np.ndarray, duration_s: float) -> EngineProfile:
    """Time `engine` on `images` for about `duration_s` seconds. Close it afterwards: the profiler stays attached."""
    lease = engine.begin_inference(images)
    engine.finish_inference(lease)

    def run_to_completion(enqueue: Callable[[], None]) -> None:
        enqueue()
        engine.stream.synchronize()

    with engine.context, ExitStack() as stack:
        stages: dict[str, Callable[[], None]] = {
            "upload_ms": partial(engine.enqueue_upload, lease.buffer),
            "inference_ms": engine.enqueue_inference,
            "plain_inference_ms": engine.enqueue_inference,
            "download_ms": partial(engine.enqueue_download, lease.buffer),
        }
        if engine.uses_graphs:
            graph = stack.enter_context(closing(CudaGraph(engine.stream.handle, engine.enqueue_inference)))
            stages["inference_ms"] = graph.launch
        operations = {name: partial(run_to_completion, enqueue) for name, enqueue in stages.items()}
        return EngineProfile(**measure_median_ms(operations, duration_s), layers_ms=_measure_layers_ms(trt, engine))


def compute_decoding_fraction(layers_ms: dict[str, float], graph: onnx.GraphProto) -> float:
    """Return the fraction of `layers_ms` spent after the last convolutions of `graph`, the engine's ONNX source."""
    subgraph_indices = find_convolutional_subgraph(list_graph_operations(graph))
    decoding_names = set()
    for index, node in enumerate(graph.node):
        if index not in subgraph_indices:
            decoding_names.update([node.name, *node.output])
    convolution_names = {node.name for node in graph.node if node.op_type == "Conv"}
    decoding_ms = 0.0
    for layer_name, milliseconds in layers_ms.items():
        names = split_layer_name(layer_name) - {""}
        if names & decoding_names and not names & convolution_names:
            decoding_ms += milliseconds
    return decoding_ms / sum(layers_ms.values()) if decoding_ms else 0.0


def _measure_layers_ms(trt: Any, engine: Engine) -> dict[str, float]:
    samples_ms: dict[str, list[float]] = defaultdict(list)

    class Profiler(trt.IProfiler):
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, layer_name: str, milliseconds: float) -> None:
            samples_ms[layer_name].append(milliseconds)

    # The bindings keep the profiler alive as long as the execution context.
    engine.execution_context.profiler = Profiler()
    for _ in range(_PROFILED_RUN_COUNT):
        engine.enqueue_inference()
        engine.stream.synchronize()
    return {name: float(np.median(samples)) for name, samples in samples_ms.items()}
