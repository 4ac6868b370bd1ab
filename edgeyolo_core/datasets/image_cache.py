"""Loads a split's images, resized to the network input size and optionally cached in memory."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.imaging.image_reader import read_image_file
from edgeyolo_core.imaging.letterbox import apply_letterbox, compute_resized_wh


def read_split_image(split: Split, image_index: int) -> np.ndarray:
    """Decode the image at `image_index` of `split` to full-size, EXIF-oriented BGR."""
    return read_image_file(split.get_image_path(image_index))


class ResizedImageCache:
    """Provides the BGR images of `split` by index, resized to fit `size_wh` with their aspect ratio preserved.

    The constructor decodes as many images as fit in `cache_mb` megabytes into a read-only buffer. The others are
    decoded on each access. With a `tile` size, an image is reduced only as much as its tiles are.

    Attributes:
        sizes_wh: The size in pixels of each resized image, with shape (images, 2).
    """

    def __init__(self, split: Split, size_wh: tuple[int, int], cache_mb: float = 0, tile: int = 0) -> None:
        self.split = split
        self.size_wh = size_wh
        self.tile = tile
        self.sizes_wh = np.array([compute_resized_wh(split.get_size_wh(index), size_wh) for index in range(len(split))])
        if tile:
            tiled_sizes_wh = np.rint(split.sizes_wh * min(1.0, max(size_wh) / tile)).astype(int)
            self.sizes_wh = np.maximum(self.sizes_wh, tiled_sizes_wh)
        self._byte_offsets = np.concatenate([[0], np.cumsum(self.sizes_wh.prod(1) * 3)])
        self._cached_count = int(np.searchsorted(self._byte_offsets, cache_mb * 1e6, "right")) - 1
        self._buffer = np.empty(self._byte_offsets[self._cached_count], np.uint8)
        with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
            results = pool.map(self._cache_image, range(self._cached_count))
            for _ in ProgressBar(results, "Loading", self._cached_count, leave=False, delay=2, disable=None):
                pass
        self._buffer.flags.writeable = False

    def __getitem__(self, image_index: int) -> np.ndarray:
        if image_index < self._cached_count:
            return self._get_buffer_view(image_index)
        return self._load_resized_image(image_index)

    def _get_buffer_view(self, image_index: int) -> np.ndarray:
        width, height = self.sizes_wh[image_index]
        image_bytes = self._buffer[self._byte_offsets[image_index] : self._byte_offsets[image_index + 1]]
        return image_bytes.reshape(height, width, 3)

    def _cache_image(self, image_index: int) -> None:
        self._get_buffer_view(image_index)[:] = self._load_resized_image(image_index)

    def _load_resized_image(self, image_index: int) -> np.ndarray:
        image = read_split_image(self.split, image_index)
        width, height = self.sizes_wh[image_index]
        if image.shape[:2] == (height, width):
            return image
        resized = np.empty((height, width, 3), np.uint8)
        apply_letterbox(image, resized, "stretch")
        return resized
