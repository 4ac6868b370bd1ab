"""Compares our node with baseline nodes over DDS. `edgeyolo bench` runs this script with its options as JSON."""

from __future__ import annotations

import json
import logging
import os
import platform
import signal
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import rclpy

import real_network_scenarios
import report
import simulated_scenarios
from comparison import ComparisonRunner
from edgeyolo_core import UserError
from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.streams.sources import open_source
from edgeyolo_ros.nodes.common.runner import create_node
from edgeyolo_ros.system.machine import describe_machine
from metrics import PartResult
from trials import Harness

# The keys are the values of `edgeyolo bench --parts`.
PARTS = {
    "overhead": simulated_scenarios.measure_overhead,
    "rate": simulated_scenarios.measure_saturated_rate,
    "age": simulated_scenarios.measure_result_age,
    "edgeyolo": real_network_scenarios.measure_edgeyolo,
    "start": real_network_scenarios.measure_startup,
    "grid": simulated_scenarios.measure_grid,
}


def describe_platform() -> str:
    ros_distro = os.environ.get("ROS_DISTRO", "ROS 2")
    return f"{describe_machine()}; Python {platform.python_version()}; {ros_distro}"


def write_results(results: list[PartResult], options: Namespace) -> None:
    if options.json:
        content = {"machine": describe_platform(), "parts": [asdict(result) for result in results]}
        write_atomically(Path(options.json), json.dumps(content, indent=1).encode())
    if options.plot and any(result.contests for result in results):
        plot_path = Path(options.plot)
        write_atomically(plot_path, report.render_plot(results, describe_platform(), plot_path.suffix))


def main(options: Namespace) -> None:
    options.camera_wh = tuple(options.camera_wh)
    source_image = next(open_source(options.source or str(SAMPLE_IMAGE_PATH)).iterate_frames()).read_image()
    results: list[PartResult] = []
    with ExitStack() as cleanup:
        node = create_node(rclpy, "bench_subscriber", [], cleanup)
        logging.getLogger("edgeyolo_core").setLevel(logging.WARNING)
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, signal.default_int_handler)
        harness = Harness(node, Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
        cleanup.callback(harness.executor.shutdown)
        if options.checkpoint:
            from edgeyolo_core.models.checkpoints.native import load_checkpoint

            # Reject an invalid checkpoint now, instead of after the parts that do not use it.
            load_checkpoint(Path(options.checkpoint))
        print(f"{describe_platform()}\n")
        for part_name, trial_duration_s in options.parts.items():
            runner = ComparisonRunner(harness, source_image, options.rounds, trial_duration_s)
            result = PartResult(part_name, f"{options.rounds} rounds of {trial_duration_s:g} s")
            PARTS[part_name](runner, options, result)
            results.append(result)
            print(report.format_result(result), flush=True)
            # Write after each part, so that an interrupted run keeps its completed parts.
            write_results(results, options)


if __name__ == "__main__":
    try:
        main(Namespace(**json.loads(sys.argv[1])))
    except UserError as error:
        sys.exit(f"edgeyolo bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
