"""Detection in a list of images: batches of one input size, with the host's work overlapping a GPU's."""

from __future__ import annotations

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Callable, Iterable, Iterator, NamedTuple, Tuple, TypeVar

import numpy as np

from edgeyolo_core.backends.base import Backend
from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.image_argument import validate_image
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.imaging.letterbox import Letterbox, apply_letterbox
from edgeyolo_core.inference.batching import Batcher
from edgeyolo_core.inference.masking.mask import Mask
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.frame_mask import FrameMask

T = TypeVar("T")
_SizeSelector = Callable[[Tuple[int, int]], Tuple[int, int]]

_DEFAULT_BATCH_SIZE = 8
# On a CPU, a batch of larger inputs overflows the cache, and is no faster than its images singly.
_MAX_CPU_BATCHED_PIXELS = 256 * 256
# One thread resizes and runs NMS while the other waits for the accelerator.
_THREAD_COUNT = 2


class _Batch(NamedTuple):
    batcher: Batcher
    shape: tuple[int, int, int]
    indices: list[int]


class ListRunner:
    """Runs lists of images through `model`. At most two batches are in memory, whatever the length of the list.

    Args:
        model: The model to run.
        backend: Its backend.
        batch_size: The number of images in a batch, or 0 for 8 with small inputs on a CPU, and otherwise 1.
    """

    def __init__(self, model: ModelFile, backend: Backend, batch_size: int) -> None:
        self._model = model
        self._backend = backend
        self._batch_size = batch_size

    def detect_in_batches(
        self,
        images: Iterable[object],
        mask: Mask | None,
        select_input_wh: _SizeSelector,
        postprocess: Callable[[np.ndarray, list[Letterbox], None, FrameMask | None], Detections],
    ) -> list[Detections]:
        """Return the detections of each of `images`. Raise `BadFrame` with the index of an invalid one.

        `select_input_wh` returns the network input size for a frame size. `postprocess` takes the (1, rows, 6) output
        for one image, a list of its letterbox, no tiles, and `mask` scaled to the image.
        """
        lazy_images, indices_by_size = _group_images(images, mask, select_input_wh)
        results: dict[int, Detections] = {}

        def process_batch(batch: _Batch) -> None:
            letterboxes = []

            def write_image(position: int, canvas: np.ndarray) -> None:
                index = batch.indices[position]
                with _add_index_to_error(index):
                    letterboxes.append(apply_letterbox(lazy_images[index], canvas, self._model.info.fit))

            candidates = batch.batcher.run_images(len(batch.indices), batch.shape, write_image)
            for position, index in enumerate(batch.indices):
                frame_mask = mask.scale_to_frame(lazy_images[index].size_wh) if mask else None
                results[index] = postprocess(candidates[position, None], [letterboxes[position]], None, frame_mask)

        batches = [batch for item in indices_by_size.items() for batch in self._plan_batches(*item)]
        self._process_items(process_batch, batches)
        return [results[index] for index in range(len(lazy_images))]

    def detect_singly(
        self,
        images: Iterable[object],
        mask: Mask | None,
        select_input_wh: _SizeSelector,
        detect: Callable[[LazyImage], Detections],
    ) -> list[Detections]:
        """Do the same as `detect_in_batches` with `detect`, for images whose tiles form the batches."""
        lazy_images, indices_by_size = _group_images(images, mask, select_input_wh)
        results: dict[int, Detections] = {}

        def process_image(index: int) -> None:
            with _add_index_to_error(index):
                results[index] = detect(lazy_images[index])

        self._process_items(process_image, [index for indices in indices_by_size.values() for index in indices])
        return [results[index] for index in range(len(lazy_images))]

    def _process_items(self, process: Callable[[T], None], items: list[T]) -> None:
        """Call `process` with each of `items`. An exception or a KeyboardInterrupt cancels those not yet started."""
        # A CPU backend occupies the cores itself, so a second thread would only delay it.
        is_threaded = self._backend.is_asynchronous and len(items) > 1
        with ThreadPoolExecutor(_THREAD_COUNT, "detect") as pool:
            list(pool.map(process, items) if is_threaded else map(process, items))

    def _plan_batches(self, input_wh: tuple[int, int], indices: list[int]) -> Iterator[_Batch]:
        # An engine for another batch size takes minutes to build, so only an explicit `batch` requests one.
        is_batch_faster = not self._backend.requires_static_shapes and math.prod(input_wh) <= _MAX_CPU_BATCHED_PIXELS
        batch_size = self._batch_size or (_DEFAULT_BATCH_SIZE if is_batch_faster else 1)
        batcher = Batcher(self._backend, batch_size, self._model.fixed_batch)
        for positions, _ in batcher.plan_batches(len(indices)):
            yield _Batch(batcher, (input_wh[1], input_wh[0], 3), indices[positions.start : positions.stop])


def _group_images(
    images: Iterable[object], mask: Mask | None, select_input_wh: _SizeSelector
) -> tuple[list[LazyImage], dict[tuple[int, int], list[int]]]:
    """Validate all `images` before any inference. Return them, and their indices by network input size."""
    lazy_images = []
    indices_by_size = defaultdict(list)
    for index, image in enumerate(images):
        with _add_index_to_error(index):
            lazy_images.append(validate_image(image))
            if mask:
                mask.scale_to_frame(lazy_images[-1].size_wh)
            indices_by_size[select_input_wh(lazy_images[-1].size_wh)].append(index)
    return lazy_images, indices_by_size


@contextmanager
def _add_index_to_error(index: int) -> Iterator[None]:
    try:
        yield
    except BadFrame as error:
        raise type(error)(f"images[{index}]: {error}") from error
