"""Training batches. Each depends only on the seed and its step index, so a resumed run is bit-exact."""

from __future__ import annotations

import ctypes
import math
import signal
from functools import lru_cache
from typing import Any, Generator, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes
from edgeyolo_core.training.assigners.base import Targets
from edgeyolo_core.training.data.affine_warp import SampleLabels
from edgeyolo_core.training.data.tile_augmentation import create_augmenter
from edgeyolo_core.training.random_streams import (
    AUGMENTATION_STREAM,
    IMAGE_ORDER_STREAM,
    MULTI_SCALE_STREAM,
    RANDOM_SHAPES_STREAM,
)
from edgeyolo_core.training.recipe import Recipe

_MULTI_SCALE_STEP_PIXELS = 32
_RANDOM_SHAPES_INTERVAL_STEPS = 10
_WORKER_SHUTDOWN_TIMEOUT_S = 30
_PR_SET_PDEATHSIG = 1


class Batch(NamedTuple):
    """The samples of one optimizer step for one process."""

    pixels: Tensor
    """BGR uint8, of shape (images, height, width, 3)."""
    labels: list[SampleLabels]


class BatchLoader(Dataset):
    """Creates one process's shard of every step's batch.

    Args:
        images: The resized images of the training split.
        recipe: The batch size, seed and augmentation settings.
        stride: The network's largest stride. The width and height of a batch are multiples of it.
        rank: The index of this process.
        world_size: The number of training processes.
    """

    def __init__(
        self,
        images: ResizedImageCache,
        recipe: Recipe,
        stride: int = ModelInfo.stride,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._images = images
        self._recipe = recipe
        self._augmenter = create_augmenter(images, recipe, stride)
        self._epoch_image_indices = np.arange(len(images.split)).repeat(self._augmenter.samples_per_image)
        self._stride = stride
        shard_size = recipe.batch // world_size
        self._sample_indices = range(rank * shard_size, (rank + 1) * shard_size)
        self.steps_per_epoch = math.ceil(len(self._epoch_image_indices) / recipe.batch)

    def iterate_batches(
        self, first_step: int, is_closing: bool, worker_count: int, pin_memory: bool = False
    ) -> Generator[Batch, None, None]:
        """Yield batches indefinitely from `first_step`, using `worker_count` worker processes.

        `is_closing` selects the closing stage's samples, which are uncropped and have no mosaic. `pin_memory`
        moves the pixels to page-locked memory, from which a GPU copies them asynchronously.

        Raises:
            UserError: An image file changed after the dataset was validated.
        """
        keys = ((step, is_closing) for step in range(first_step, 2**62))
        options: Any = {"worker_init_fn": _initialize_worker, "multiprocessing_context": "fork"} if worker_count else {}
        loader = DataLoader(
            self,
            None,
            sampler=keys,
            num_workers=worker_count,
            collate_fn=_skip_collation,
            pin_memory=pin_memory,
            **options,
        )
        for batch in loader:
            if isinstance(batch, UserError):
                raise batch
            yield batch

    def __getitem__(self, key: tuple[int, bool]) -> Batch | UserError:
        try:
            return self.create_batch(*key)
        except (UserError, OSError) as error:
            # DataLoader would add a traceback to the message of an exception raised in a worker.
            return UserError(f"An image changed after the dataset was validated: {error}")

    def create_batch(self, step: int, is_closing: bool) -> Batch:
        """Return the batch of `step`: letterboxed images if `is_closing` (stage 3), otherwise augmented samples."""
        recipe = self._recipe
        stride = self._stride
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        # The last batch of an epoch wraps around to the epoch's first images.
        positions = step_in_epoch * recipe.batch + np.arange(recipe.batch)
        order = _shuffle_sample_indices(recipe.seed, epoch, len(self._epoch_image_indices))
        image_indices = self._epoch_image_indices[order.take(positions, mode="wrap")].tolist()
        input_wh = self._images.size_wh
        base_wh = np.array(input_wh if is_closing else recipe.compute_window_wh(input_wh, stride))
        scale = self._sample_scale(step, base_wh.max())
        width, height = (np.maximum(np.rint(base_wh * scale / stride), 2).astype(int) * stride).tolist()
        if is_closing:
            sizes_wh = [self._augmenter.compute_closing_wh(index, (width, height), stride) for index in image_indices]
            width, height = np.maximum(np.max(sizes_wh, 0), 2 * stride).tolist()

        pixels = np.empty((len(self._sample_indices), height, width, 3), np.uint8)
        labels = []
        for canvas, sample_index in zip(pixels, self._sample_indices):
            rng = np.random.default_rng([recipe.seed, AUGMENTATION_STREAM, step, sample_index])
            image_index = image_indices[sample_index]
            if is_closing:
                labels.append(self._augmenter.render_letterboxed_sample(image_index, canvas, rng))
            else:
                labels.append(self._augmenter.render_augmented_sample(image_index, canvas, scale, rng))
        return Batch(torch.from_numpy(pixels), labels)

    def _sample_scale(self, step: int, long_side: int) -> float:
        """Return the factor by which `random_shapes` and `multi_scale` resize the batch of `step`."""
        recipe = self._recipe
        shapes_rng = np.random.default_rng([recipe.seed, RANDOM_SHAPES_STREAM, step // _RANDOM_SHAPES_INTERVAL_STEPS])
        factor = shapes_rng.uniform(1, recipe.random_shapes) ** shapes_rng.choice([-1, 1])
        multi_scale_rng = np.random.default_rng([recipe.seed, MULTI_SCALE_STREAM, step])
        offset_pixels = _MULTI_SCALE_STEP_PIXELS * multi_scale_rng.integers(-recipe.multi_scale, recipe.multi_scale + 1)
        return max(long_side * factor + offset_pixels, 2 * self._stride) / long_side


def convert_to_targets(labels: SampleLabels) -> Targets:
    """Convert `labels` to tensors in cxcywh format, with objects and ignored regions separated."""
    cxcywh = np.concatenate([compute_box_centers(labels.xyxy), compute_box_sizes(labels.xyxy)], 1).astype(np.float32)
    is_object = ~labels.ignored
    return Targets(
        boxes=torch.from_numpy(cxcywh[is_object]),
        classes=torch.from_numpy(labels.class_id[is_object].astype(np.int64)),
        ignored_boxes=torch.from_numpy(cxcywh[labels.ignored]),
        ignored_classes=torch.from_numpy(labels.class_id[labels.ignored].astype(np.int64)),
    )


@lru_cache(maxsize=2)
def _shuffle_sample_indices(seed: int, epoch: int, sample_count: int) -> np.ndarray:
    return np.random.default_rng([seed, IMAGE_ORDER_STREAM, epoch]).permutation(sample_count)


def _skip_collation(batch: object) -> object:
    return batch


def _initialize_worker(_worker_id: int) -> None:
    # The trainer handles a signal sent to the process group, and needs its workers until it has saved a checkpoint.
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_WORKER_SHUTDOWN_TIMEOUT_S))
    # If the trainer is killed, a worker could block on a full pipe forever while holding the run directory's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    cv2.setNumThreads(0)
