"""Detects a run that is too short for its model to be trusted, and names the setting to change."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.schedule import CLOSING_STAGE

log = logging.getLogger(__name__)

# Lower bounds, not targets. Batch norm's momentum settles after 130 steps, and the default EMA spans 100.
MIN_FINE_TUNING_STEPS = 150
MIN_FROM_SCRATCH_STEPS = 500
# An estimate needs this many steps, and a measurement of this duration or this fraction of the time budget.
_MIN_MEASURED_STEPS = 3
_MIN_MEASURED_S = 20.0
_MIN_MEASURED_FRACTION = 0.1
# Part of a time budget goes to evaluation, and step times vary.
_TIME_MARGIN = 1.25
_MAX_WARM_UP = 0.5


@dataclass(frozen=True)
class RunLength:
    """The minimum length of a run with `recipe`."""

    recipe: Recipe
    steps_per_epoch: int
    is_pretrained: bool

    @property
    def min_steps(self) -> int:
        """The minimum number of optimizer steps, which is at least one epoch."""
        return max(self.steps_per_epoch, MIN_FINE_TUNING_STEPS if self.is_pretrained else MIN_FROM_SCRATCH_STEPS)

    def describe_shortfall(self, step_count: int, elapsed_s: float = 0.0) -> str | None:
        """Return the problem and its fix if `step_count` optimizer steps, which take `elapsed_s`, are too few."""
        if step_count >= self.min_steps:
            return None
        epochs = math.ceil(self.min_steps / self.steps_per_epoch)
        # The recipe's epochs can be nominally enough, if steps were skipped as not finite.
        setting = f"epochs={epochs if self.recipe.minutes else max(epochs, self.recipe.epochs + 1)}"
        if self.recipe.minutes:
            minutes = math.ceil(_TIME_MARGIN * elapsed_s / 60 * self.min_steps / max(1, step_count))
            setting = f"minutes={minutes} or {setting}"
        task = "fine-tuning" if self.is_pretrained else "training from random weights"
        return (
            f"{step_count} optimizer step(s), or {step_count / self.steps_per_epoch:.2f} epochs, but {task} on this "
            f"dataset needs at least {self.min_steps} steps. Set {setting}, or more; `train --resume` accepts a new "
            "length."
        )

    def describe_warm_up_problem(self) -> str | None:
        """Return the problem and its fix if `warm_up` is implausibly long."""
        if (warm_up := self.recipe.warm_up) <= _MAX_WARM_UP:
            return None
        return (
            f"warm_up={warm_up:g} keeps the learning rate in warm-up for {warm_up:.0%} of the run. It is a fraction "
            f"of the run, not a number of epochs: start a new run with warm_up={Recipe.warm_up:g}."
        )

    def list_problems(self, step_count: int, elapsed_s: float, last_stage: float | None) -> list[str]:
        """Return the warnings for a run that ended in `last_stage` after `step_count` steps and `elapsed_s` seconds."""
        problem = None
        if shortfall := self.describe_shortfall(step_count, elapsed_s):
            problem = f"The run was too short: {shortfall}"
        elif self.recipe.minutes and self.recipe.closing and last_stage != CLOSING_STAGE:
            problem = (
                f"minutes={self.recipe.minutes:g} ran out during an evaluation or a stall, before the closing stage "
                f"on uncropped images. Add --resume minutes={math.ceil(_TIME_MARGIN * elapsed_s / 60)}."
            )
        return list(filter(None, (problem, self.describe_warm_up_problem())))


class RunLengthMonitor:
    """Warns once, as soon as it is predictable, that a run will be shorter than `length` requires."""

    def __init__(self, length: RunLength) -> None:
        self._length = length
        self._has_warned = False
        self._first_sample: tuple[int, float] | None = None

    def check_recipe(self) -> None:
        """Log the warnings that follow from the recipe alone, before the first step."""
        length = self._length
        if problem := length.describe_warm_up_problem():
            log.warning("Warning: %s", problem)
        if not length.recipe.minutes:
            self._warn_if_short(length.recipe.epochs * length.steps_per_epoch)

    def add_step(self, step: int, elapsed_s: float) -> None:
        """Record that `step` ended at `elapsed_s`, and warn if the time budget allows too few steps.

        The first step only starts the measurement, because its time includes initialization.
        """
        if self._first_sample is None:
            self._first_sample = (step, elapsed_s)
        first_step, first_s = self._first_sample
        measured_steps = step - first_step
        measured_s = elapsed_s - first_s
        budget_s = 60 * self._length.recipe.minutes
        min_measured_s = min(_MIN_MEASURED_S, _MIN_MEASURED_FRACTION * budget_s)
        if measured_steps >= _MIN_MEASURED_STEPS and measured_s >= min_measured_s and elapsed_s < budget_s:
            self._warn_if_short(step + int((budget_s - elapsed_s) * measured_steps / measured_s), budget_s)

    def _warn_if_short(self, step_count: int, elapsed_s: float = 0.0) -> None:
        if not self._has_warned and (shortfall := self._length.describe_shortfall(step_count, elapsed_s)):
            self._has_warned = True
            log.warning("Warning: this run is projected to be too short: %s", shortfall)
