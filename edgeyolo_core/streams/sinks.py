"""Write annotated frames to an image file, an image directory or a video."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator

import cv2
import numpy as np

from edgeyolo_core.common.atomic_write import replace_atomically, translate_write_errors, write_atomically
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import INVALID_CHARACTER
from edgeyolo_core.imaging.image_files import IMAGE_SUFFIXES
from edgeyolo_core.imaging.letterbox import apply_letterbox
from edgeyolo_core.streams.frames import DEFAULT_FRAME_RATE_HZ, Frame, FrameSource

Sink = Callable[[Frame, np.ndarray], None]

VIDEO_CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}
# The `CAP_PROP_FORMAT` value that makes OpenCV return packets without decoding them.
_RAW_PACKET_FORMAT = -1
_BLOCK_BYTES = 4096


@contextmanager
def open_sink(path: Path, source: FrameSource) -> Iterator[Sink]:
    """Yield a function that takes a frame of `source` and its annotated BGR image, and writes the image to `path`.

    The suffix of `path` selects an image file or a video. A path without a suffix is a directory of images.

    Raises:
        UserError: `path` would overwrite the source, has an unsuitable suffix, or cannot be written completely.
    """
    suffix = "" if path.is_dir() else path.suffix.lower()
    check_not_source([path] if suffix else [path / file.name for file in source.files], source)
    if suffix in VIDEO_CODECS:
        if INVALID_CHARACTER.search(str(path.resolve().with_name(path.name))):
            raise UserError(f"The path of {path} is not UTF-8, which crashes OpenCV's video writer. Use another path.")
        with replace_atomically(path) as temporary_path:
            writer = _VideoWriter(temporary_path, path, source.rate_hz or DEFAULT_FRAME_RATE_HZ)
            try:
                yield writer.write_frame
            finally:
                writer.close()
            writer.verify_output()
    elif suffix in IMAGE_SUFFIXES:
        if source.source_type not in ("image", "directory") or len(source.files) != 1:
            raise UserError(
                f"{path} can hold one frame, but the source type is {source.source_type}. Use a directory or an .mp4."
            )
        yield lambda _, image: write_image(path, image)
    elif not suffix:
        yield lambda frame, image: write_image(path / _format_image_name(frame, source), image)
    else:
        raise UserError(f"{path} is not an image (.jpg, .png), a video ({', '.join(VIDEO_CODECS)}) or a directory.")


def check_not_source(paths: list[Path], source: FrameSource) -> None:
    """Raise `UserError` if one of the output `paths` resolves to a file of `source`."""
    source_files = {file.resolve() for file in source.files}
    for path in paths:
        if path.resolve() in source_files:
            raise UserError(f"Writing {path} would replace the source. Use another output path.")


def write_image(path: Path, image: np.ndarray) -> None:
    """Encode the BGR `image` in the format that the suffix of `path` selects, and write it atomically."""
    suffix = path.suffix.lower()
    pixels = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if suffix == ".pgm" else image
    # JPEG is used for suffixes such as .jfif, for which OpenCV has no encoder.
    encoded = cv2.imencode(suffix if cv2.haveImageWriter(suffix) else ".jpg", pixels)[1]
    # An fsync per frame would limit the frame rate. A dataset's images are synced with their directory.
    write_atomically(path, encoded.tobytes(), fsync=False)


def _format_image_name(frame: Frame, source: FrameSource) -> str:
    stem = "stream" if source.source_type == "stream" else Path(frame.source).stem
    return frame.source if frame.index is None else f"{stem}_{frame.index:06d}.jpg"


class _VideoWriter:
    """A `cv2.VideoWriter` for `temporary_path` that detects write errors, and reports them for `output_path`."""

    def __init__(self, temporary_path: Path, output_path: Path, rate_hz: float) -> None:
        self._temporary_path = temporary_path
        self._output_path = output_path
        self._rate_hz = rate_hz
        self._writer: cv2.VideoWriter | None = None
        self._canvas: np.ndarray = np.empty(0)
        self._frame_count = 0

    def write_frame(self, _: Frame, image: np.ndarray) -> None:
        """Append the BGR `image`, letterboxed to the size of the first frame if its size differs.

        Raise `UserError` if OpenCV cannot open the video for writing.
        """
        if self._writer is None:
            self._canvas = np.empty(image.shape, np.uint8)
            fourcc = int.from_bytes(VIDEO_CODECS[self._output_path.suffix.lower()].encode(), "little")
            self._writer = cv2.VideoWriter(str(self._temporary_path), fourcc, self._rate_hz, image.shape[1::-1])
            if not self._writer.isOpened():
                self._check_free_space(self._temporary_path)
                raise UserError(f"This OpenCV build cannot write {self._output_path}. Use .avi or a directory.")
        # OpenCV silently skips a frame of another size.
        if image.shape != self._canvas.shape:
            apply_letterbox(image, self._canvas)
            image = self._canvas
        self._writer.write(image)
        self._frame_count += 1
        # Without this check, a live recording would continue for hours on a full disk.
        # It uses a separate file, because OpenCV has the video open.
        self._check_free_space(self._temporary_path.with_suffix(".probe"))

    def close(self) -> None:
        """Flush and close the video file."""
        if self._writer is not None:
            self._writer.release()

    def verify_output(self) -> None:
        """Raise `UserError` unless the closed file contains every frame. OpenCV reports no write errors."""
        if not self._frame_count:
            raise UserError(f"No frame could be read, so {self._output_path} was not written.")
        self._check_free_space(self._temporary_path)
        # The disk may have been full only temporarily. A truncated file's header still has the full frame count.
        capture = cv2.VideoCapture(str(self._temporary_path))
        capture.set(cv2.CAP_PROP_FORMAT, _RAW_PACKET_FORMAT)
        stored_count = 0
        while capture.grab():
            stored_count += 1
        if stored_count < self._frame_count:
            raise UserError(
                f"Cannot write {self._output_path}: only {stored_count} of {self._frame_count} frames were stored. "
                "Check the free disk space."
            )

    def _check_free_space(self, path: Path) -> None:
        """Raise `WriteError` if one block cannot be appended to `path`."""
        with translate_write_errors(self._output_path):
            with open(path, "ab") as file:
                original_size = file.tell()
                file.write(bytes(_BLOCK_BYTES))
            os.truncate(path, original_size)
