"""Hyperparameter search: CMA-ES proposes numeric recipe values, and a complete training run evaluates each proposal."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.dataset import READER_CHANGE_HINT
from edgeyolo_core.training.class_defaults import get_class_defaults
from edgeyolo_core.training.recipe import HARDWARE_KEYS, ORIGINAL_DEFAULTS, Recipe, read_recipe_overrides, write_recipe
from edgeyolo_core.training.run_directory import check_no_symlinks, write_csv

log = logging.getLogger(__name__)

STATE_FILE = "search.json"
TRIALS_FILE = "trials.csv"
BEST_RECIPE_FILE = "best.yaml"
_FORMAT_VERSION = 1
# Keys that search.json stores.
_RANGES_KEY = "the ranges"
_FINGERPRINT_KEY = "the data's fingerprint"
# The standard deviation of the first generation, as a fraction of each range.
_INITIAL_SIGMA = 0.3

# Starts or resumes a run in a directory, with recipe overrides. Returns its AP, or None if it diverged.
TrialRunner = Callable[[Path, "dict[str, Any]"], "float | None"]


@dataclass(frozen=True)
class SearchRange:
    """The inclusive bounds of one recipe key. The key is an integer if `low` is."""

    key: str
    low: float
    high: float

    def interpolate_value(self, fraction: float) -> float:
        """Map `fraction`, from 0 to 1, into the range. The scale is logarithmic if it spans a factor of 10 or more."""
        if 0 < 10 * self.low <= self.high:
            value = self.low * (self.high / self.low) ** fraction
        else:
            value = self.low + (self.high - self.low) * fraction
        if isinstance(self.low, int):
            return round(value)
        return min(max(float(f"{value:.4g}"), self.low), self.high)


def parse_search_ranges(arguments: Iterable[str]) -> tuple[list[SearchRange], list[str]]:
    """Split `arguments` into the parsed KEY=LOW..HIGH ranges and the remaining arguments.

    Raises:
        UserError: A range is malformed or has an unknown key, or there is no range.
    """
    # An unknown key is parsed as a range too, so that its error suggests the correct key.
    non_numeric_keys = {field.name for field in fields(Recipe) if type(field.default) not in (int, float)}
    ranges = {}
    remaining = []
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key in non_numeric_keys or ".." not in text:
            remaining.append(argument)
            continue
        low, high = (read_recipe_overrides(None, [f"{key}={bound}"])[key] for bound in text.split("..", 1))
        if low >= high or "..." in text:
            raise UserError(f"{argument} is not a valid range. Write KEY=LOW..HIGH with LOW < HIGH, as in mosaic=0..1.")
        ranges[key] = SearchRange(key, low, high)
    if not ranges:
        raise UserError("No search range was given. Add one or more, such as rate=0.0005..0.01 mosaic=0..1.")
    return list(ranges.values()), remaining


def run_search(
    directory: Path,
    overrides: dict[str, Any],
    ranges: Sequence[SearchRange],
    trial_count: int,
    run_trial: TrialRunner,
    fingerprint: str = "",
    classes: Sequence[str] = (),
) -> None:
    """Start or resume a search, and write trials.csv and the best recipe after every trial.

    The proposals depend only on the seed and the earlier scores, so a search resumes by replaying the stored scores.

    Args:
        directory: The output directory. Each trial gets a subdirectory.
        overrides: The recipe values that all trials have in common.
        ranges: The recipe keys to search.
        trial_count: The total number of trials, including those already finished.
        run_trial: The function that trains and evaluates one proposal.
        fingerprint: The dataset's fingerprint, which must match that of a resumed search.
        classes: The class names, for `get_class_defaults`.

    Raises:
        UserError: The stored search is unreadable or has other settings, or no trial produced a score.
    """
    from cmaes import CMA

    searched_keys = [search_range.key for search_range in ranges]
    if "epochs" in searched_keys:
        overrides = {**overrides, "minutes": 0.0}
    # The plan holds only the user's settings, so it is created before the class defaults are added.
    plan = _create_plan(overrides, ranges, fingerprint)
    overrides = {**overrides, **get_class_defaults(classes, [*overrides, *searched_keys])}
    check_no_symlinks(directory, (STATE_FILE, TRIALS_FILE, BEST_RECIPE_FILE, "trial_*"))
    scores = _load_scores(directory, plan)
    # All trials of a search have the defaults of its first, or their scores would not be comparable.
    defaults = _load_state(directory)[2] if scores else {key: getattr(Recipe, key) for key in ORIGINAL_DEFAULTS}
    overrides = {**defaults, **overrides}
    bounds = np.array([[0.0, 1.0]] * len(ranges))
    optimizer = CMA(bounds.mean(1), _INITIAL_SIGMA, bounds, seed=overrides.get("seed", Recipe.seed))
    generation: list[tuple[np.ndarray, float]] = []
    proposals: list[dict[str, float]] = []
    for index in range(max(trial_count, len(scores))):
        fractions = optimizer.ask()
        proposal = {
            search_range.key: search_range.interpolate_value(float(fraction))
            for search_range, fraction in zip(ranges, fractions)
        }
        proposals.append(proposal)
        if index == len(scores):
            assignments = " ".join(f"{key}={value}" for key, value in proposal.items())
            log.info("Trial %d of %d: %s", index + 1, trial_count, assignments)
            trial_directory = directory / _format_trial_name(index)
            scores.append(_run_trial_if_valid(run_trial, trial_directory, {**overrides, **proposal}))
            _save_state(directory, plan, scores, defaults)
        if index == len(scores) - 1:
            _write_results(directory, overrides, proposals, scores)
        generation.append((fractions, -_compute_fitness(scores[index])))
        if len(generation) == optimizer.population_size:
            optimizer.tell(generation)
            generation = []
    best_index = _find_best_index(scores)
    if scores[best_index] is None:
        raise UserError("No trial produced a score. Try other ranges, in another directory.")
    log.info(
        "The best trial is %s, with AP %.1f. Its recipe is %s.",
        directory / _format_trial_name(best_index),
        scores[best_index],
        directory / BEST_RECIPE_FILE,
    )


def check_no_existing_search(directory: Path) -> None:
    """Raise `UserError` if a new search in `directory` would overwrite a file."""
    for name in (STATE_FILE, _format_trial_name(0), TRIALS_FILE, BEST_RECIPE_FILE):
        if (directory / name).exists():
            raise UserError(
                f"{directory} already contains {name}. Add --resume to continue that search, or set --out to another "
                "directory."
            )


def read_stored_fingerprint(directory: Path) -> str | None:
    """Return the dataset fingerprint of the search in `directory`, or None if it has no state file."""
    return _load_state(directory)[0].get(_FINGERPRINT_KEY)


def _format_trial_name(index: int) -> str:
    return f"trial_{index + 1:03d}"


def _create_plan(overrides: dict[str, Any], ranges: Sequence[SearchRange], fingerprint: str) -> dict[str, str]:
    """Return the values that must be equal for the scores of two commands to be comparable."""
    plan = {key: str(value) for key, value in overrides.items() if key not in HARDWARE_KEYS}
    plan[_RANGES_KEY] = " ".join(f"{bounds.key}={bounds.low}..{bounds.high}" for bounds in ranges)
    plan[_FINGERPRINT_KEY] = fingerprint
    return plan


def _run_trial_if_valid(run_trial: TrialRunner, directory: Path, overrides: dict[str, Any]) -> float | None:
    try:
        Recipe(**overrides)
    except UserError as error:
        # Two values can each be in range and still contradict each other.
        log.warning("%s", error)
        return None
    return run_trial(directory, overrides)


def _compute_fitness(ap: float | None) -> float:
    return -1.0 if ap is None else ap


def _find_best_index(scores: Sequence[float | None]) -> int:
    return max(range(len(scores)), key=lambda index: _compute_fitness(scores[index]))


def _load_state(directory: Path) -> tuple[dict[str, str], list[float | None], dict[str, Any]]:
    """Return the stored plan, scores and recipe defaults, which are empty for a new search."""
    path = directory / STATE_FILE
    if not path.exists():
        return {}, [], {}
    try:
        state = json.loads(path.read_bytes())
        if state["format_version"] != _FORMAT_VERSION:
            raise ValueError(f"format_version is {state['format_version']}")
        defaults = state.get("defaults", ORIGINAL_DEFAULTS)
        Recipe(**defaults)
        return dict(state["plan"]), [None if ap is None else float(ap) for ap in state["scores"]], defaults
    except (KeyError, TypeError, ValueError, UserError) as error:
        raise UserError(f"{path} cannot be read ({error}). Start a new search in another directory.") from error


def _load_scores(directory: Path, plan: dict[str, str]) -> list[float | None]:
    stored_plan, scores, _ = _load_state(directory)
    for key in {**stored_plan, **plan}:
        if scores and plan.get(key) != stored_plan.get(key):
            hint = f" {READER_CHANGE_HINT}" if key == _FINGERPRINT_KEY else ""
            raise UserError(
                f"The search in {directory} has {stored_plan.get(key, 'no value')} for {key}, and this command has "
                f"{plan.get(key, 'none')}. Their scores are not comparable. Repeat the original command, or use "
                f"another directory.{hint}"
            )
    return scores


def _save_state(directory: Path, plan: dict[str, str], scores: list[float | None], defaults: dict[str, Any]) -> None:
    state = {"format_version": _FORMAT_VERSION, "plan": plan, "scores": scores, "defaults": defaults}
    write_atomically(directory / STATE_FILE, json.dumps(state).encode())


def _write_results(
    directory: Path, overrides: dict[str, Any], proposals: list[dict[str, float]], scores: list[float | None]
) -> None:
    rows = (
        [trial_number, "" if ap is None else f"{ap:.2f}", *proposal.values()]
        for trial_number, (proposal, ap) in enumerate(zip(proposals, scores), 1)
    )
    write_csv(directory / TRIALS_FILE, ["trial", "AP", *proposals[0]], rows)
    best_index = _find_best_index(scores)
    if scores[best_index] is not None:
        write_recipe(directory / BEST_RECIPE_FILE, Recipe(**{**overrides, **proposals[best_index]}))
