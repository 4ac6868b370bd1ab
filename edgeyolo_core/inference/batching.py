"""Inference on any number of images with a backend that is loaded for only two batch sizes."""

from __future__ import annotations

from typing import Callable, Iterator

import numpy as np

from edgeyolo_core.backends.base import Backend


class Batcher:
    """Runs `backend` on batches of `batch_size` images, and on the remainder one image at a time.

    A TensorRT engine for each intermediate batch size would take minutes to build. A model's `fixed_batch` replaces
    `batch_size`.
    """

    def __init__(self, backend: Backend, batch_size: int, fixed_batch: int | None = None) -> None:
        self._backend = backend
        self.batch_size = fixed_batch or batch_size
        # On a GPU, padding a batch that is over half full is faster than running its images singly. On a CPU not.
        min_image_count = self.batch_size // 2 + 1 if backend.is_asynchronous else self.batch_size
        self._min_images_per_batch = 2 if fixed_batch else min_image_count
        self._loaded_shapes: set[tuple[int, ...]] = set()

    def load_for_shape(self, shape: tuple[int, ...], image_count: int = 1) -> bool:
        """Load the networks for `image_count` images of the HWC `shape`. Return whether any had to be loaded."""
        if shape in self._loaded_shapes:
            return False
        # Build both engines now. Otherwise detection would stall the first time that several cameras' frames coincide.
        needs_batch = self._backend.requires_static_shapes or image_count >= self.batch_size
        batch_sizes = sorted({1, self.batch_size}) if needs_batch else [1]
        was_loaded = [self._backend.preload_shape((batch_size, *shape)) for batch_size in batch_sizes]
        self._loaded_shapes.add(shape)
        return any(was_loaded)

    def start_inference(self, *inputs: np.ndarray) -> Callable[[], np.ndarray]:
        """Start inference on the concatenation of the NHWC `inputs`. Return a function that waits for the output."""
        if len(inputs) == 1 and len(inputs[0]) in (1, self.batch_size):
            return self._backend.begin_inference(inputs[0])
        # The backend does not recognize a view of an array from `allocate_input`, so a single image is not sliced.
        images = [image for array in inputs for image in ([array] if len(array) == 1 else array[:, None])]
        return self._start_batches(self._concatenate_images(images), len(images))

    def run_images(
        self, image_count: int, shape: tuple[int, ...], write_image: Callable[[int, np.ndarray], None]
    ) -> np.ndarray:
        """Return the output for `image_count` images of the HWC `shape`, without an intermediate copy of them.

        `write_image` is called with each index in order, and the part of the backend's input that it must fill.
        """

        def generate_batches() -> Iterator[np.ndarray]:
            for indices, batch_size in self.plan_batches(image_count):
                batch = self._backend.allocate_input((batch_size, *shape))
                for index, canvas in zip(indices, batch):
                    write_image(index, canvas)
                yield batch

        return self._start_batches(generate_batches(), image_count)()

    def _start_batches(self, batches: Iterator[np.ndarray], image_count: int) -> Callable[[], np.ndarray]:
        outputs = []
        get_output = self._backend.begin_inference(next(batches))
        for batch in batches:
            # This batch is filled while the previous one is computed.
            get_next_output = self._backend.begin_inference(batch)
            outputs.append(get_output())
            get_output = get_next_output
        return lambda: np.concatenate([*outputs, get_output()])[:image_count]

    def _concatenate_images(self, images: list[np.ndarray]) -> Iterator[np.ndarray]:
        for indices, batch_size in self.plan_batches(len(images)):
            chunk = images[indices.start : indices.stop]
            if batch_size == 1:
                yield chunk[0]
            else:
                batch = self._backend.allocate_input((batch_size, *chunk[0].shape[1:]))
                np.concatenate(chunk, out=batch[: len(chunk)])
                yield batch

    def plan_batches(self, image_count: int) -> Iterator[tuple[range, int]]:
        """Yield the image indices and the size of each batch. The last may have padding, whose output is discarded."""
        for start in range(0, image_count, self.batch_size):
            indices = range(start, min(start + self.batch_size, image_count))
            if len(indices) >= self._min_images_per_batch:
                yield indices, self.batch_size
            else:
                yield from ((range(index, index + 1), 1) for index in indices)
