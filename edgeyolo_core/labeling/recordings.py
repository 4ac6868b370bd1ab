"""Opens the sources of `edgeyolo label`, selects frames from all of them, and reads those frames again."""

from __future__ import annotations

import logging
import os
import re
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Generator, Iterable, Iterator, NamedTuple, Sequence, TypeVar

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.datasets.frame_names import sanitize_name_component
from edgeyolo_core.imaging.encodings import decode_with_opencv
from edgeyolo_core.labeling.frame_selection import DiverseFrameSelector
from edgeyolo_core.streams.frames import Frame, FrameSource
from edgeyolo_core.streams.live.capture import LiveCapture
from edgeyolo_core.streams.prefetch import prefetch_images
from edgeyolo_core.streams.sources import create_image_source, open_source

log = logging.getLogger(__name__)

T = TypeVar("T")

# The default 200 frames at 1080p.
_MAX_RETAINED_BYTES = 200 * 1920 * 1080 * 3
_RETAINED_JPEG_QUALITY = 98
# A container's limit, with cgroup v2 and v1.
_MEMORY_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(eq=False)
class Recording:
    """One source. `select_frames` sets the attributes after `topic`.

    Attributes:
        source: Its frames.
        topic: The bag topic, if the user named one.
        source_name: The base name of the bag, video or image directory, or a live source's name.
        first_index: The number of frames in the preceding recordings.
        frame_count: The number of its frames.
        unreadable_count: The number of those that could not be decoded.
    """

    source: FrameSource
    topic: str | None
    source_name: str = ""
    first_index: int = 0
    frame_count: int = 0
    unreadable_count: int = 0

    @property
    def default_name(self) -> str:
        """The name in its frames' file names, unless another recording has that name."""
        stem = Path(self.source_name).stem if self.source.source_type == "video" else self.source_name
        if self.source.is_live:
            stem = re.sub(r"^\w+://(.*@)?|\?.*", "", stem)
        return sanitize_name_component(f"{stem[:70]} {self.topic or ''}") or "recording"


class SelectedFrame(NamedTuple):
    """Frame `frame_index` of `recording`, and the decoded frame if it was retained in memory."""

    recording: Recording
    frame_index: int
    retained_frame: Frame | None = None

    @property
    def image_path(self) -> Path | None:
        """The frame's file, or None if it is from a bag, video or live source."""
        source = self.recording.source
        return source.files[self.frame_index] if source.source_type == "directory" else None


def open_recordings(source_names: Sequence[str], topic: str | None) -> list[Recording]:
    """Open each distinct one of `source_names` with `topic`. Raise `UserError` as `open_source` does.

    Consecutive image files of one directory, as from a shell pattern, are one recording.
    """
    names_by_path: dict[str, str] = {}
    for name in source_names:
        names_by_path.setdefault(os.path.realpath(name), name)
    sources = [open_source(name, topic) for name in names_by_path.values()]
    merged_sources = []
    for directory, group in groupby(sources, lambda source: source.is_single_image and source.files[0].parent):
        members = list(group)
        if directory:
            members = [create_image_source("directory", tuple(member.files[0] for member in members))]
        merged_sources += members
    return [Recording(source, topic) for source in merged_sources]


def select_frames(
    recordings: Sequence[Recording], selector: DiverseFrameSelector, stop: threading.Event
) -> list[SelectedFrame]:
    """Offer every frame of `recordings` to `selector`, and return the selected ones in order.

    While a live recording is read, `stop` ends only that recording, and is then cleared.

    Raises:
        UserError: A recording has no readable frame.
        KeyboardInterrupt: `stop` was set.
    """
    max_retained_bytes = min(_MAX_RETAINED_BYTES, _read_memory_limit() // 8)
    selected: dict[int, SelectedFrame] = {}
    retained_sizes: dict[int, int] = {}
    first_index = 0
    for recording_index, recording in enumerate(recordings):
        recording.first_index = first_index
        # Other sources skip frames without decoding them, so reading them again costs little.
        should_retain = recording.source.source_type == "video" or recording.source.is_live
        for frame_index, frame, image in _iterate_readable_frames(recording, stop):
            key = first_index + frame_index
            if not selector.add_candidate(key, image, recording_index):
                continue
            selected[key] = SelectedFrame(recording, frame_index, frame if should_retain else None)
            retained_sizes[key] = image.nbytes if should_retain else 0
            for replaced_key in selected.keys() - selector.selected_indices:
                del selected[replaced_key], retained_sizes[replaced_key]
            if sum(retained_sizes.values()) > max_retained_bytes:
                # A live source cannot be read again.
                compressed_frame = _compress_frame(frame, image) if recording.source.is_live else None
                selected[key] = SelectedFrame(recording, frame_index, compressed_frame)
                retained_sizes[key] = 0
        first_index += recording.frame_count
    return list(selected.values())


def iterate_images(
    frames: Sequence[SelectedFrame], progress_label: str, stop: threading.Event
) -> Generator[np.ndarray, None, None]:
    """Yield the BGR image of each of `frames`, with a progress bar. Raise `KeyboardInterrupt` once `stop` is set."""
    with closing(prefetch_images(_iterate_source_frames(frames, stop))) as source_frames:
        for frame in report_progress(source_frames, progress_label, stop, len(frames)):
            yield frame.read_image()


def report_progress(
    items: Iterable[T], progress_label: str, stop: threading.Event, item_count: int | None = None
) -> Iterator[T]:
    """Yield `items` with a progress bar of `item_count` frames. Raise `KeyboardInterrupt` once `stop` is set."""
    for item in ProgressBar(items, progress_label, item_count, leave=False, disable=None, unit=" frames"):
        if stop.is_set():
            raise KeyboardInterrupt
        yield item


def _compress_frame(frame: Frame, image: np.ndarray) -> Frame:
    content = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, _RETAINED_JPEG_QUALITY))[1]
    return Frame(frame.source, frame.index, partial(decode_with_opencv, content, frame.source))


def _read_memory_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMIT_FILES:
        # Without a limit, the file is missing or contains "max".
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _iterate_readable_frames(recording: Recording, stop: threading.Event) -> Iterator[tuple[int, Frame, np.ndarray]]:
    """Yield the index, frame and image of each readable frame, and update the name and counts of `recording`."""
    source = recording.source
    if source.live:
        recording.source_name = source.live.name
        frames = _iterate_live_frames(source.live, stop)
    else:
        path = Path(os.path.abspath(source.files[0]))
        recording.source_name = path.parent.name if source.source_type == "directory" else path.name
        frames = prefetch_images(source.iterate_frames())
    with closing(frames):
        for frame_index, frame in enumerate(
            report_progress(frames, "Selecting", threading.Event() if source.live else stop)
        ):
            recording.frame_count += 1
            if frame.bag_info:
                recording.source_name = frame.source
            try:
                yield frame_index, frame, frame.read_image()
            except BadFrame as error:
                recording.unreadable_count += 1
                log.warning("%s", error)
    if recording.unreadable_count == recording.frame_count:
        raise UserError(f"No frame of {recording.source_name} could be read.")


def _iterate_live_frames(capture: LiveCapture, stop: threading.Event) -> Generator[Frame, None, None]:
    if not stop.is_set():
        log.info("Selecting frames of %s. Press Ctrl-C to end the capture and label them.", capture.name)
        yield from capture.iterate_frames(stop)
    if stop.is_set() and not capture.get_status().received_count:
        raise KeyboardInterrupt
    stop.clear()


def _iterate_source_frames(frames: Sequence[SelectedFrame], stop: threading.Event) -> Iterator[Frame]:
    for recording, group in groupby(frames, lambda frame: frame.recording):
        source_frames = recording.source.iterate_frames()
        next_index = 0
        for _, frame_index, retained_frame in group:
            if retained_frame:
                yield retained_frame
                continue
            for source_frame in islice(source_frames, frame_index + 1 - next_index):
                if stop.is_set():
                    raise KeyboardInterrupt
                if next_index == frame_index:
                    yield source_frame
                next_index += 1
            if next_index <= frame_index:
                raise UserError(f"{recording.source_name} changed while it was read. Run the command again.")
