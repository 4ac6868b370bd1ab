"""Read image files, and apply their EXIF orientation."""

from __future__ import annotations

import math
import mmap
import os
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterator

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.encodings import decode_with_opencv
from edgeyolo_core.imaging.image_header import ByteBuffer, ImageHeader, read_image_header
from edgeyolo_core.imaging.lazy_image import LazyImage

MAX_IMAGE_FILE_BYTES = 2_000_000_000
# For each EXIF orientation: whether to transpose, and the `cv2.flip` code to apply afterwards.
_ORIENTATION_TRANSFORMS = {
    2: (False, 1),
    3: (False, -1),
    4: (False, 0),
    5: (True, None),
    6: (True, 1),
    7: (True, -1),
    8: (True, 0),
}


def read_image_file(path: Path) -> np.ndarray:
    """Decode the file at `path` to a uint8 BGR array, with its EXIF orientation applied.

    Raises:
        BadFrame: The file is unreadable or corrupt, has an unsupported format, or exceeds the size limits.
    """
    return read_lazy_image_file(path).decode_full_size()


def read_lazy_image_file(path: Path) -> LazyImage:
    """Like `read_image_file`, but defer the decoding, which may also raise `BadFrame`."""
    # Not memory-mapped: if a camera rewrote its snapshot during decoding, SIGBUS would end the process.
    with _open_file(path, MAX_IMAGE_FILE_BYTES) as file:
        content = file.read()
    name = _format_path(path)
    header = read_image_header(content, name)
    orientation = 1 if header.is_oriented_by_opencv else header.orientation
    return LazyImage(header.oriented_wh, lambda _: apply_orientation(decode_with_opencv(content, name), orientation))


def read_file_header(path: Path) -> ImageHeader:
    """Parse the header of the image file at `path` without decoding it. Raise `BadFrame` if it is invalid."""
    with map_file(path) as content:
        return read_image_header(content, _format_path(path))


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and mirror `image` for display, by its EXIF `orientation`. A value outside 2 to 8 changes nothing."""
    is_transposed, flip_code = _ORIENTATION_TRANSFORMS.get(orientation, (False, None))
    if is_transposed:
        image = cv2.transpose(image)
    return image if flip_code is None else cv2.flip(image, flip_code)


def orient_lazy_image(image: LazyImage, orientation: int) -> LazyImage:
    """Return `image` with `apply_orientation` applied at the size at which it is decoded."""
    if orientation not in _ORIENTATION_TRANSFORMS:
        return image
    is_transposed, _ = _ORIENTATION_TRANSFORMS[orientation]

    def transpose_size(size_wh: tuple[int, int]) -> tuple[int, int]:
        return size_wh[::-1] if is_transposed else size_wh

    return LazyImage(
        transpose_size(image.size_wh),
        lambda min_wh: apply_orientation(image.decode_at_least(transpose_size(min_wh)), orientation),
    )


@contextmanager
def map_file(path: Path) -> Iterator[ByteBuffer]:
    """Yield a read-only memory map of the file at `path`. Raise `BadFrame` if it is empty or unreadable."""
    # Some network and FUSE file systems do not support MAP_SHARED.
    with _open_file(path) as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as content:
        yield content


@contextmanager
def _open_file(path: Path, max_bytes: float = math.inf) -> Iterator[IO[bytes]]:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not size:
                raise BadFrame(f"{_format_path(path)} is truncated, corrupt or not yet written: it has 0 bytes.")
            if size > max_bytes:
                raise BadFrame(
                    f"{_format_path(path)} has {size:,} bytes, but the maximum for an image file is {max_bytes:,}."
                )
            yield file
    except OSError as error:
        raise BadFrame(f"{_format_path(path)} cannot be read: {error.strerror}.") from error


def _format_path(path: Path) -> str:
    # The ROS logger fails on a name that is not valid UTF-8.
    return os.fsencode(path).decode(errors="backslashreplace")
