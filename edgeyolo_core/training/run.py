"""The entry point of training: starts or resumes a run, and exports its best checkpoint to `best.onnx`."""

from __future__ import annotations

import logging
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
import torch

from edgeyolo_core.common.dependencies import MIN_TORCH_VERSION, is_version_at_least
from edgeyolo_core.common.errors import Cancelled, UserError
from edgeyolo_core.datasets.dataset import READER_CHANGE_HINT, Dataset
from edgeyolo_core.datasets.holdout import HOLDOUT_VERSION
from edgeyolo_core.datasets.origin import format_origin, parse_holdout_version
from edgeyolo_core.datasets.training_data import load_training_dataset
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.models.checkpoints.native import Checkpoint, load_checkpoint
from edgeyolo_core.models.variant import TrainingMethod
from edgeyolo_core.training import run_directory
from edgeyolo_core.training.anchor_clustering import fit_anchors
from edgeyolo_core.training.class_defaults import get_class_defaults
from edgeyolo_core.training.cpu_threads import use_threads
from edgeyolo_core.training.distillation import Teacher
from edgeyolo_core.training.distributed import DistributedContext, init_process_group
from edgeyolo_core.training.initialization import InitialModel, create_initial_model
from edgeyolo_core.training.progress import Progress
from edgeyolo_core.training.recipe import KEYS_MUTABLE_ON_RESUME, ORIGINAL_DEFAULTS, Recipe, write_recipe
from edgeyolo_core.training.resume_validation import validate_resume_state
from edgeyolo_core.training.run_config import RunConfig
from edgeyolo_core.training.run_length import RunLength
from edgeyolo_core.training.run_report import write_run_report
from edgeyolo_core.training.tile_size import compute_tile_layouts, format_tile_suggestion, resolve_size_and_tile
from edgeyolo_core.training.train_step import TrainingState
from edgeyolo_core.training.trainer import Trainer

log = logging.getLogger(__name__)


def train_model(
    data: Path | Sequence[Path],
    directory: Path,
    overrides: dict[str, Any],
    resume: bool = False,
    create_stop_event: Callable[[], AbstractContextManager[threading.Event]] = lambda: nullcontext(threading.Event()),
    holdout_version: int = HOLDOUT_VERSION,
    write_report: bool = False,
) -> Path:
    """Train a model, and return the path of the exported model file.

    Args:
        data: One or more dataset directories, data.yaml files or COCO JSON files.
        directory: The output directory of the run.
        overrides: Values for fields of `Recipe`.
        resume: Continue from `last.pt` in `directory`.
        create_stop_event: Returns a context manager that encloses the training loop and yields its stop event.
        holdout_version: The algorithm that holds out validation images. A resumed run keeps its own.
        write_report: Also write the evaluation report of the model file.

    Raises:
        Cancelled: The stop event was set. `last.pt` has been saved.
        DivergenceError: The loss or its gradient stopped being finite.
        UserError: The recipe, the dataset, the checkpoint or the output directory is unusable.
    """
    if not is_version_at_least(torch.__version__, MIN_TORCH_VERSION):
        raise UserError(
            f"torch is {torch.__version__}, but training needs {MIN_TORCH_VERSION} or later. Train on a PC that has it."
        )
    run_directory.check_no_symlinks(directory)
    checkpoint_mtime_ns = run_directory.get_checkpoint_mtime_ns(directory)
    checkpoint = _load_last_checkpoint(directory) if resume else None
    stored = checkpoint.training if checkpoint else None
    if checkpoint and stored:
        recipe = _merge_resumed_recipe(stored["recipe"], checkpoint.network.spec.training_method, overrides, directory)
        holdout_version = parse_holdout_version(checkpoint.origin)
    else:
        recipe = Recipe(**overrides)
    with use_threads(recipe.threads), init_process_group(recipe.device) as context:
        if context.is_main_process and not resume:
            run_directory.check_no_existing_run(directory)
        recipe.check_batch_size(context.world_size)
        dataset_paths = [data] if isinstance(data, Path) else data
        dataset = load_training_dataset(dataset_paths, recipe.class_map, recipe.classes, holdout_version)
        run_directory.check_not_image_directory(directory, dataset)
        fingerprint = dataset.compute_fingerprint()
        if checkpoint and stored:
            if dataset.classes != checkpoint.classes or fingerprint != stored["data_fingerprint"]:
                raise UserError(
                    f"The images, labels or classes of {dataset.name} differ from those of the run in {directory}. "
                    f"Pass the same --data, in the same order. {READER_CHANGE_HINT} To train on other data, start a "
                    f"new run with --model {directory / run_directory.LAST_CHECKPOINT}."
                )
            initial = InitialModel(
                checkpoint.name, checkpoint.network, checkpoint.size_wh, stored["is_pretrained"], checkpoint.tile
            )
        else:
            recipe = replace(recipe, **get_class_defaults(dataset.classes, overrides))
            initial = create_initial_model(recipe, dataset.classes)

        head = initial.network.head
        size_wh, tile = resolve_size_and_tile(recipe, initial.size_wh, initial.tile, initial.network.spec.strides[-1])
        info = replace(_create_model_info(initial, dataset, size_wh, holdout_version), tile=tile)
        # An image with too many tiles would otherwise end the run only at its first evaluation.
        compute_tile_layouts(dataset.splits["val"], size_wh, tile, info.stride)
        recipe.check_head_compatibility(recipe.model, head.has_anchors, head.has_objectness)
        if recipe.fit_anchors and not stored:
            fit_anchors(initial.network, dataset.splits["train"], size_wh, tile)
        config = RunConfig(directory, recipe, dataset, fingerprint, initial.name, info, initial.is_pretrained)
        teacher = None
        if recipe.teacher:
            teacher = Teacher(recipe.teacher, head, dataset.classes, recipe.teacher_features, context.device)
        state = TrainingState(initial.network, recipe, context, initial.is_pretrained, teacher)
        progress = Progress()
        if stored:
            progress = Progress(**stored["progress"])
            state.load_state_dict(stored["learner"])
        _log_run_start(config, progress, context)
        trainer = Trainer(config, state, progress, context)

        lock = run_directory.acquire_run_lock(directory, checkpoint_mtime_ns)
        with lock if context.is_main_process else nullcontext():
            with create_stop_event() as stop_event:
                if not stored or stored["recipe"] != asdict(recipe):
                    trainer.save_last_checkpoint()
                if context.is_main_process:
                    write_recipe(directory / run_directory.RECIPE_FILE, recipe)
                if not trainer.run_training_loop(stop_event):
                    log.info("Saved at step %d. Add --resume to the same command to continue.", trainer.saved_step)
                    raise Cancelled("training")
            if context.is_main_process:
                _export_best_checkpoint(directory, progress, trainer.run_length, state.update_count)
                if write_report:
                    write_run_report(directory, dataset, recipe)
    return directory / run_directory.MODEL_FILE


def _load_last_checkpoint(directory: Path) -> Checkpoint:
    path = directory / run_directory.LAST_CHECKPOINT
    if not path.is_file():
        raise UserError(f"There is no {path} to resume from. Set --out to the run's directory, or remove --resume.")
    checkpoint = load_checkpoint(path)
    if not checkpoint.training:
        raise UserError(f"{path} contains only weights, so it cannot be resumed. Fine-tune it with --model {path}.")
    validate_resume_state(checkpoint.training, path)
    return checkpoint


def _merge_resumed_recipe(
    stored_values: dict[str, Any], method: TrainingMethod, overrides: dict[str, Any], directory: Path
) -> Recipe:
    """Apply `overrides` to the stored recipe. Raise `UserError` if one changes a key that is fixed on resume."""
    stored_recipe = Recipe(**{**ORIGINAL_DEFAULTS, **stored_values})
    requested_recipe = replace(stored_recipe, **overrides)
    resolved_stored = stored_recipe.resolve_auto_settings(method)
    resolved_requested = requested_recipe.resolve_auto_settings(method)
    for key, value in overrides.items():
        if key not in KEYS_MUTABLE_ON_RESUME and getattr(resolved_requested, key) != getattr(resolved_stored, key):
            raise UserError(
                f"{key} is {value!r}, but the run in {directory} has {getattr(stored_recipe, key)!r}. Only "
                f"{', '.join(KEYS_MUTABLE_ON_RESUME)} can change on --resume. To change {key}, start a new run with "
                f"--model {directory / run_directory.LAST_CHECKPOINT}."
            )
    return requested_recipe


def _create_model_info(
    initial: InitialModel, dataset: Dataset, size_wh: tuple[int, int], holdout_version: int
) -> ModelInfo:
    variant_overrides = initial.network.variant.get_variant_overrides()
    name = "+".join([initial.name, *(f"{key}={value}" for key, value in variant_overrides.items())])
    origin = format_origin(name, dataset, holdout_version)
    return initial.network.spec.create_model_info(dataset.classes, size_wh, origin)


def _log_run_start(config: RunConfig, progress: Progress, context: DistributedContext) -> None:
    recipe = config.recipe
    dataset = config.dataset
    val_split = dataset.splits["val"]
    log.info(
        "%s (%s): %d training images, %d validation images; classes: %s.",
        dataset.name,
        dataset.format,
        len(dataset.splits["train"]),
        len(val_split),
        ", ".join(config.info.classes),
    )
    length = f"{recipe.minutes:g} minutes" if recipe.minutes else f"{recipe.epochs} epochs"
    width, height = config.info.default_wh
    summary = f"{length} at {width}x{height} on {context.device.type.upper()}"
    if config.info.tile:
        summary += f", for tiles of {config.info.tile} pixels"
    if context.world_size > 1:
        summary += f" in {context.world_size} processes"
    if progress.step:
        summary += f", from step {progress.step}"
    log.info("%s.", summary)
    if not config.info.tile and (suggestion := format_tile_suggestion(dataset.splits["train"], (width, height))):
        log.warning("Warning: %s", suggestion)
    max_object_count = np.bincount(val_split.box_image_indices[~val_split.ignored]).max()
    if max_object_count > recipe.max_detections:
        log.warning(
            "Warning: a val image has %d objects, but AP counts only max_detections=%d boxes in each image. Increase "
            "max_detections to evaluate all of them.",
            max_object_count,
            recipe.max_detections,
        )


def _export_best_checkpoint(directory: Path, progress: Progress, run_length: RunLength, update_count: int) -> None:
    model_path = directory / run_directory.MODEL_FILE
    convert_model(directory / run_directory.BEST_CHECKPOINT, model_path)
    best = max(reversed(progress.history), key=lambda metrics: metrics["AP"] or 0.0)
    log.info(
        "Wrote %s, from epoch %g: AP50 %.1f, AP %.1f.", model_path, best["epoch"], best["AP50"] or 0, best["AP"] or 0
    )
    for problem in run_length.list_problems(update_count, progress.elapsed_s, progress.history[-1]["stage"]):
        log.warning("Warning: do not rely on %s. %s", model_path, problem)
