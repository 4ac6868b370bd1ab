"""`edgeyolo detect`: detect and track objects in images, a video, a bag or a live source, without ROS."""

from __future__ import annotations

import argparse
import json
import logging
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Callable, ContextManager, Generator, Iterator

import numpy as np

from edgeyolo_core.common.atomic_write import replace_atomically, translate_write_errors
from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.detector_settings import IntervalSettings, PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.imaging.image_files import IMAGE_SUFFIXES
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.pipeline import Pipeline, PipelineResult
from edgeyolo_core.inference.pipeline.statistics import PipelineStatistics
from edgeyolo_core.streams.frames import DEFAULT_FRAME_RATE_HZ, BagMessageInfo, Frame, FrameSource
from edgeyolo_core.streams.prefetch import prefetch_images
from edgeyolo_core.streams.sinks import VIDEO_CODECS, check_not_source, open_sink
from edgeyolo_core.streams.sources import estimate_size_counts, open_source
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.tracking.tracker import TrackingSettings
from edgeyolo_core.visualization.annotation import draw_detections
from edgeyolo_ros.common.signals import set_event_on_signals
from edgeyolo_ros.verbs.flags import (
    add_detector_flags,
    add_settings_flags,
    add_topic_flag,
    create_settings,
    get_detector_settings,
)

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model, source, output, detector, tracking and bag flags to `parser`."""
    parser.add_argument("model", metavar="MODEL", help="A model file or a model name.")
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="An image, directory, video or bag, a webcam such as 0, a URL, csi://0, or a quoted GStreamer pipeline.",
    )
    parser.add_argument("--json", metavar="FILE", help="Write a line of JSON for each frame; - is standard output.")
    parser.add_argument(
        "--out", metavar="FILE", type=expand_user_path, help="Save an annotated image, video or directory."
    )
    parser.add_argument(
        "--rate",
        metavar="HZ",
        type=float,
        help=f"The frame rate of a directory or video; default: the video's, or {DEFAULT_FRAME_RATE_HZ:g}.",
    )
    add_detector_flags(parser, PostprocessSettings())
    parser.add_argument("--all-tiles", action="store_true", help="Also run a video's empty, unchanged tiles.")
    add_settings_flags(parser, TrackingSettings())
    add_settings_flags(parser, IntervalSettings())
    bags = parser.add_argument_group("for bags")
    add_topic_flag(bags)
    bags.add_argument(
        "--out-bag", metavar="DIR", type=expand_user_path, help="Write a copy of the bag, with the detections."
    )
    bags.add_argument(
        "--out-topic", metavar="NAME", default="/detections", help="The topic of the detections; default %(default)s."
    )
    bags.add_argument(
        "--distro",
        choices=("foxy", "galactic", "humble"),
        help="The vision_msgs layout; use humble for later distributions. Default: inferred from the bag.",
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Process every frame of the source and write the outputs. Return 1 if a frame was unreadable, otherwise 0.

    Raises:
        UserError: An argument is invalid, no frame is readable, or the source fails before its end.
        KeyboardInterrupt: A signal stopped a source that is not live.
    """
    if arguments.rate is not None and not 0.001 <= arguments.rate <= 1000:
        raise UserError(f"--rate is {arguments.rate:g}, but must be from 0.001 to 1000.")
    source = open_source(arguments.source, arguments.topic)
    source = _override_rate(source, arguments.rate) if arguments.rate else source
    tracker = create_settings(TrackingSettings, arguments).create_tracker()
    detect_interval = create_settings(IntervalSettings, arguments).detect_interval
    stop = threading.Event()
    with ExitStack() as stack:
        detector = stack.enter_context(Detector(arguments.model, stop=stop, **get_detector_settings(arguments)))
        if source.source_type == "directory":
            detector.plan_frame_sizes(estimate_size_counts(source.files))
        stack.enter_context(set_event_on_signals(stop))
        # The bag is committed last. It is never overwritten, so it would block a retry if another output then failed.
        add_to_bag = stack.enter_context(_open_output_bag(arguments, source, stop))
        write_line = stack.enter_context(_open_line_writer(arguments, source, detector.model.path))
        sink = stack.enter_context(open_sink(arguments.out, source)) if arguments.out else None
        format_json_line = partial(_format_json_line, has_carried_frames=detect_interval > 1)
        format_line = _format_text_line if arguments.json is None else format_json_line

        def write_result(result: PipelineResult[Frame]) -> None:
            frame = result.frame
            detections = result.detections
            write_line(format_line(frame, detections))
            if sink:
                # The image has no other consumer, so it is copied only if it is a view, as of a message.
                canvas = np.require(result.image, requirements=["C_CONTIGUOUS", "WRITEABLE", "OWNDATA"])
                draw_detections(canvas, detections)
                sink(frame, canvas)
            if add_to_bag and frame.bag_info:
                add_to_bag(frame.bag_info, result.lazy_image.size_wh, detections)

        start_time_s = time.perf_counter()
        pipeline = Pipeline(
            detector,
            write_result,
            live=source.is_live,
            skip_tiles=source.source_type not in ("image", "directory") and not arguments.all_tiles,
            decode=lambda frame: (frame.read_lazy_image or frame.read_image)(),
            detect_interval=detect_interval,
            trackers=[tracker] if tracker else [],
        )
        source_error = _submit_frames(pipeline, source, stop)
        # A signal is the normal end of a live source. For other sources, the partial outputs must not be committed.
        if stop.is_set() and not (source.is_live and pipeline.statistics.processed):
            raise KeyboardInterrupt
        if not pipeline.statistics.processed or (source_error and add_to_bag):
            raise source_error or UserError(f"No frame of {redact_credentials(arguments.source)} could be read.")
    statistics = pipeline.statistics
    if source.live:
        statistics = replace(statistics, dropped=statistics.dropped + source.live.get_status().dropped_count)
    _log_summary(statistics, time.perf_counter() - start_time_s, detector.model.info.candidates)
    if source_error:
        raise source_error
    return 1 if statistics.bad else 0


def _override_rate(source: FrameSource, rate_hz: float) -> FrameSource:
    """Set the frame rate, which replaces a video's own timestamps but not a bag's or a live source's."""
    if source.source_type != "video":
        return replace(source, rate_hz=rate_hz)
    return replace(
        source,
        rate_hz=rate_hz,
        iterate_frames=lambda: (replace(frame, time_s=None) for frame in source.iterate_frames()),
    )


def _submit_frames(pipeline: Pipeline[Frame], source: FrameSource, stop: threading.Event) -> UserError | None:
    """Submit frames until `source` ends or `stop` is set. Return a source error, so that earlier results are kept."""
    # A bag must be closed on this thread even after an error, not by the garbage collector.
    with pipeline, closing(_iterate_timestamped_frames(source, stop)) as frames:
        while not stop.is_set():
            try:
                frame = next(frames)
            except StopIteration:
                break
            except UserError as error:
                return error
            pipeline.submit(frame, time_s=frame.time_s)
    return None


def _iterate_timestamped_frames(source: FrameSource, stop: threading.Event) -> Generator[Frame, None, None]:
    if source.live:
        yield from source.live.iterate_frames(stop)
        return
    rate_hz = source.rate_hz or DEFAULT_FRAME_RATE_HZ
    frames = source.iterate_frames()
    # One thread would take longer to decode a large photograph than the network takes to process it.
    for index, frame in enumerate(prefetch_images(frames) if source.source_type == "directory" else frames):
        yield replace(frame, time_s=index / rate_hz) if frame.time_s is None else frame


def _open_output_bag(
    arguments: argparse.Namespace, source: FrameSource, stop: threading.Event
) -> ContextManager[Callable[[BagMessageInfo, tuple[int, int], Detections], None] | None]:
    if arguments.out_bag is None:
        return nullcontext()
    if source.source_type != "bag":
        raise UserError(f"--out-bag adds detections to a copy of a bag, but the source type is {source.source_type}.")
    other_outputs = [expand_user_path(str(name)).resolve() for name in (arguments.out, arguments.json) if name]
    if any(arguments.out_bag.resolve() in (path, *path.parents) for path in other_outputs):
        raise UserError(f"--out-bag {arguments.out_bag} must contain only the bag. Put --out and --json outside it.")
    from edgeyolo_core.streams.rosbag.writer import open_detection_writer

    return open_detection_writer(
        expand_user_path(arguments.source), arguments.out_bag, arguments.out_topic, arguments.distro, stop
    )


@contextmanager
def _open_line_writer(
    arguments: argparse.Namespace, source: FrameSource, model_path: Path
) -> Iterator[Callable[[str], None]]:
    if arguments.json in (None, "-", "/dev/stdout"):
        yield partial(print, flush=True)
        return
    path = expand_user_path(arguments.json)
    if path.suffix.lower() in (*IMAGE_SUFFIXES, *VIDEO_CODECS, ".onnx"):
        raise UserError(
            f"--json is {path}, which has an image, video or model suffix. Use a name such as detections.jsonl."
        )
    check_not_source([path], source)
    if path.resolve() in (model_path.resolve(), arguments.out and arguments.out.resolve()):
        raise UserError(f"--json {path} would replace the model or --out. Use another path.")
    with replace_atomically(path) as temporary_path, open(temporary_path, "w", encoding="utf-8") as file:

        def write_line(line: str) -> None:
            with translate_write_errors(path):
                print(line, file=file)

        yield write_line


def _format_json_line(frame: Frame, detections: Detections, has_carried_frames: bool) -> str:
    record: dict[str, object] = {"source": frame.source}
    if frame.index is not None:
        record["frame"] = frame.index
    if frame.bag_info:
        record["stamp_ns"] = frame.bag_info.stamp_ns
    elif frame.capture_time_s is not None:
        record["stamp_ns"] = round(frame.capture_time_s * 1e6) * 1000
    if has_carried_frames:
        record["carried"] = detections.carried
    record["detections"] = detections.to_records()
    return json.dumps(record)


def _format_text_line(frame: Frame, detections: Detections) -> str:
    label = frame.source if frame.index is None else f"{frame.source} #{frame.index}"
    class_counts = ", ".join(f"{count} {name}" for name, count in Counter(detections.names).most_common())
    return f"{label}: {class_counts or 'nothing'}{' (carried)' if detections.carried else ''}"


def _log_summary(statistics: PipelineStatistics, elapsed_s: float, candidate_count: int) -> None:
    counts = {"carried": statistics.carried, "dropped": statistics.dropped, "unreadable": statistics.bad}
    details = "".join(f", {count} {name}" for name, count in counts.items() if count)
    noun = "frame" if statistics.processed == 1 else "frames"
    log.info("%d %s in %.1f s%s", statistics.processed, noun, elapsed_s, details)
    if statistics.truncated:
        log.warning(
            "In %d frame(s), --max-detections discarded the lowest-confidence detections.", statistics.truncated
        )
    if statistics.saturated:
        log.warning(
            "In %d frame(s), all %d candidates passed the score threshold, so some detections may be missing.",
            statistics.saturated,
            candidate_count,
        )
