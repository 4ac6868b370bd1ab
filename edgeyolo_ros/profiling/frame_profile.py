"""The latency of each stage of one frame, on any backend: `edgeyolo bench MODEL --profile`."""

from __future__ import annotations

import threading
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Callable

import cv2
import numpy as np

from edgeyolo_core.backends.tensorrt.backend import TensorRtBackend
from edgeyolo_core.backends.tensorrt.profiling import compute_decoding_fraction
from edgeyolo_core.common.timing import measure_median_ms
from edgeyolo_core.datasets.summary import format_table
from edgeyolo_core.imaging.lazy_decoding import create_lazy_image
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.model_file.intermediate_outputs import remove_decoding

_SLOWEST_LAYER_COUNT = 10
_MAX_LAYER_NAME_LENGTH = 100
_STAGE_LABELS = {
    "decode": "JPEG decode (compressed topics only)",
    "letterbox": "Letterbox",
    "upload": "Upload",
    "convolutions": "Convolutions",
    "decoding": "In-graph decoding",
    "download": "Download",
    "tiles": "All tiles, from letterbox to download",
    "nms": "NMS and TopK",
}


@dataclass(frozen=True)
class NetworkProfile:
    """The backend's part of a `FrameProfile`, with fields of the same meaning."""

    stages_ms: dict[str, float]
    plain_engine_ms: float | None = None
    layers_ms: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FrameProfile:
    """Median latencies of one frame, in milliseconds. The field names are the keys of `bench --profile --json`.

    Attributes:
        model: The model file's path.
        backend: The backend's description.
        camera_wh: The frame's size in pixels.
        input_wh: The network's input size in pixels.
        detection_count: The number of detections in the frame.
        stages_ms: The latency of each stage, in pipeline order. It has "tiles" only if the frame has tiles.
        detector_ms: The latency of one `Detector` call on the raw frame.
        plain_engine_ms: The latency of a TensorRT engine without a CUDA graph, or None on a CPU backend.
        layers_ms: The latency of each layer of a TensorRT engine, slowest first. Empty on a CPU backend.
    """

    model: str
    backend: str
    camera_wh: tuple[int, int]
    input_wh: tuple[int, int]
    detection_count: int
    stages_ms: dict[str, float]
    detector_ms: float
    plain_engine_ms: float | None
    layers_ms: dict[str, float]


def profile_frame(detector: Detector, frame: np.ndarray, duration_s: float) -> FrameProfile:
    """Time each stage of `detector` on the BGR `frame`, for about `duration_s` seconds in total."""
    detector.register_camera(frame)
    detection_count = len(detector(frame))
    images, views = detector.preprocess(frame)
    candidates = detector.backend.infer(images)
    run_tiles = partial(detector.run_tiles, LazyImage.from_image(frame), lambda: candidates, views)
    _, tile_outputs = run_tiles()
    decoded_wh = views[0].source_wh if tile_outputs else views[0].content_wh
    message = SimpleNamespace(format="jpeg", data=cv2.imencode(".jpg", frame)[1].tobytes())
    host_stages: dict[str, Callable[[], object]] = {
        "decode": lambda: create_lazy_image(message).decode_at_least(decoded_wh),
        "letterbox": lambda: detector.preprocess(frame, detector.backend.allocate_input),
        "nms": lambda: detector.postprocess(candidates, views, tile_outputs),
        **({"tiles": run_tiles} if tile_outputs else {}),
    }
    stages_ms = measure_median_ms(host_stages, duration_s / 4)
    detector_ms = measure_median_ms({"detector": lambda: detector(frame)}, duration_s / 4)["detector"]
    network = _profile_network(detector, images.repeat(detector.model.fixed_batch or 1, 0), duration_s / 2)
    stages_ms.update(network.stages_ms)
    return FrameProfile(
        model=str(detector.model.path),
        backend=detector.backend.description,
        camera_wh=views[0].source_wh,
        input_wh=(images.shape[2], images.shape[1]),
        detection_count=detection_count,
        stages_ms={stage: stages_ms[stage] for stage in _STAGE_LABELS if stage in stages_ms},
        detector_ms=detector_ms,
        plain_engine_ms=network.plain_engine_ms,
        layers_ms=dict(sorted(network.layers_ms.items(), key=lambda item: -item[1])),
    )


def format_profile(profile: FrameProfile) -> str:
    """Format `profile` as a table of stages, followed on TensorRT by a table of the slowest layers."""
    total_ms = sum(profile.stages_ms.values())
    rows = [[_STAGE_LABELS[stage], f"{ms:.3f}", f"{ms / total_ms:.0%}"] for stage, ms in profile.stages_ms.items()]
    rows.append(["Detector on a raw frame, end to end", f"{profile.detector_ms:.3f}", ""])
    if profile.plain_engine_ms is not None:
        rows.append(["Engine without a CUDA graph", f"{profile.plain_engine_ms:.3f}", ""])
    sizes = "Frame {}x{}, input {}x{}".format(*profile.camera_wh, *profile.input_wh)
    sections = [
        f"{profile.model} on {profile.backend}\n{sizes}, detections: {profile.detection_count}",
        f"{1000 / profile.detector_ms:.1f} frames per second, one frame at a time",
        format_table([["Stage", "ms", "% of total"], *rows]),
    ]
    if profile.layers_ms:
        slowest_layers = list(profile.layers_ms.items())[:_SLOWEST_LAYER_COUNT]
        rows = [[name[:_MAX_LAYER_NAME_LENGTH], f"{ms:.3f}"] for name, ms in slowest_layers]
        sections.append(format_table([[f"Slowest of {len(profile.layers_ms)} layers", "ms"], *rows]))
    return "\n\n".join(sections)


def _profile_network(detector: Detector, images: np.ndarray, duration_s: float) -> NetworkProfile:
    backend = detector.backend
    model = detector.model
    if isinstance(backend, TensorRtBackend):
        timing = backend.profile_inference(images, duration_s)
        decoding_ms = timing.inference_ms * compute_decoding_fraction(timing.layers_ms, model.to_onnx(None).graph)
        stages_ms = _build_stage_times(timing.inference_ms, decoding_ms, timing.upload_ms, timing.download_ms)
        return NetworkProfile(stages_ms, timing.plain_inference_ms, timing.layers_ms)
    # A CPU backend needs no copies. Its decoding time is the difference between the graphs with and without decoding.
    convolutions_model = replace(model, content=remove_decoding(model.to_onnx(images.shape)).SerializeToString())
    with closing(
        type(backend)(convolutions_model, detector.backend_settings, threading.Event())
    ) as convolutions_backend:
        convolutions_backend.infer(images)
        operations = {
            "complete": lambda: backend.infer(images),
            "convolutions": lambda: convolutions_backend.infer(images),
        }
        times_ms = measure_median_ms(operations, duration_s)
    decoding_ms = max(0.0, times_ms["complete"] - times_ms["convolutions"])
    return NetworkProfile(_build_stage_times(times_ms["complete"], decoding_ms))


def _build_stage_times(
    network_ms: float, decoding_ms: float, upload_ms: float = 0.0, download_ms: float = 0.0
) -> dict[str, float]:
    convolutions_ms = network_ms - decoding_ms
    return {"upload": upload_ms, "convolutions": convolutions_ms, "decoding": decoding_ms, "download": download_ms}
