"""`edgeyolo bench`: benchmark models, or compare the detector node with other implementations (benchmarks/nodes)."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn, Sequence

import cv2

from edgeyolo_core.common.atomic_write import check_writable, write_atomically
from edgeyolo_core.common.dependencies import is_installed
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.common.settings import parse_size
from edgeyolo_core.datasets.summary import format_table
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.model_zoo.registry import STARTER, check_model_exists
from edgeyolo_core.streams.sources import open_source
from edgeyolo_ros.common.package_share import find_share_file
from edgeyolo_ros.profiling.frame_profile import format_profile, profile_frame
from edgeyolo_ros.profiling.model_benchmark import BENCHMARK_BATCH_SIZE, ModelBenchmarkResult, benchmark_models
from edgeyolo_ros.system.machine import describe_machine
from edgeyolo_ros.verbs.flags import (
    add_backend_flags,
    check_json_suffix,
    get_explicit_backend_settings,
    parse_size_flag,
)

# The default trial duration in seconds of each part of the node comparison in benchmarks/nodes.
_PART_TRIAL_DURATIONS_S = {
    "overhead": 3.0,
    "rate": 2.0,
    "age": 4.0,
    "edgeyolo": 3.0,
    "start": 10.0,
    "grid": 0.7,
}
# Each of these selects the node comparison.
_NODE_OPTIONS = ("nodes", "parts", "plot", "checkpoint", "rate", "memory_of")
_DEFAULT_CAMERA_WH = (1280, 720)
_DEFAULT_CAMERA_RATE_HZ = 30.0
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MODEL_TRIAL_DURATION_S = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model benchmark and node comparison flags to `parser`."""
    parser.epilog = "Without MODEL or --nodes, it profiles the starter model on a 1280x720 frame."
    parser.add_argument("models", metavar="MODEL", nargs="*", help="Model files or names, timed in interleaved trials.")
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"The duration of one trial; default {_MODEL_TRIAL_DURATION_S:g} for models, or each part's default.",
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="The number of trials per model or node; default %(default)s."
    )
    parser.add_argument("--json", metavar="FILE", help="Also write the metrics to this file.")
    models = parser.add_argument_group("for models")
    models.add_argument(
        "--profile", action="store_true", help="Report the latency of each stage. Accepts --source and --camera."
    )
    add_backend_flags(models, excluded_fields=("tile", "fallback_tile", "tile_overlap", "batch"))
    nodes = parser.add_argument_group("for the node comparison")
    nodes.add_argument("--nodes", action="store_true", default=None, help="Compare nodes; all parts take 25 minutes.")
    nodes.add_argument(
        "--parts",
        metavar="PART",
        nargs="+",
        choices=_PART_TRIAL_DURATIONS_S,
        help=f"Any of {', '.join(_PART_TRIAL_DURATIONS_S)}; default all.",
    )
    nodes.add_argument("--plot", metavar="FILE", help="Plot the metrics to this file.")
    nodes.add_argument("--checkpoint", metavar="PTH", help="An official checkpoint; default: a random edgeyolo_tiny.")
    nodes.add_argument(
        "--source", metavar="SOURCE", help="Any source, whose first frame is used; default: the sample image."
    )
    nodes.add_argument("--camera", metavar="WxH", help="The frame size, in all parts except grid; default 1280x720.")
    nodes.add_argument("--rate", metavar="HZ", type=float, help="The frame rate, unless a part sets it; default 30.")
    nodes.add_argument("--memory-of", metavar="MODEL", help="Also measure the node's memory with this model.")


def run_command(arguments: argparse.Namespace) -> int:
    """Profile or benchmark models and return 0, or replace this process with the node comparison.

    Raise `UserError` if `arguments` are invalid or conflict.
    """
    explicit_values = {name: value for name, value in vars(arguments).items() if value is not None}
    if not all(0 < explicit_values.get(name, 1) < float("inf") for name in ("rate", "seconds", "rounds")):
        raise UserError("--rate, --seconds and --rounds must be above 0.")
    node_options = [name for name in _NODE_OPTIONS if name in explicit_values]
    has_model_options = bool(arguments.models or arguments.profile or get_explicit_backend_settings(arguments))
    if node_options and has_model_options:
        flag = node_options[0].replace("_", "-")
        raise UserError(f"--{flag} is for comparing nodes, which accepts neither MODEL nor the model options.")
    is_profile = arguments.profile or not arguments.models
    if not is_profile and (arguments.camera or arguments.source):
        raise UserError("--camera and --source are for --profile and --nodes. Add --profile, or set --size instead.")
    json_path = expand_user_path(arguments.json) if arguments.json else None
    if json_path:
        check_json_suffix(json_path)
        check_writable(json_path)
    if node_options:
        _compare_nodes(arguments, json_path)
    if is_profile:
        _profile_models(arguments, json_path)
    else:
        _run_model_benchmark(arguments, json_path)
    if not arguments.models:
        print(
            "\n`edgeyolo bench MODEL` times other models, and `edgeyolo bench --nodes` compares the node with others."
        )
    return 0


def _compare_nodes(arguments: argparse.Namespace, json_path: Path | None) -> NoReturn:
    """Validate all options, so that a late part cannot fail on them, and then exec the comparison script."""
    camera_wh = parse_size_flag("--camera", arguments.camera) or _DEFAULT_CAMERA_WH
    parts = list(dict.fromkeys(arguments.parts or _PART_TRIAL_DURATIONS_S))
    plot_path = expand_user_path(arguments.plot) if arguments.plot else None
    if plot_path:
        if plot_path.suffix.lower() not in _PLOT_SUFFIXES:
            raise UserError(f"--plot is {plot_path}, but must end in one of {', '.join(_PLOT_SUFFIXES)}.")
        if parts == ["start"]:
            raise UserError("The part `start` has nothing to plot. Add another part, or omit --plot.")
        check_writable(plot_path)
    has_real_networks = bool({"edgeyolo", "start"}.intersection(parts))
    if (arguments.checkpoint or arguments.memory_of) and not has_real_networks:
        raise UserError("--checkpoint and --memory-of are for the parts `edgeyolo` and `start`. Add one to --parts.")
    checkpoint = expand_user_path(arguments.checkpoint).resolve(strict=True) if arguments.checkpoint else None
    if arguments.memory_of:
        check_model_exists(arguments.memory_of)
    required_modules = ["rclpy", "vision_msgs"]
    if has_real_networks:
        required_modules.append("torch")
    if plot_path:
        required_modules.append("matplotlib")
    for module in required_modules:
        if not is_installed(module):
            raise ModuleNotFoundError(name=module)
    trial_durations_s = {part: arguments.seconds or _PART_TRIAL_DURATIONS_S[part] for part in parts}
    options = {"camera_wh": camera_wh, "parts": trial_durations_s, "rate": arguments.rate or _DEFAULT_CAMERA_RATE_HZ}
    options.update(json=json_path, plot=plot_path, checkpoint=checkpoint)
    script_path = find_share_file("benchmarks/nodes/compare.py")
    os.execv(
        sys.executable, [sys.executable, str(script_path), json.dumps({**vars(arguments), **options}, default=str)]
    )


def _run_model_benchmark(arguments: argparse.Namespace, json_path: Path | None) -> None:
    settings = get_explicit_backend_settings(arguments)
    seconds = arguments.seconds or _MODEL_TRIAL_DURATION_S
    with ExitStack() as stack:
        detectors = [stack.enter_context(Detector(model, tile=0, **settings)) for model in arguments.models]
        results = benchmark_models(detectors, parse_size(settings.get("input_size", "")), seconds, arguments.rounds)
    machine = describe_machine()
    print(f"{machine}; medians of {arguments.rounds} x {seconds:g} s\n\n{_format_benchmark_report(results)}")
    for detector, result in zip(detectors, results):
        if tile := detector.model.info.tile:
            print(f"{result.model} also runs once for each tile of {tile} pixels. --profile times a whole frame.")
    if json_path:
        metrics = {"machine": machine, "models": [asdict(result) for result in results]}
        write_atomically(json_path, json.dumps(metrics, indent=2).encode())


def _profile_models(arguments: argparse.Namespace, json_path: Path | None) -> None:
    camera_wh = parse_size_flag("--camera", arguments.camera) or _DEFAULT_CAMERA_WH
    first_frame = next(iter(open_source(arguments.source or SAMPLE_IMAGE_PATH)), None)
    if first_frame is None:
        raise UserError(f"--source {arguments.source} has no frame.")
    frame = cv2.resize(first_frame.image, camera_wh)
    machine = describe_machine()
    profiles = []
    print(machine)
    for model in arguments.models or [STARTER]:
        with Detector(model, **get_explicit_backend_settings(arguments)) as detector:
            profiles.append(profile_frame(detector, frame, arguments.seconds or _MODEL_TRIAL_DURATION_S))
        print(f"\n{format_profile(profiles[-1])}")
    if json_path:
        metrics = {"machine": machine, "profiles": [asdict(profile) for profile in profiles]}
        write_atomically(json_path, json.dumps(metrics, indent=2).encode())


def _format_benchmark_report(results: Sequence[ModelBenchmarkResult]) -> str:
    rows: list[Sequence[object]] = [
        ["", *(result.model for result in results)],
        ["Backend", *(result.backend for result in results)],
        ["Input", *("{}x{}".format(*result.input_wh) for result in results)],
        ["Batch 1, ms", *(f"{result.latency_ms:.1f}" for result in results)],
        ["  95th percentile", *(f"{result.latency_p95_ms:.1f}" for result in results)],
        [
            "  speed relative to the first model",
            *(f"{results[0].latency_ms / result.latency_ms:.2f}" for result in results),
        ],
        [f"Batch {BENCHMARK_BATCH_SIZE}, frames per second", *(f"{result.batch_hz:.1f}" for result in results)],
        ["  published", *(result.published_hz or "-" for result in results)],
    ]
    if any(result.published_hz for result in results):
        return f"{format_table(rows)}\n\nPublished: COCO's 80 classes on a Jetson AGX Xavier, in FP16 and with NMS."
    return f"{format_table(rows)}\n\nPublished results cover the five EdgeYOLO networks at 640x640; see docs/jetson.md."
