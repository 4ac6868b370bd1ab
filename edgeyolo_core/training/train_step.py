"""One optimizer step, and the state that it updates: the model, its EMA, the optimizer and the gradient scaler."""

from __future__ import annotations

import copy
import math
from contextlib import nullcontext
from typing import Any, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.models.layers.convolutions import BATCH_NORM_MOMENTUM
from edgeyolo_core.models.network import Network
from edgeyolo_core.training.batch_norm_calibration import calibrate_batch_norms, find_uncalibrated_blocks
from edgeyolo_core.training.data.batch_loader import Batch, convert_to_targets
from edgeyolo_core.training.device import convert_to_network_input, select_autocast_dtype
from edgeyolo_core.training.distillation import Teacher
from edgeyolo_core.training.distributed import DistributedContext
from edgeyolo_core.training.layer_optimization import convert_to_channels_last, freeze_module, optimize_cpu_convolutions
from edgeyolo_core.training.losses.detection_losses import TERMS, compute_loss_sums
from edgeyolo_core.training.losses.loss_terms import Criterion
from edgeyolo_core.training.optimizers import LEARNING_RATE_MULTIPLIER_KEY, copy_optimizer_state, create_optimizer
from edgeyolo_core.training.random_streams import REGULARIZATION_STREAM
from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.regularization import apply_adversarial_perturbation, apply_drop_block, convert_to_cmbn
from edgeyolo_core.training.run_directory import LAST_CHECKPOINT


class TrainingState:
    """A network in training, with its exponential moving average (EMA) and its optimizer.

    Args:
        network: The network to train. It is moved to `context.device` and modified in place.
        recipe: The optimizer and regularization settings.
        context: The device and process group.
        is_pretrained: Whether `freeze=auto` and `pretrained_rate` apply to the backbone.
        teacher: The teacher for knowledge distillation, if any.

    Attributes:
        model: The network that the optimizer updates.
        ema_model: The EMA of `model`, which is evaluated and exported.
        update_count: The number of optimizer steps, excluding skipped ones.
    """

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        context: DistributedContext,
        is_pretrained: bool,
        teacher: Teacher | None = None,
    ) -> None:
        self._recipe = recipe
        self._context = context
        self._teacher = teacher
        self.model = network.to(context.device).train()
        convert_to_channels_last(network)
        # Copied first, so that the EMA has none of the training-only layers and hooks.
        self.ema_model = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.update_count = 0

        _freeze_layers(network, recipe.freeze, is_pretrained)
        if context.device.type == "cpu":
            optimize_cpu_convolutions(network)
        self._student_maps = network.capture_predictor_inputs() if teacher else []
        if recipe.cmbn:
            convert_to_cmbn(network, recipe.accumulate)
        self._drop_block_generator = torch.Generator(context.device)
        if recipe.drop_block:
            network.backbone.register_forward_hook(self._apply_drop_block)

        self._trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._autocast_dtype = select_autocast_dtype(context.device) if recipe.mixed_precision else None
        self.optimizer = create_optimizer(network, recipe, is_pretrained, self._autocast_dtype)
        # bfloat16 has the range of FP32, so only FP16 needs loss scaling.
        is_fp16 = self._autocast_dtype == torch.float16
        self._scaler = torch.amp.GradScaler(context.device.type, init_scale=1024.0, enabled=is_fp16)
        self._ddp_model = DistributedDataParallel(network) if context.world_size > 1 else None
        self._model_tensors = _list_float_tensors(self.model)
        self._ema_tensors = _list_float_tensors(self.ema_model)
        # Grouped by dtype, so that one kernel copies each group.
        self._buffer_groups = [
            [buffer for buffer in network.buffers() if buffer.dtype == dtype] for dtype in (torch.float32, torch.int64)
        ]
        self._buffer_backups = [[buffer.clone() for buffer in group] for group in self._buffer_groups]
        self._batch_norms = [
            module for module in network.modules() if isinstance(module, nn.BatchNorm2d) and module.training
        ]

    def freeze_statistics(self) -> None:
        """Make the batch norms apply their running statistics and stop updating them. Their weights still train."""
        for batch_norm in self._batch_norms:
            batch_norm.eval()

    def calibrate_batch_norms(self, batches: Iterable[Batch]) -> None:
        """Give the pretrained batch norms that have no statistics those of rank 0's `batches`."""
        if blocks := find_uncalibrated_blocks(self.model):
            micro_batches = (pixels for batch in batches for pixels in batch.pixels.chunk(self._recipe.accumulate))
            inputs = (convert_to_network_input(pixels, self._context.device) for pixels in micro_batches)
            calibrate_batch_norms(self.model, blocks, inputs)
            self._student_maps.clear()
            self._context.broadcast_tensors(self._model_tensors)
            torch._foreach_copy_(self._ema_tensors, self._model_tensors)

    def train_step(self, batch: Batch, criterion: Criterion, learning_rate: float) -> Tensor | None:
        """Run the forward pass, the backward pass and the optimizer on `batch`, and update the EMA.

        `criterion` configures the loss, and `learning_rate` is this step's scheduled value. The host waits for a
        GPU once, to read the losses and the gradient norm.

        Returns:
            The value of each of `TERMS`, or None if the loss or the gradient was not finite. The weights, the batch
            normalization statistics and the optimizer state are then unchanged.
        """
        recipe = self._recipe
        # At the default momentum, the running statistics need 150 steps to converge, and until then the network
        # detects nothing in eval mode. An entire run on a small dataset can be that short.
        for batch_norm in self._batch_norms:
            batch_norm.momentum = max(BATCH_NORM_MOMENTUM, 4 / (4 + self.update_count))
        _copy_tensor_groups(self._buffer_backups, self._buffer_groups)
        totals = self._context.all_reduce_sum(self._accumulate_gradients(batch, criterion))
        normalizer = totals[-1].clamp(min=1)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group[LEARNING_RATE_MULTIPLIER_KEY]
        # The gradient is that of the loss sums divided by the batch size and the world size. Applying the global
        # normalizer only now makes the step independent of the split into micro-batches and processes.
        self._scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self._trainable_parameters if parameter.grad is not None]
        factor = recipe.batch * self._context.world_size / normalizer
        gradient_norm = factor * nn.utils.get_total_norm(gradients, foreach=True)
        if recipe.clip:
            factor = factor * (recipe.clip / (gradient_norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, factor)
        results = torch.cat([totals[:-1] / normalizer, gradient_norm[None]]).cpu()
        is_finite = bool(results.isfinite().all())
        if is_finite:
            self._scaler.step(self.optimizer)
            self.update_count += 1
            self._update_ema()
        else:
            _copy_tensor_groups(self._buffer_groups, self._buffer_backups)
        self._scaler.update()
        self.optimizer.zero_grad()
        return results[:-1] if is_finite else None

    def state_dict(self) -> dict[str, Any]:
        """Return the `learner` entry of `last.pt`: all state except the EMA, which is the checkpoint's `weights`."""
        return {
            "live": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "updates": self.update_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. Optimizer hyperparameters come from the recipe, never from `state`.

        Raises:
            UserError: `state` is malformed or does not match the network.
        """
        parameters = dict(enumerate(item for group in self.optimizer.param_groups for item in group["params"]))
        try:
            self.model.load_state_dict(dict(state["live"]))
            optimizer_state = {
                index: copy_optimizer_state(self.optimizer, parameter_state, parameters[index])
                for index, parameter_state in state["optimizer"]["state"].items()
            }
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": optimizer_state})
            if scaler_state := state["scaler"]:
                self._scaler.load_state_dict(
                    {
                        **self._scaler.state_dict(),
                        "scale": float(scaler_state["scale"]),
                        "_growth_tracker": int(scaler_state["_growth_tracker"]),
                    }
                )
            self.update_count = state["updates"]
            if type(self.update_count) is not int or not 0 <= self.update_count < 2**53:
                raise ValueError("updates is not a non-negative integer")
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise UserError(
                f"The run's {LAST_CHECKPOINT} is corrupt ({error!r:.200}). Fine-tune it with --model, not --resume."
            ) from error

    def _accumulate_gradients(self, batch: Batch, criterion: Criterion) -> Tensor:
        """Backpropagate every micro-batch. Return the sum of each of `TERMS`, followed by their normalizer."""
        recipe = self._recipe
        device = self._context.device
        rng = np.random.default_rng([recipe.seed, REGULARIZATION_STREAM, self.update_count])
        self._drop_block_generator.manual_seed(int(rng.integers(2**62)) + self._context.rank)
        is_adversarial = rng.random() < recipe.adversarial
        totals = torch.zeros(len(TERMS) + 1, device=device)
        for index, pixels in enumerate(batch.pixels.chunk(recipe.accumulate)):
            images = convert_to_network_input(pixels, device)
            if is_adversarial:
                # Uses the EMA, because a forward pass of `model` would update its batch normalization statistics.
                images = apply_adversarial_perturbation(images, self.ema_model, recipe.adversarial_levels)
            is_last = index == recipe.accumulate - 1
            with self._ddp_model.no_sync() if self._ddp_model and not is_last else nullcontext():
                with torch.autocast(device.type, self._autocast_dtype) if self._autocast_dtype else nullcontext():
                    predictions = (self._ddp_model or self.model)(images)
                # Converted only now, while a GPU is busy with the forward pass.
                start = index * len(pixels)
                targets = [convert_to_targets(labels) for labels in batch.labels[start : start + len(pixels)]]
                sums, normalizer = compute_loss_sums(predictions, targets, images.shape[2:], criterion)
                distillation_sum = sums.new_zeros(())
                if self._teacher:
                    distillation_sum = self._teacher.compute_loss_sum(
                        pixels, predictions[0], self._student_maps, normalizer
                    )
                self._student_maps.clear()
                sums = torch.cat([sums, distillation_sum[None]])
                self._scaler.scale(sums.sum() / recipe.batch).backward()
            totals[:-1].add_(sums.detach())
            totals[-1].add_(normalizer)
        return totals

    def _apply_drop_block(self, _backbone: nn.Module, _inputs: object, feature_maps: list[Tensor]) -> list[Tensor]:
        generator = self._drop_block_generator
        return [apply_drop_block(features, self._recipe.drop_block, generator) for features in feature_maps]

    def _update_ema(self) -> None:
        decay = self._recipe.ema_decay * (1 - math.exp(-self.update_count / self._recipe.ema_ramp))
        torch._foreach_lerp_(self._ema_tensors, self._model_tensors, 1 - decay)


def _freeze_layers(network: Network, freeze: str, is_pretrained: bool) -> None:
    if freeze == "backbone":
        freeze_module(network.backbone)
    elif freeze == "stem" or (freeze == "auto" and is_pretrained):
        backbone = network.backbone
        for module in (backbone.stem, *backbone.stages[: backbone.stem_stage_count]):
            freeze_module(module)


def _copy_tensor_groups(destinations: list[list[Tensor]], sources: list[list[Tensor]]) -> None:
    for destination, source in zip(destinations, sources):
        torch._foreach_copy_(destination, source)


def _list_float_tensors(network: Network) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
