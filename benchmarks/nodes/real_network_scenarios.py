"""The benchmark parts with real networks, on the backend that `auto` selects."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2

from comparison import ComparisonRunner
from edgeyolo_core import Detector
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.model_zoo.registry import STARTER
from metrics import PartResult, Scenario, SummaryMetric
from simulated_backend import INPUT_SIDE
from simulated_scenarios import BARE_NETWORK, CONVENTIONAL, OURS, SEQUENTIAL
from trials import Subject, create_script_command

_UNTRAINED_DETECTION_COUNT = 20


class PreparedModel(NamedTuple):
    path: Path
    score_threshold: float
    backend_description: str

    def create_node_subject(self, name: str, *parameters: str, is_sequential: bool = False) -> Subject:
        if is_sequential:
            command = [*create_script_command("detector_node.py"), "--sequential", "--ros-args"]
        else:
            command = [sys.executable, "-m", "edgeyolo_ros", "detector", "--ros-args"]
        for parameter in (f"model:={self.path}", f"score_threshold:={self.score_threshold:.9f}", *parameters):
            command += ["-p", parameter]
        return Subject(name, command)

    def create_loop_subject(self, name: str, image_path: Path) -> Subject:
        arguments = [self.path, image_path, "--score-threshold", self.score_threshold]
        return Subject(name, [*create_script_command("inference_loop.py"), *arguments], is_node=False)


def _prepare_model(model: Path | str, image_path: Path, is_trained: bool) -> PreparedModel:
    """Load `model` once, so that the `auto` backend is selected and any engine is built before the timing starts."""
    with Detector(model, score_threshold=0) as detector:
        scores = detector(cv2.imread(str(image_path))).score
        threshold = PostprocessSettings.score_threshold
        if not is_trained:
            # The scores of an untrained network are arbitrary, so set the threshold for a typical detection count.
            threshold = float(scores[:_UNTRAINED_DETECTION_COUNT][-1]) * 0.9999
        return PreparedModel(detector.model.path.resolve(), threshold, detector.backend.description)


@lru_cache
def _prepare_edgeyolo_models(checkpoint: str | None, image_path: Path) -> tuple[Path, PreparedModel, PreparedModel]:
    """Return the path of `checkpoint`, or of a random one if it is None, and its FP32 and INT8 models."""
    from random_checkpoint import write_random_checkpoint

    image = cv2.imread(str(image_path))
    is_trained = bool(checkpoint)
    checkpoint_path = Path(checkpoint or image_path.with_name("random.pth"))
    fp32_path = image_path.with_name("fp32.onnx")
    int8_path = image_path.with_name("int8.onnx")
    if not is_trained:
        write_random_checkpoint(checkpoint_path, image)
    convert_model(checkpoint_path, fp32_path)
    with Detector(fp32_path, backend="onnxruntime") as detector:
        quantizer = Quantizer(detector.model.to_onnx(None), [detector.preprocess(image)[0]])
    int8_model = quantizer.build_model(quantizer.quantizable_convolutions, quantizer.convolutions)
    int8_path.write_bytes(int8_model.SerializeToString())
    fp32_model = _prepare_model(fp32_path, image_path, is_trained)
    int8_model = _prepare_model(int8_path, image_path, is_trained)
    return checkpoint_path, fp32_model, int8_model


def _prepare_extra_models(options: Namespace, image_path: Path) -> dict[str, PreparedModel]:
    """Return the model of `--memory-of`, if any, by its file name."""
    if not options.memory_of:
        return {}
    return {Path(options.memory_of).name: _prepare_model(options.memory_of, image_path, is_trained=True)}


def measure_edgeyolo(runner: ComparisonRunner, options: Namespace, result: PartResult) -> None:
    """Compare our node with the conventional node, and split the speedup into its factors."""
    image_path = runner.write_frame(options.camera_wh)
    checkpoint, fp32, int8 = _prepare_edgeyolo_models(options.checkpoint, image_path)
    conventional_command = create_script_command("conventional_node.py")
    conventional_command += ["--checkpoint", checkpoint, "--score-threshold", fp32.score_threshold]
    square_size = f"{INPUT_SIDE}x{INPUT_SIDE}"
    conventional_rectangular = f"{CONVENTIONAL}, rectangular input"
    ours_square = f"{OURS} at {square_size}"
    ours_int8 = f"{OURS} in INT8"
    subjects = [
        Subject(CONVENTIONAL, [*conventional_command, "--ros-args"]),
        Subject(conventional_rectangular, [*conventional_command, "--rectangular", "--ros-args"]),
        fp32.create_node_subject(ours_square, f"input_size:={square_size}"),
        fp32.create_node_subject(SEQUENTIAL, is_sequential=True),
        fp32.create_node_subject(OURS),
        fp32.create_loop_subject(BARE_NETWORK, image_path),
        int8.create_node_subject(ours_int8),
    ]
    for name, model in _prepare_extra_models(options, image_path).items():
        subjects.append(model.create_node_subject(f"{OURS} with {name}"))
    network_name = checkpoint.name if options.checkpoint else "untrained edgeyolo_tiny"
    network = f"{network_name} on {fp32.backend_description} and {int8.backend_description}"
    comparison = runner.compare_subjects(Scenario(options.camera_wh, "raw", options.rate, network), subjects)
    result.contests.append(comparison)
    for label, subject, baseline in (
        ("Speedup over the conventional node", OURS, CONVENTIONAL),
        ("  from the input shape", conventional_rectangular, CONVENTIONAL),
        ("  from the backend", SEQUENTIAL, conventional_rectangular),
        ("  from the pipeline", OURS, SEQUENTIAL),
        ("Speedup in INT8 over the conventional node", ours_int8, CONVENTIONAL),
        ("Speedup from the input shape in our node", OURS, ours_square),
        ("Saturated rate, ours / bare network", OURS, BARE_NETWORK),
    ):
        speedup = SummaryMetric.from_ratios(label, comparison[subject].saturated_hz, comparison[baseline].saturated_hz)
        result.findings.append(speedup)


def measure_startup(runner: ComparisonRunner, options: Namespace, result: PartResult) -> None:
    """Measure the time to the first result for each model, and the CPU usage of an idle node."""
    image_path = runner.write_frame(options.camera_wh)
    _, fp32, int8 = _prepare_edgeyolo_models(options.checkpoint, image_path)
    network_name = Path(options.checkpoint or "edgeyolo_tiny").name
    models = {
        STARTER: _prepare_model(STARTER, image_path, is_trained=True),
        network_name: fp32,
        f"{network_name} in INT8": int8,
        **_prepare_extra_models(options, image_path),
    }
    startup_times_s: dict[str, list[float]] = {name: [] for name in models}
    idle_cpu_percent = []
    for _ in range(runner.round_count):
        for name, model in models.items():
            with runner.harness.start_subjects([model.create_node_subject(name)], image_path, "raw") as (node,):
                startup_times_s[name].append(node.measure_startup_time_s())
                if name == STARTER:
                    node.warm_up()
                    start_cpu_s = node.read_cpu_time_s()
                    time.sleep(runner.trial_duration_s)
                    idle_cpu_percent.append((node.read_cpu_time_s() - start_cpu_s) * 100 / runner.trial_duration_s)
    for name, times_s in startup_times_s.items():
        result.findings.append(SummaryMetric.from_values(f"Seconds from startup to the first result, {name}", times_s))
    result.findings.append(SummaryMetric.from_values("Idle CPU usage, percent of one core", idle_cpu_percent))
