"""Open an image file, an image directory, a video, a bag or a live source as a frame source."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Iterator, Sequence

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.dependencies import format_install_hint, is_installed
from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.imaging.image_files import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    list_image_files,
    sample_indices_evenly,
)
from edgeyolo_core.imaging.image_reader import read_file_header, read_image_file, read_lazy_image_file
from edgeyolo_core.streams.frames import Frame, FrameSource
from edgeyolo_core.streams.live.connection import StreamError
from edgeyolo_core.streams.live.pipeline_description import is_pipeline
from edgeyolo_core.streams.live.sources import open_http_stream, open_pipeline, open_stream, open_webcam
from edgeyolo_core.streams.live.urls import URL_PATTERN, StreamUrl
from edgeyolo_core.streams.video.reader import open_video_source

_BAG_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_SIZE_SAMPLE_COUNT = 200


def open_source(name: str | int | os.PathLike[str], topic: str | None = None) -> FrameSource:
    """Open a frame source, whose type is inferred from `name`.

    Args:
        name: The path of an image, an image directory, a video or a bag; a webcam's index or device path; a URL;
            or a GStreamer pipeline. An HTTP URL of a file is downloaded.
        topic: The image topic of a bag. Required only if the bag has several.

    Raises:
        UserError: The source does not exist or cannot be opened, or `topic` is given for a source that is not a bag.
    """
    name = str(name) if isinstance(name, int) else os.fspath(name)
    is_url = bool(URL_PATTERN.match(name))
    if is_url or (is_pipeline(name) and not os.path.exists(name)):
        if topic is not None:
            raise UserError(f"The topic {topic} is given, but {redact_credentials(name)} is not a bag.")
        if not is_url:
            return open_pipeline(name)
        return _open_http_source(name) if name.lower().startswith(("http:", "https:")) else open_stream(name)
    path = expand_user_path(name)
    if name and _is_bag(path):
        # rosbags is a namespace package, so `find_spec` alone would also match a user's directory of that name.
        if not (find_spec("rosbags") and is_installed("rosbags.rosbag2")):
            raise UserError(f"{path} is a bag, and rosbags is not installed. {format_install_hint('bags')}")
        from edgeyolo_core.streams.rosbag.image_source import open_bag_source

        return open_bag_source(path, topic)
    if topic is not None and path.exists():
        raise UserError(f"The topic {topic} is given, but {name} is not a bag.")
    if name and path.is_dir():
        return create_image_source("directory", list_image_files(path))
    if path.is_file():
        if path.suffix.lower() in (*IMAGE_SUFFIXES, *UNSUPPORTED_IMAGE_SUFFIXES):
            return create_image_source("image", (path,))
        return open_video_source(path)
    is_device_index = name.isdecimal() and len(name) <= 2
    # A camera may be plugged in later.
    if is_device_index or path.is_char_device() or name.startswith(("/dev/video", "/dev/v4l/")):
        return open_webcam(int(name) if is_device_index else str(path))
    raise UserError(
        f"The source {redact_credentials(name)!r} does not exist. Specify an image, a directory, a video, a bag, a "
        "webcam such as 0, a URL or a GStreamer pipeline."
    )


def _open_http_source(address: str) -> FrameSource:
    from edgeyolo_core.streams.live.http_stream import download_if_finite

    url = StreamUrl.parse(address)
    with ExitStack() as stack:
        try:
            path = download_if_finite(url, stack)
        except StreamError as error:
            # A camera may be off, and a node waits for it.
            return open_http_stream(url, error)
        if path is None:
            return open_http_stream(url, None)
        try:
            source = open_source(path)
        except UserError as error:
            raise UserError(str(error).replace(str(path), url.name)) from None
        weakref.finalize(source.iterate_frames, stack.pop_all().close)
    return source


def estimate_size_counts(image_paths: Sequence[Path]) -> dict[tuple[int, int], int]:
    """Return about how many of `image_paths` have each width and height, from the headers of a sample."""
    indices = sample_indices_evenly(len(image_paths), _SIZE_SAMPLE_COUNT)
    sample_counts: Counter[tuple[int, int]] = Counter()
    for index in indices:
        # The error is reported when the image is read.
        with suppress(BadFrame):
            sample_counts[read_file_header(image_paths[index]).oriented_wh] += 1
    return {size_wh: count * len(image_paths) // len(indices) for size_wh, count in sample_counts.items()}


def _is_bag(path: Path) -> bool:
    if path.is_dir():
        return any(file.name.endswith(_BAG_SUFFIXES) for file in path.iterdir())
    return path.is_file() and (
        path.name.endswith((*_BAG_SUFFIXES, ".bag", ".bag.active")) or path.name == "metadata.yaml"
    )


def create_image_source(source_type: str, files: tuple[Path, ...]) -> FrameSource:
    """Return a source of the image `files`, whose `source_type` is "image" or "directory"."""

    def iterate_frames() -> Iterator[Frame]:
        for path in files:
            read_lazy_image = partial(read_lazy_image_file, path) if source_type == "directory" else None
            yield Frame(path.name, None, partial(read_image_file, path), read_lazy_image=read_lazy_image)

    return FrameSource(source_type, files, None, iterate_frames)
