"""The learning rate schedule and the training stages, as functions of a run's progress from 0 to 1."""

from __future__ import annotations

import math

from edgeyolo_core.training.recipe import Recipe

MAIN_STAGE = 1
LATE_STAGE = 2
CLOSING_STAGE = 3


def compute_stage(progress: float, recipe: Recipe) -> int:
    """Return the stage at `progress`, according to the fractions `recipe.late` and `recipe.closing`."""
    # Rounded, so that the last 5% of 300 epochs starts exactly at epoch 285 and not one step later.
    remaining = round(1 - progress, 9)
    if recipe.closing and remaining <= recipe.closing:
        return CLOSING_STAGE
    if recipe.late and remaining <= round(recipe.closing + recipe.late, 9):
        return LATE_STAGE
    return MAIN_STAGE


def compute_learning_rate(progress: float, recipe: Recipe) -> float:
    """Return the learning rate of `recipe` at `progress`, a fraction of the run.

    The schedule is a quadratic warm-up, then a linear decay to the end, or a cosine decay to the closing stage.
    """
    if progress < recipe.warm_up:
        return recipe.rate * (progress / recipe.warm_up) ** 2
    is_linear = recipe.schedule == "linear"
    decay_duration = (1 if is_linear else 1 - recipe.closing) - recipe.warm_up
    decay_progress = min(1.0, (progress - recipe.warm_up) / decay_duration) if decay_duration > 0 else 1.0
    factor = 1 - decay_progress if is_linear else (1 + math.cos(math.pi * decay_progress)) / 2
    return recipe.rate * (recipe.final_rate + (1 - recipe.final_rate) * factor)
