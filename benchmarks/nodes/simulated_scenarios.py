"""The benchmark parts with a simulated network, which measure only the overhead that a node adds."""

from __future__ import annotations

from argparse import Namespace
from itertools import product
from typing import NamedTuple, Sequence

import simulated_backend
from comparison import ComparisonRunner
from metrics import ComparisonResult, PartResult, Scenario, SummaryMetric
from trials import Subject, create_script_command

ECHO = "echo"
TUNED_ECHO = "echo, with our malloc settings"
BARE_NETWORK = "bare network"
OURS = "ours"
SEQUENTIAL = "ours, sequential"
SYNCHRONOUS = "ours, synchronous backend"
CONVENTIONAL = "conventional"
GRID_SIZES_WH = ((640, 480), (1280, 720), (1920, 1080), (3840, 2160))
GRID_OBJECT_COUNTS = (0, 10, 100, 300)
_DEFAULT_OBJECT_COUNT = 100


class _GridPoint(NamedTuple):
    transport: str
    pixels: int
    objects: int


def _compare_subjects(
    runner: ComparisonRunner, scenario: Scenario, names: Sequence[str], measure_throughput: bool = True
) -> ComparisonResult:
    model_path = runner.harness.directory / "simulated.onnx"
    simulated_backend.write_model(model_path)
    simulation = ["--simulate", scenario.network_ms, scenario.objects]
    baseline_arguments = ["--ros-args"]
    detector_arguments = ["--ros-args", "-p", f"model:={model_path}", "-p", "backend:=onnxruntime"]
    if scenario.transport == "jpeg":
        baseline_arguments.insert(0, "--jpeg")
        detector_arguments += ["-p", "image_transport:=compressed"]
    loop_arguments = [model_path, runner.write_frame(scenario.camera_wh), "--backend", "onnxruntime"]
    echo_node = create_script_command("echo_node.py")
    detector_node = create_script_command("detector_node.py")
    commands = {
        ECHO: [*echo_node, *baseline_arguments],
        TUNED_ECHO: [*echo_node, "--tuned", *baseline_arguments],
        BARE_NETWORK: [*create_script_command("inference_loop.py"), *loop_arguments, *simulation],
        OURS: [*detector_node, *simulation, *detector_arguments],
        SYNCHRONOUS: [*detector_node, "--synchronous", *simulation, *detector_arguments],
        SEQUENTIAL: [*detector_node, "--sequential", *simulation, *detector_arguments],
        CONVENTIONAL: [*create_script_command("conventional_node.py"), *simulation, *baseline_arguments],
    }
    subjects = [Subject(name, commands[name], is_node=name != BARE_NETWORK) for name in names]
    return runner.compare_subjects(scenario, subjects, measure_throughput)


def _create_scenario(
    size_wh: tuple[int, int],
    rate_hz: float,
    network_ms: int,
    object_count: int = _DEFAULT_OBJECT_COUNT,
    transport: str = "raw",
) -> Scenario:
    return Scenario(size_wh, transport, rate_hz, f"simulated {network_ms} ms", network_ms, object_count)


def measure_overhead(runner: ComparisonRunner, options: Namespace, result: PartResult) -> None:
    """Measure the latency with a network that takes no time."""
    scenario = _create_scenario(options.camera_wh, options.rate, 0)
    names = (ECHO, TUNED_ECHO, OURS, SEQUENTIAL, CONVENTIONAL)
    comparison = _compare_subjects(runner, scenario, names, measure_throughput=False)
    result.contests.append(comparison)
    for name in (ECHO, TUNED_ECHO, CONVENTIONAL):
        label = f"p50 latency, ours / {name}"
        result.findings.append(SummaryMetric.from_ratios(label, comparison[OURS].p50_ms, comparison[name].p50_ms))


def measure_saturated_rate(runner: ComparisonRunner, options: Namespace, result: PartResult) -> None:
    """Measure the throughput when the camera is faster than the network."""
    for network_ms in (5, 15):
        scenario = _create_scenario(options.camera_wh, options.rate, network_ms)
        comparison = _compare_subjects(runner, scenario, (BARE_NETWORK, OURS, SYNCHRONOUS, SEQUENTIAL, CONVENTIONAL))
        result.contests.append(comparison)
        network_hz = 1000 / network_ms
        baselines_hz = {f"the network's {network_hz:.0f} Hz": [network_hz] * runner.round_count}
        baselines_hz.update({name: comparison[name].saturated_hz for name in (SYNCHRONOUS, SEQUENTIAL, CONVENTIONAL)})
        for name, rates_hz in baselines_hz.items():
            label = f"Saturated rate at {network_ms} ms, ours / {name}"
            result.findings.append(SummaryMetric.from_ratios(label, comparison[OURS].saturated_hz, rates_hz))


def measure_result_age(runner: ComparisonRunner, options: Namespace, result: PartResult) -> None:
    """Check that the latency is bounded when the camera is three times as fast as the network."""
    for network_ms in (15, 50):
        scenario = _create_scenario(options.camera_wh, 3000 / network_ms, network_ms)
        names = (BARE_NETWORK, OURS, SEQUENTIAL, CONVENTIONAL)
        comparison = _compare_subjects(runner, scenario, names, measure_throughput=False)
        result.contests.append(comparison)
        bound_ms = 2 * network_ms + 1000 / scenario.rate_hz
        values = {
            "p99 latency / (2 inference times + 1 frame period)": comparison[OURS].p99_ms / bound_ms,
            "p50 latency, last third / first third of a trial": comparison[OURS].growth,
        }
        for label, value in values.items():
            result.findings.append(SummaryMetric.from_values(f"At {network_ms} ms, our {label}", [value]))


def measure_grid(runner: ComparisonRunner, options: Namespace, result: PartResult) -> None:
    """Measure every combination of transport, camera size and object count."""
    cpu_ms = {}
    for transport, (width, height), object_count in product(("raw", "jpeg"), GRID_SIZES_WH, GRID_OBJECT_COUNTS):
        scenario = _create_scenario((width, height), options.rate, 5, object_count, transport)
        # The cost of these two does not depend on the object count.
        baselines = (ECHO, BARE_NETWORK) if object_count == GRID_OBJECT_COUNTS[0] else ()
        comparison = _compare_subjects(runner, scenario, (*baselines, OURS, SEQUENTIAL, CONVENTIONAL))
        result.contests.append(comparison)
        cpu_ms[_GridPoint(transport, width * height, object_count)] = comparison[OURS].cpu_ms
    for axis in ("pixels", "objects"):
        label = f"Maximum growth of our CPU time / growth of the {axis}"
        result.findings.append(SummaryMetric.from_values(label, [_compute_max_relative_growth(cpu_ms, axis)]))


def _compute_max_relative_growth(cpu_ms: dict[_GridPoint, float], axis: str) -> float:
    """Return the largest ratio of CPU time growth to growth of `axis`, between points that differ only in `axis`."""
    ratios = []
    for smaller, larger in product(cpu_ms, repeat=2):
        low = getattr(smaller, axis)
        high = getattr(larger, axis)
        if 0 < low < high and smaller._replace(**{axis: high}) == larger:
            ratios.append(cpu_ms[larger] / cpu_ms[smaller] / (high / low))
    return max(ratios)
