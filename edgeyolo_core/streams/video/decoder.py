"""The interface that both video decoders implement."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, NamedTuple, Protocol

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.imaging.lazy_image import LazyImage

# After this many consecutive decoding failures, the video is assumed to have ended.
MAX_CONSECUTIVE_CORRUPT_FRAMES = 300
# FFmpeg's frame count for an AVI that it wrote to a pipe.
UNKNOWN_AVI_FRAME_COUNT = 1 << 30
# The signs of a display matrix's four rotation and reflection terms, mapped to EXIF orientations.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class DecodedFrame(NamedTuple):
    """A video frame, with its presentation timestamp if the container has one."""

    image: LazyImage
    timestamp_s: float | None
    orientation: int
    """The EXIF orientation that remains to be applied."""


class VideoDecoder(Protocol):
    """A sequential decoder for one video file. `rate_hz` is the frame rate that the container declares, if any."""

    rate_hz: float | None

    def decode_frames(self) -> Iterator[DecodedFrame | None]:
        """Yield each frame in display order, or None for a corrupt one. Raise `BadFrame` if the last ones are lost."""

    def close(self) -> None:
        """Release the file and the codec."""


def create_open_error(path: Path, hint: str = "") -> UserError:
    """Return the error for a file at `path` that no demuxer accepts, with the optional `hint` appended."""
    return UserError(
        f"{path} is neither an image nor a video that can be opened. Its format or codec is unsupported, or "
        f"its header or index is missing, as in an MP4 whose recording did not finish. {hint}".rstrip()
    )


def get_orientation(display_matrix: np.ndarray) -> int:
    """Return the EXIF orientation nearest to `display_matrix`, the nine terms of an ISO BMFF transformation."""
    terms = display_matrix[[0, 1, 3, 4]].astype(float)
    signs = np.sign(terms) * (np.abs(terms) > np.abs(terms).max() / 2)
    return _ORIENTATIONS.get(tuple(signs.astype(int).tolist()), 1)
