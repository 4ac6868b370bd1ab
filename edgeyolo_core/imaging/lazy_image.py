"""An image that is decoded on demand, at the size that its consumer needs."""

from __future__ import annotations

from typing import Callable, Union

import numpy as np

_EMPTY_IMAGE = np.empty((0, 0, 3), np.uint8)


class LazyImage:
    """A uint8 BGR image that defers decoding and caches the largest result.

    Args:
        size_wh: The full size in pixels.
        decode: Takes a minimum (width, height), and returns the uncropped image at any size from that to `size_wh`.
    """

    def __init__(self, size_wh: tuple[int, int], decode: Callable[[tuple[int, int]], np.ndarray]) -> None:
        self.size_wh = size_wh
        self._decode = decode
        self._cached_image = _EMPTY_IMAGE

    @classmethod
    def from_image(cls, image: AnyImage) -> LazyImage:
        """Wrap the decoded BGR array `image` without copying it. A `LazyImage` is returned unchanged."""
        return image if isinstance(image, LazyImage) else cls((image.shape[1], image.shape[0]), lambda _: image)

    def decode_at_least(self, size_wh: tuple[int, int]) -> np.ndarray:
        """Return the image at `size_wh` or larger, but never above its full size. Decoding may raise `BadFrame`."""
        width, height = map(min, size_wh, self.size_wh)
        # A local, since another thread may replace the cached image with a smaller one.
        image = self._cached_image
        if image.shape[1] < width or image.shape[0] < height:
            image = self._cached_image = self._decode((width, height))
        return image

    def decode_full_size(self) -> np.ndarray:
        """Return the image at its original resolution. Decoding may raise `BadFrame`."""
        return self.decode_at_least(self.size_wh)


AnyImage = Union[np.ndarray, LazyImage]
