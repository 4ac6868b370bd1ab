"""`edgeyolo tune`: write the detector's parameter file with the best AP that holds a frame rate on this machine."""

from __future__ import annotations

import argparse
import logging
import os
import shlex
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Iterator

from edgeyolo_core.backends.tensorrt.backend import TensorRtBackend
from edgeyolo_core.common.atomic_write import check_writable, write_atomically
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.generated_file import write_generated_file
from edgeyolo_core.common.params_format import format_params_file
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.common.text_io import INVALID_CHARACTER, escape_control_characters
from edgeyolo_core.datasets.loader import check_output_outside_dataset, read_valid_dataset
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import resolve_model_path
from edgeyolo_core.tuning.measurement import CachingMeasurer
from edgeyolo_core.tuning.report import draw_trial_plot, format_trial_table
from edgeyolo_core.tuning.search import Trial, search_settings
from edgeyolo_core.tuning.search_space import build_search_space
from edgeyolo_core.tuning.settings import TuningSettings
from edgeyolo_ros.system.machine import describe_machine
from edgeyolo_ros.verbs.flags import (
    StoreOnce,
    add_backend_flags,
    create_settings,
    get_explicit_backend_settings,
    parse_size_flag,
)

log = logging.getLogger(__name__)

_METAVARS = {"rate": "HZ", "headroom": "FRACTION", "max_images": "N", "max_ap_loss": "AP", "seconds": "S"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model, dataset, camera size, output and tuning flags, and those that fix a setting, to `parser`."""
    parser.add_argument("model", metavar="MODEL", help="A model file or a model name.")
    parser.add_argument(
        "--data",
        action=StoreOnce,
        required=True,
        type=expand_user_path,
        help="A labeled dataset that resembles the camera's images.",
    )
    parser.add_argument("--camera", metavar="WxH", required=True, help="The camera's frame size.")
    parser.add_argument(
        "-o",
        "--out",
        metavar="FILE",
        type=expand_user_path,
        required=True,
        help="The .yaml parameter file to write. The plot and any INT8 model are written beside it.",
    )
    for field in fields(TuningSettings):
        is_required = field.name == "rate"
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            metavar=_METAVARS[field.name],
            type=float,
            default=field.default,
            required=is_required,
            help=field.metadata["description"] + ("" if is_required else f" Default {field.default:g}."),
        )
    group = parser.add_argument_group("fixed settings", "Each is written to the parameter file, and is not searched.")
    group.add_argument("--classes", nargs="+", metavar="NAME", help="The classes to evaluate and report; default all.")
    add_backend_flags(group, excluded_fields=("batch", "calibration_images", "fallback_tile"))


def run_command(arguments: argparse.Namespace) -> int:
    """Search, print the trials, write the output files and return 0. Raise `UserError` if no trial holds the rate."""
    settings = create_settings(TuningSettings, arguments)
    camera_wh = parse_size_flag("--camera", arguments.camera)
    if not camera_wh:
        raise UserError("--camera is empty. Give the camera's frame size, such as 1280x720.")
    model = ModelFile.read(resolve_model_path(arguments.model))
    # The node resolves a relative path against its own working directory.
    model_parameter = os.path.abspath(model.path) if expand_user_path(arguments.model).is_file() else arguments.model
    plot_path = _check_output_paths(arguments.out, model_parameter)
    fixed_settings = get_explicit_backend_settings(arguments)
    space = build_search_space(model, camera_wh, fixed_settings)
    if arguments.classes:
        fixed_settings["classes"] = PostprocessSettings(classes=arguments.classes).classes
        model.check_class_names(fixed_settings["classes"])
    dataset = read_valid_dataset(arguments.data)
    check_output_outside_dataset(dataset, arguments.out)

    measurer = CachingMeasurer(model, dataset, camera_wh, fixed_settings, settings, describe_machine())
    target = f"{camera_wh[0]}x{camera_wh[1]} at {settings.rate:g} Hz"
    log.info(
        "Tuning for %s, on %d images of %s and %d of the model's %d classes. If interrupted, this command resumes.",
        *(target, len(measurer.split), dataset.name, len(measurer.classes), len(model.info.classes)),
    )
    with _suppress_repeated_load_messages():
        selected, trials = search_settings(space, measurer, settings)
    print(f"\n{format_trial_table(trials, selected)}")
    print(f"Hz includes the time for DDS and the camera driver, and {settings.headroom:.0%} of headroom.\n")
    if not (selected and selected.ap):
        measurer.discard_timings()
        raise UserError(_format_failure(trials, settings.rate))

    model_path = measurer.prepare_model_file(selected.candidate.precision)
    if model_path != model.path:
        model_parameter = str(_copy_int8_model(model_path, model.path.stem, arguments.out))
    parameters: dict[str, Any] = {"model": model_parameter, **fixed_settings, **selected.candidate.settings}
    result = f"AP {selected.ap:.1f}, latency {selected.latency_ms:.1f} ms, up to {selected.rate_hz:.1f} Hz"
    title = escape_control_characters(INVALID_CHARACTER.sub("?", f"{model.path.name} on {dataset.name}, {target}"))
    write_generated_file(plot_path, draw_trial_plot(trials, selected, title), "<!-- {} -->")
    write_generated_file(arguments.out, f"# Tuned for {target}: {result}.\n{format_params_file(parameters)}", "# {}")
    measurer.discard_timings()
    print(f"Selected {selected.candidate}: {result}.\nWrote {arguments.out} and {plot_path}. Start the node with:")
    print(f"  edgeyolo detector --ros-args --params-file {shlex.quote(str(arguments.out))}")
    return 0


@contextmanager
def _suppress_repeated_load_messages() -> Iterator[None]:
    """Log each message about a model or an engine only once, although every measurement loads them."""
    counts: Counter[str] = Counter()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        counts[record.getMessage()] += 1
        return counts[record.getMessage()] == 1

    with ExitStack() as cleanup:
        for logger in map(logging.getLogger, (Detector.__module__, TensorRtBackend.__module__)):
            logger.addFilter(is_first_occurrence)
            cleanup.callback(logger.removeFilter, is_first_occurrence)
        yield


def _check_output_paths(params_path: Path, model_parameter: str) -> Path:
    """Return the plot's path. Raise `UserError` if it or `params_path` cannot be written."""
    if params_path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"The output is {params_path}, but a parameter file's name must end in .yaml.")
    for path in (model_parameter, os.path.abspath(params_path)):
        if INVALID_CHARACTER.search(path):
            raise UserError(f"The path {path!a} is not UTF-8, so a ROS parameter cannot hold it. Rename it.")
    plot_path = params_path.with_suffix(".svg")
    check_writable(params_path)
    check_writable(plot_path)
    return plot_path


def _copy_int8_model(cached_path: Path, source_stem: str, params_path: Path) -> Path:
    """Copy the model at `cached_path` into the directory of `params_path`, and return the copy's absolute path."""
    model = ModelFile.read(cached_path)
    # The hash in the name prevents the replacement of a different model, which another parameter file may use.
    path = Path(os.path.abspath(params_path)).with_name(f"{source_stem}-int8-{model.sha256[:8]}.onnx")
    write_atomically(path, model.content)
    print(f"Wrote {path}.")
    return path


def _format_failure(trials: list[Trial], rate_hz: float) -> str:
    fastest = max(trials, key=lambda trial: trial.rate_hz)
    if fastest.holds_rate:
        return (
            f"Every setting that holds {rate_hz:g} Hz has an AP of 0, so nothing was written. Lower --rate, or pass "
            "--data with images like the model's training data."
        )
    return (
        f"No setting reaches {rate_hz:g} Hz on this machine, so nothing was written. The best rate is "
        f"{fastest.rate_hz:.1f} Hz, with {fastest.candidate}. Lower --rate, or use a smaller model."
    )
