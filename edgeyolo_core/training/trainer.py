"""The training loop."""

from __future__ import annotations

import logging
import math
import threading
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from time import monotonic

import torch
from tqdm.contrib.logging import logging_redirect_tqdm

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.models.checkpoints.native import save_checkpoint
from edgeyolo_core.training.cpu_memory import retain_freed_memory
from edgeyolo_core.training.cpu_threads import ThreadBalancer
from edgeyolo_core.training.data.batch_loader import BatchLoader
from edgeyolo_core.training.device import copy_to_device
from edgeyolo_core.training.distributed import DistributedContext
from edgeyolo_core.training.loss_schedule import create_criterion
from edgeyolo_core.training.losses.settings import MAX_LOSS_WEIGHT
from edgeyolo_core.training.progress import Progress
from edgeyolo_core.training.run_config import RunConfig
from edgeyolo_core.training.run_directory import LAST_CHECKPOINT
from edgeyolo_core.training.run_evaluator import RunEvaluator
from edgeyolo_core.training.run_length import RunLength, RunLengthMonitor
from edgeyolo_core.training.run_logger import RunLogger, format_epoch_summary
from edgeyolo_core.training.schedule import CLOSING_STAGE, compute_learning_rate, compute_stage
from edgeyolo_core.training.train_step import TrainingState

log = logging.getLogger(__name__)

# Mixed precision skips a few steps while it calibrates the loss scale. This many consecutive skips mean divergence.
_DIVERGENCE_SKIP_COUNT = 20
# After this many consecutive skips no checkpoint is saved, because weights can be finite and still unusable.
_UNSTABLE_SKIP_COUNT = 3
_CHECKPOINT_INTERVAL_S = 600
_CALIBRATION_BATCH_COUNT = 4
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"


class DivergenceError(UserError):
    """The loss or its gradient was not finite in too many consecutive steps."""


class Trainer:
    """Trains `state` from `progress` to the end of the schedule, and updates both in place.

    Attributes:
        run_length: The minimum length of this run.
        saved_step: The step of the latest `last.pt`.
    """

    def __init__(
        self, config: RunConfig, state: TrainingState, progress: Progress, context: DistributedContext
    ) -> None:
        self._config = config
        self._state = state
        self._progress = progress
        self._context = context
        self._recipe = config.recipe.resolve_auto_settings(state.model.spec.training_method)
        if config.is_pretrained and self._recipe.loss == "per_cell":
            box_weight = min(self._recipe.box_weight * self._recipe.pretrained_box_weight, MAX_LOSS_WEIGHT)
            self._recipe = replace(self._recipe, box_weight=box_weight)
        images = ResizedImageCache(
            config.dataset.splits["train"], config.info.default_wh, self._recipe.cache_mb, config.info.tile
        )
        self._loader = BatchLoader(images, self._recipe, config.info.stride, context.rank, context.world_size)
        self.run_length = RunLength(self._recipe, self._loader.steps_per_epoch, config.is_pretrained)
        self._evaluator = RunEvaluator(config, context)
        self._logger: RunLogger | None = None
        self.saved_step = progress.step
        self._saved_at_s = progress.elapsed_s
        self._consecutive_skips = 0
        self._update_schedule()

    @property
    def completed_fraction(self) -> float:
        """The progress from 0 to 1: by time if the recipe has a time budget, otherwise by steps."""
        if self._recipe.minutes:
            return min(1.0, self._progress.elapsed_s / (60 * self._recipe.minutes))
        return min(1.0, self._progress.step / (self._recipe.epochs * self._loader.steps_per_epoch))

    @property
    def is_complete(self) -> bool:
        """Whether the schedule has ended."""
        return self.completed_fraction == 1

    def run_training_loop(self, stop_event: threading.Event) -> bool:
        """Train until the schedule ends or `stop_event` is set, and save `last.pt` in both cases.

        Returns:
            Whether the schedule ended.

        Raises:
            DivergenceError: Too many consecutive steps were not finite.
        """
        progress = self._progress
        steps_per_epoch = self._loader.steps_per_epoch
        with retain_freed_memory(), ExitStack() as stack:
            if self._context.is_main_process:
                self._logger = stack.enter_context(closing(RunLogger(self._config.directory)))
                self._logger.log_start(progress.history)
            stack.enter_context(logging_redirect_tqdm(tqdm_class=ProgressBar))
            bar = stack.enter_context(self._create_progress_bar())
            loader_stack = stack.enter_context(ExitStack())
            was_closing = None
            started_at_s = monotonic() - progress.elapsed_s
            if progress.step == 0:
                steps = range(_CALIBRATION_BATCH_COUNT)
                self._state.calibrate_batch_norms(self._loader.create_batch(step, is_closing=False) for step in steps)
            # A resumed run may have a different length.
            progress.scored_at = min(progress.scored_at, self.completed_fraction)
            if self.is_complete and progress.scored_at < 1:
                self._finish_epoch()
            length_monitor = RunLengthMonitor(self.run_length)
            balancer = self._create_thread_balancer()
            length_monitor.check_recipe()
            while not self.is_complete:
                self._update_schedule()
                is_closing = self._stage == CLOSING_STAGE
                if is_closing != was_closing:
                    loader_stack.close()
                    batches = self._loader.iterate_batches(
                        progress.step, is_closing, self._get_worker_count(), self._context.device.type == "cuda"
                    )
                    loader_stack.enter_context(closing(batches))
                    was_closing = is_closing
                if self.completed_fraction > 1 - self._recipe.frozen_statistics:
                    self._state.freeze_statistics()
                criterion = create_criterion(self._recipe, self.completed_fraction, progress.step)
                loss_terms = self._state.train_step(next(batches), criterion, self._learning_rate)
                progress.record_step(loss_terms)
                self._consecutive_skips = self._consecutive_skips + 1 if loss_terms is None else 0
                progress.elapsed_s, is_stopping = self._synchronize_ranks(
                    monotonic() - started_at_s, stop_event.is_set()
                )
                self._check_divergence()
                length_monitor.add_step(progress.step, progress.elapsed_s)
                if balancer:
                    balancer.update_thread_count()

                bar.set_description_str(f"Epoch {math.ceil(progress.step / steps_per_epoch)}", refresh=False)
                bar.set_postfix_str(f"loss {sum(progress.loss_sums) / max(1, progress.steps_made):.3f}", refresh=False)
                bar.update(self.completed_fraction - bar.n)
                if progress.step % steps_per_epoch == 0 or self.is_complete:
                    self._finish_epoch()
                elif is_stopping or progress.elapsed_s - self._saved_at_s > _CHECKPOINT_INTERVAL_S:
                    self.save_last_checkpoint()
                if is_stopping:
                    break
        return self.is_complete

    def save_last_checkpoint(self) -> None:
        """Write `last.pt` on rank 0, unless the latest steps were not finite."""
        self._saved_at_s = self._progress.elapsed_s
        if self._context.is_main_process and self._consecutive_skips < _UNSTABLE_SKIP_COUNT:
            self.saved_step = self._progress.step
            resume_state = {
                "recipe": asdict(self._config.recipe),
                "data_fingerprint": self._config.fingerprint,
                "is_pretrained": self._config.is_pretrained,
                "progress": asdict(self._progress),
                "learner": self._state.state_dict(),
            }
            checkpoint = self._config.create_checkpoint(self._state.ema_model, training=resume_state)
            save_checkpoint(self._config.directory / LAST_CHECKPOINT, checkpoint)

    def _update_schedule(self) -> None:
        self._stage = compute_stage(self.completed_fraction, self._recipe)
        self._learning_rate = compute_learning_rate(self.completed_fraction, self._recipe)

    def _create_progress_bar(self) -> ProgressBar:
        # With None, tqdm shows the bar only on a terminal.
        disable = None if self._context.is_main_process else True
        return ProgressBar(
            total=1, initial=self.completed_fraction, bar_format=_BAR_FORMAT, smoothing=0, disable=disable
        )

    def _create_thread_balancer(self) -> ThreadBalancer | None:
        if self._recipe.threads or self._context.device.type != "cpu" or self._context.world_size > 1:
            return None
        return ThreadBalancer(may_adjust=bool(self._recipe.minutes))

    def _get_worker_count(self) -> int:
        if self._recipe.workers >= 0:
            return self._recipe.workers
        return self._context.default_worker_count if self._context.device.type == "cuda" else 0

    def _synchronize_ranks(self, elapsed_s: float, is_stopping: bool) -> tuple[float, bool]:
        """Return rank 0's time and whether any rank is stopping, so that all change stage and stop at the same step."""
        context = self._context
        if context.world_size == 1:
            return elapsed_s, is_stopping
        local_values = torch.tensor([elapsed_s if context.is_main_process else 0.0, is_stopping], dtype=torch.float64)
        main_elapsed_s, stopping_count = context.all_reduce_sum(copy_to_device(local_values, context.device)).tolist()
        return main_elapsed_s, stopping_count > 0

    def _check_divergence(self) -> None:
        if self._consecutive_skips >= (_UNSTABLE_SKIP_COUNT if self.is_complete else _DIVERGENCE_SKIP_COUNT):
            raise DivergenceError(
                f"Training diverged: the loss or its gradient was not finite in {self._consecutive_skips} consecutive "
                f"steps. The checkpoints in {self._config.directory} predate those steps. Train again with a lower "
                f"learning rate than rate={self._recipe.rate:g}, or with mixed_precision=false."
            )

    def _finish_epoch(self) -> None:
        progress = self._progress
        metrics = progress.summarize_epoch(self._loader.steps_per_epoch, self._stage, self._learning_rate)
        if progress.is_evaluation_due(self.completed_fraction, self._recipe.evaluations):
            metrics.update(self._evaluator.evaluate_network(self._state.ema_model, self._logger))
            progress.scored_at = self.completed_fraction
        progress.finish_epoch(metrics)
        self.save_last_checkpoint()
        if self._logger:
            self._logger.log_epoch(progress.history)
            remaining_s = progress.elapsed_s * (1 / self.completed_fraction - 1)
            log.info("%s", format_epoch_summary(metrics, remaining_s))
