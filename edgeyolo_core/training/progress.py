"""The position of a run in its schedule, and the metrics of its epochs."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from edgeyolo_core.training.losses.detection_losses import TERMS
from edgeyolo_core.training.run_logger import EpochMetrics


@dataclass
class Progress:
    """The counters and the history of a run. `last.pt` stores these fields by name."""

    step: int = 0
    elapsed_s: float = 0.0
    scored_at: float = 0.0
    """The completed fraction of the run at the last evaluation."""
    history: list[EpochMetrics] = field(default_factory=list)
    loss_sums: list[float] = field(default_factory=lambda: [0.0] * len(TERMS))
    """This field and the two step counts cover the steps since the last entry of `history`."""
    steps_made: int = 0
    steps_skipped: int = 0

    def record_step(self, loss_terms: Tensor | None) -> None:
        """Count a step. `loss_terms` has the value of each of `TERMS`, or is None if the step was skipped."""
        self.step += 1
        if loss_terms is None:
            self.steps_skipped += 1
        else:
            self.loss_sums = np.add(self.loss_sums, loss_terms.tolist()).tolist()
            self.steps_made += 1

    def summarize_epoch(self, steps_per_epoch: int, stage: int, learning_rate: float) -> EpochMetrics:
        """Return the next entry of `history`, without AP, for an epoch that ends in `stage` at `learning_rate`.

        `steps_per_epoch` converts the step to a fractional epoch.
        """
        mean_losses = [total / self.steps_made if self.steps_made else None for total in self.loss_sums]
        return {
            "epoch": round(self.step / steps_per_epoch, 2),
            "step": self.step,
            "minutes": self.elapsed_s / 60,
            "stage": stage,
            "rate": learning_rate,
            "loss": sum(self.loss_sums) / self.steps_made if self.steps_made else None,
            **dict(zip(TERMS, mean_losses)),
            "skipped_steps": self.steps_skipped,
            "AP": None,
            "AP50": None,
        }

    def finish_epoch(self, metrics: EpochMetrics) -> None:
        """Append `metrics` to `history`, and reset the sums of the epoch."""
        self.history.append(metrics)
        self.loss_sums = [0.0] * len(TERMS)
        self.steps_made = 0
        self.steps_skipped = 0

    def is_evaluation_due(self, completed_fraction: float, evaluation_count: int) -> bool:
        """Return whether `completed_fraction` is 1, or in a later one of `evaluation_count` intervals than before."""
        current_interval = int(completed_fraction * evaluation_count + 1e-9)
        evaluated_interval = int(self.scored_at * evaluation_count + 1e-9)
        return current_interval > evaluated_interval or completed_fraction == 1
