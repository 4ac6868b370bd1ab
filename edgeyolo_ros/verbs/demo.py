"""`edgeyolo demo`: run a camera node, the detector node and a subscriber, and save the annotated output."""

from __future__ import annotations

import argparse
import math
import statistics
import threading
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Generator, Sequence, cast

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.imaging.image_files import IMAGE_SUFFIXES, SAMPLE_IMAGE_PATH
from edgeyolo_core.inference.masking.mask import load_mask
from edgeyolo_core.model_zoo.registry import STARTER, resolve_model_path
from edgeyolo_core.streams.frames import Frame
from edgeyolo_core.streams.sinks import check_not_source, open_sink, write_image
from edgeyolo_core.streams.sources import open_source
from edgeyolo_ros.common.signals import set_event_on_signals
from edgeyolo_ros.verbs.flags import add_mask_flag, add_topic_flag

_STILL_IMAGE_RATE_HZ = 30.0
_DEFAULT_DURATIONS_S = {"image": 3.0, "webcam": 10.0, "stream": 10.0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the source, model, output and duration flags to `parser`."""
    parser.add_argument(
        "--source",
        metavar="SOURCE",
        help="An image, directory, video, bag, webcam, URL or pipeline; default: the sample image.",
    )
    add_topic_flag(parser)
    add_mask_flag(parser)
    parser.add_argument("--model", default=STARTER, help="A model file or a model name; default %(default)s.")
    parser.add_argument(
        "--out", metavar="FILE", type=expand_user_path, help="The annotated output; default edgeyolo_demo.jpg, or .mp4."
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help="The duration; default 3 for an image, 10 for a live source, otherwise the entire source.",
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Run the nodes, save the annotated image or video, print the detections and latency, and return 0.

    Raise `UserError` if `arguments` are invalid or no frame is received, or `KeyboardInterrupt` on a signal before the
    first result.
    """
    source_name = arguments.source or str(SAMPLE_IMAGE_PATH)
    source = open_source(source_name, arguments.topic)
    output_path = arguments.out or Path("edgeyolo_demo.jpg" if source.is_single_image else "edgeyolo_demo.mp4")
    check_not_source([output_path], source)
    if arguments.seconds is not None and not arguments.seconds > 0:
        raise UserError(f"--seconds is {arguments.seconds:g}, but must be above 0.")
    duration_s = arguments.seconds or _DEFAULT_DURATIONS_S.get(source.source_type, math.inf)
    mask = load_mask(arguments.mask)
    if source.live or mask:
        # The nodes would retry a failing source, or reject each frame for the mask, forever. This raises the cause.
        with closing(cast("Generator[Frame, None, None]", source.iterate_frames())) as frames:
            frame = next(frames, None)
        if frame and mask:
            height, width, _ = frame.read_image().shape
            mask.scale_to_frame((width, height))
    camera_parameters: dict[str, object] = {"source": source_name, "loop": False, "bag_topic": arguments.topic or ""}
    if source.is_single_image:
        camera_parameters.update(source=str(source.files[0]), loop=True, rate_hz=_STILL_IMAGE_RATE_HZ)
    from edgeyolo_ros.nodes.demo import stream_demo_results

    detector_parameters = {"model": str(resolve_model_path(arguments.model)), "mask": arguments.mask or ""}
    # The arrival time and the latency of each frame.
    timings_s: list[tuple[float, float]] = []
    best_result = None
    with ExitStack() as stack:
        sink = None
        if output_path.suffix.lower() not in IMAGE_SUFFIXES:
            sink = stack.enter_context(open_sink(output_path, source))
        stop = stack.enter_context(set_event_on_signals(threading.Event()))
        for result in stack.enter_context(closing(stream_demo_results(detector_parameters, camera_parameters, stop))):
            if sink:
                sink(Frame("demo", len(timings_s), result.annotated_image.copy), result.annotated_image)
            if best_result is None or len(result.detections) > len(best_result.detections):
                best_result = result
            timings_s.append((result.arrival_time_s, result.age_s))
            if result.arrival_time_s - timings_s[0][0] >= duration_s:
                break
        if best_result is None:
            raise (
                KeyboardInterrupt
                if stop.is_set()
                else UserError(f"No frame of {redact_credentials(source_name)} was received.")
            )
    if not sink:
        write_image(output_path, best_result.annotated_image)
    heading = "Detected" if source.is_single_image else "Detected, in the frame with the most objects"
    print(f"\n{heading}: {_format_detections(best_result.detections)}.")
    print(_format_timing(timings_s))
    print(f"Saved {output_path}.")
    return 0


def _format_detections(detections: Sequence[tuple[str, float]]) -> str:
    best_scores = dict(sorted(detections))
    counts = Counter(name for name, _ in detections)
    return (
        ", ".join(f"{count} {name} (best score {best_scores[name]:.2f})" for name, count in counts.most_common())
        or "nothing"
    )


def _format_timing(timings_s: Sequence[tuple[float, float]]) -> str:
    span_s = timings_s[-1][0] - timings_s[0][0]
    rate = f" at {(len(timings_s) - 1) / span_s:.1f} Hz" if span_s else ""
    latency_ms = 1000 * statistics.median(latency_s for _, latency_s in timings_s)
    return f"{len(timings_s)} frames received over DDS{rate}, with a median end-to-end latency of {latency_ms:.0f} ms."
