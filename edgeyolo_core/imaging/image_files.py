"""Image file suffixes, directory listing and even subsampling."""

from __future__ import annotations

import re
from pathlib import Path

from edgeyolo_core.common.errors import UserError

SAMPLE_IMAGE_PATH = Path(__file__).parents[1] / "media" / "astronaut.jpg"
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Files with these suffixes are listed too, so that they are reported as errors instead of being skipped silently.
UNSUPPORTED_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".gif", ".dng")


def list_image_files(directory: Path) -> tuple[Path, ...]:
    """Return the image files directly in `directory`, in natural sort order. Raise `UserError` if there are none."""
    # Hidden files include the ._name.jpg that macOS writes beside each image.
    files = [path for path in directory.iterdir() if path.is_file() and not path.name.startswith(".")]
    image_files = [path for path in files if path.suffix.lower() in (*IMAGE_SUFFIXES, *UNSUPPORTED_IMAGE_SUFFIXES)]
    if not image_files:
        raise UserError(
            f"{directory} contains no images ({' '.join(IMAGE_SUFFIXES)}). Subdirectories are not searched."
        )
    return tuple(sorted(image_files, key=_compute_natural_sort_key))


def sample_indices_evenly(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `length`, since adjacent images often show one scene."""
    count = min(length, max_count)
    return [index * length // count for index in range(count)]


def _compute_natural_sort_key(path: Path) -> tuple[str, str]:
    """Zero-pad the numbers in the file name, so that frame2 sorts before frame10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(24), path.name), path.name
