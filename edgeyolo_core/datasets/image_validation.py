"""Checks that image files are complete and reads their sizes, without decoding them where possible."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.image_reader import read_file_header, read_image_file

_MIN_FILES_FOR_PROCESSES = 2000
_MAX_WORKERS = 8
# Threads decode larger images one at a time, because each takes at least 6 bytes per pixel.
_MAX_PARALLEL_PIXELS = 10_000_000
_LARGE_IMAGE_LOCK = threading.Lock()


class ImageSize(NamedTuple):
    """An image's size in pixels after EXIF orientation, and as stored in the file."""

    oriented_wh: tuple[int, int]
    stored_wh: tuple[int, int]


def validate_images(files: Sequence[str]) -> Iterator[ImageSize | BadFrame]:
    """Yield the size of each of `files` in order, or a `BadFrame` for one that is missing or invalid."""
    worker_count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    if len(files) >= _MIN_FILES_FOR_PROCESSES:
        # Header parsing holds the GIL, so threads would not help.
        context = multiprocessing.get_context("fork")
        with context.Pool(worker_count, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)) as pool:
            yield from pool.imap(_validate_image, files, chunksize=200)
    elif all(file.lower().endswith((".jpg", ".jpeg")) for file in files):
        yield from map(_validate_image, files)
    else:
        # Other formats are decoded, which releases the GIL.
        with ThreadPoolExecutor(worker_count) as executor:
            yield from executor.map(_validate_image, files)


def _validate_image(file: str) -> ImageSize | BadFrame:
    try:
        header = read_file_header(Path(file))
        width, height = header.oriented_wh
        if not header.is_ordinary_jpeg:
            with _LARGE_IMAGE_LOCK if width * height > _MAX_PARALLEL_PIXELS else nullcontext():
                height, width = read_image_file(Path(file)).shape[:2]
    except BadFrame as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return BadFrame(f"{file} is missing. Restore the image, or remove its labels.")
        return BadFrame(f"{error} Or remove it from the dataset.")
    return ImageSize((width, height), header.stored_wh)
