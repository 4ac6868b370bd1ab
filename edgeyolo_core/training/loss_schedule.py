"""The assigner and the loss functions as functions of a run's progress."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.training.losses.loss_terms import Criterion
from edgeyolo_core.training.random_streams import HYBRID_LOSS_STREAM
from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.schedule import CLOSING_STAGE, MAIN_STAGE, compute_stage


def create_criterion(recipe: Recipe, progress: float, step: int) -> Criterion:
    """Return the assigner and the loss functions of one step.

    Args:
        recipe: The recipe, with its `auto` settings resolved.
        progress: The completed fraction of the run, from 0 to 1.
        step: The step index, which seeds the weights of the hybrid loss.
    """
    stage = compute_stage(progress, recipe)
    objectness_weight, class_weight = np.random.default_rng([recipe.seed, HYBRID_LOSS_STREAM, step]).random(2).tolist()
    return Criterion(
        recipe,
        assigner=recipe.early_assigner if progress < recipe.early else recipe.assigner,
        box_loss=recipe.closing_box_loss if stage == CLOSING_STAGE else recipe.box_loss,
        score_loss=recipe.score_loss if stage == MAIN_STAGE else recipe.late_score_loss,
        use_l1=stage == CLOSING_STAGE,
        bce_weights=(objectness_weight, class_weight),
    )
