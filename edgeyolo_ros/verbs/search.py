"""`edgeyolo search`: search for training hyperparameters over many short runs."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import Any, Sequence

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.dataset import Dataset
from edgeyolo_core.datasets.holdout import HOLDOUT_VERSION, NAME_HASH_VERSION
from edgeyolo_core.datasets.training_data import load_training_dataset
from edgeyolo_core.training import run_directory
from edgeyolo_core.training.search import (
    check_no_existing_search,
    parse_search_ranges,
    read_stored_fingerprint,
    run_search,
)
from edgeyolo_ros.verbs.train import add_run_arguments, collect_recipe_overrides, run_training

log = logging.getLogger(__name__)

_MAX_TRIALS = 999


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the training flags and `--trials` to `parser`."""
    add_run_arguments(parser)
    parser.add_argument("--trials", metavar="N", type=int, default=24, help="The number of training runs; default 24.")
    parser.epilog = "Specify each searched hyperparameter as KEY=LOW..HIGH. `edgeyolo train --help` lists them."


def run_command(arguments: argparse.Namespace) -> int:
    """Run or resume the search in the output directory, and return 0. Raise `UserError` for invalid `arguments`."""
    if not 1 <= arguments.trials <= _MAX_TRIALS:
        raise UserError(f"--trials is {arguments.trials}, but must be from 1 to {_MAX_TRIALS}.")
    ranges, assignments = parse_search_ranges(arguments.settings)
    overrides = collect_recipe_overrides(arguments, assignments)
    if not arguments.resume:
        check_no_existing_search(arguments.out)
    from edgeyolo_core.models.checkpoints.native import load_checkpoint
    from edgeyolo_core.training.trainer import DivergenceError

    def run_trial(trial_directory: Path, settings: dict[str, Any]) -> float | None:
        resume = (trial_directory / run_directory.LAST_CHECKPOINT).exists()
        try:
            run_training(arguments.data, trial_directory, settings, resume, holdout_version=holdout_version)
        except DivergenceError as error:
            log.warning("%s", error)
            return None
        return load_checkpoint(trial_directory / run_directory.BEST_CHECKPOINT).ap

    dataset, holdout_version = _load_search_dataset(arguments.data, overrides.get("class_map", ()), arguments.out)
    classes = overrides.get("classes") or dataset.classes
    run_search(arguments.out, overrides, ranges, arguments.trials, run_trial, dataset.compute_fingerprint(), classes)
    return 0


def _load_search_dataset(paths: list[Path], class_map: Sequence[str], directory: Path) -> tuple[Dataset, int]:
    """Return the dataset at `paths` and its holdout version, which a search that `directory` stores must keep."""
    dataset = load_training_dataset(paths, class_map)
    if read_stored_fingerprint(directory) in (None, dataset.compute_fingerprint()):
        return dataset, HOLDOUT_VERSION
    # `run_search` rejects the dataset if this fingerprint does not match either.
    return load_training_dataset(paths, class_map, holdout_version=NAME_HASH_VERSION), NAME_HASH_VERSION
