"""Distributes the tracks of a "CVAT for video" file to the images of their frames."""

from __future__ import annotations

import os
import re
from bisect import bisect_left, bisect_right
from typing import Iterator, Sequence
from xml.etree.ElementTree import Element

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.formats.cvat_xml import Container
from edgeyolo_core.datasets.formats.raw_annotations import ImageEntry, Label, RawAnnotations
from edgeyolo_core.datasets.formats.shapes import UnboxedShape, create_unlabeled_region, merge_groups
from edgeyolo_core.datasets.formats.video_frames import add_frames, sort_naturally

_FRAME_NAME_PATTERN = re.compile(r"/frame_(\d{1,12})\.\w+$", re.ASCII | re.IGNORECASE)
_EXPORTED_NAME_PATTERN = re.compile(r"/frame_\d{6,12}\.png$", re.ASCII | re.IGNORECASE)
_MAX_FRAME_COUNT = 10**9


def add_subset_tracks(
    file: str,
    tasks: Sequence[Element],
    tracks: Sequence[Container],
    images: Sequence[str],
    split: str,
    annotations: RawAnnotations,
) -> list[UnboxedShape]:
    """Add the labeled frames of one subset to `annotations`, and return its shapes that have no box.

    Args:
        file: The XML file.
        tasks: The subset's `task` or `job` elements, in the order of the file.
        tracks: The subset's tracks.
        images: The image files in the subset's directory.
        split: The subset's split.
        annotations: Receives the entries and the problems.

    Raises:
        UserError: The frame numbers of `images` cannot be determined, or a track has no task.
    """
    images_by_number = _index_numbered_images(file, images)
    tracks_by_task: dict[str | None, list[Container]] = {}
    for track in tracks:
        tracks_by_task.setdefault(track.attributes.get("task_id") if len(tasks) > 1 else None, []).append(track)
    unboxed_shapes: list[UnboxedShape] = []
    frame_offset = 0
    for task in tasks or [Element("task")]:
        start_frame = frame_offset + _find_integer(task, "start_frame", 0)
        step = max(1, _find_integer(task, "frame_filter", 1))
        frame_count = _find_integer(task, "size", _MAX_FRAME_COUNT)
        frames = range(start_frame, start_frame + step * frame_count, step)
        # CVAT omits the `outside` record after a single shape that is within one step of the task's stop_frame. It
        # compares without the offset, so in a project's later tasks this may apply to every shape.
        first_unterminated_frame = frames.stop - frame_offset - 2 * step
        # A project's export numbers the frames of each subset's tasks consecutively.
        frame_offset = frames.stop
        is_video = task.findtext("mode") != "annotation"
        images_by_frame = _number_images(file, frames, is_video, images, images_by_number, annotations)
        size_wh = (_find_integer(task, "original_size/width", 0), _find_integer(task, "original_size/height", 0))
        entries = {frame: ImageEntry(image, file, [], size_wh) for frame, image in images_by_frame.items()}
        task_tracks = tracks_by_task.pop(task.findtext("id") if len(tasks) > 1 else None, [])
        last_frame = _add_tracks(file, task_tracks, entries, first_unterminated_frame, unboxed_shapes, annotations)
        add_frames(entries, last_frame, split, annotations)
    for track, *_ in tracks_by_task.values():
        raise UserError(f"{file}, line {track.line_number}: the track's task_id is not a task. Export it again.")
    return unboxed_shapes


def _index_numbered_images(file: str, images: Sequence[str]) -> dict[int, str]:
    """Return the `images` whose names have CVAT's frame number, by that number. Raise `UserError` if one repeats."""
    images_by_number: dict[int, str] = {}
    for image in images:
        match = _FRAME_NAME_PATTERN.search(image)
        if match and (first_image := images_by_number.setdefault(int(match[1]), image)) != image:
            raise UserError(
                f"Frame {int(match[1])} of {file} may be {first_image} or {image}. Put each video's XML file in its "
                "own directory, with its frames in images/."
            )
    # Another tool, such as ffmpeg, may number from 1.
    is_zero_based = 0 in images_by_number or all(map(_EXPORTED_NAME_PATTERN.search, images_by_number.values()))
    return images_by_number if is_zero_based else {}


def _number_images(
    file: str,
    frames: range,
    is_video: bool,
    images: Sequence[str],
    images_by_number: dict[int, str],
    annotations: RawAnnotations,
) -> dict[int, str]:
    """Return the images of one task's `frames`, by ascending frame number."""
    # ffmpeg numbers the frames that it extracts from 1, so such a complete set is numbered by position instead.
    is_complete = len(images) == len(frames)
    if is_video and images_by_number and (frames.start in images_by_number or not is_complete):
        return {frame: images_by_number[frame] for frame in sorted(images_by_number) if frame in frames}
    ordered_images = sort_naturally(images)
    # The file does not state whether a task of images is sorted lexicographically or naturally.
    if not (is_complete and (is_video or ordered_images == list(images))):
        raise UserError(
            f"{file} has tracks, but the frame numbers of the {len(images)} images in {os.path.dirname(images[0])} are "
            'unknown. Export as "CVAT for images", with "Save images".'
        )
    annotations.problems.warnings.append(
        f"{file} does not name its images, so they are assumed to be in the order of their names. Check that with "
        '`edgeyolo dataset --preview`, or export as "CVAT for images".'
    )
    return dict(zip(frames, ordered_images))


def _add_tracks(
    file: str,
    tracks: Sequence[Container],
    entries: dict[int, ImageEntry],
    first_unterminated_frame: int,
    unboxed_shapes: list[UnboxedShape],
    annotations: RawAnnotations,
) -> int:
    """Append the shapes of `tracks` in `file` to `entries` or `unboxed_shapes`, and return the last labeled frame.

    A track with only one shape, in `first_unterminated_frame` or later, ends in that frame. A visible shape whose frame
    is not in `entries` adds an error to `annotations`.
    """
    frames = list(entries)
    frame_indices = {frame: index for index, frame in enumerate(frames)}
    group_ids: dict[int, dict[int, object]] = {}
    missing_frames = set()
    last_frame = -1
    for track in tracks:
        group_id = track.attributes.get("group_id", "0")
        is_single_shape = len(track.frames) == 1 and track.frames[0][0] >= first_unterminated_frame
        for frame, label in _iterate_visible_labels(track, [] if is_single_shape else frames, frame_indices, entries):
            if frame not in entries:
                missing_frames.add(frame)
                continue
            labels = entries[frame].labels
            if group_id != "0":
                group_ids.setdefault(frame, {})[len(labels)] = group_id
            labels.append(label)
        unboxed_shapes += [UnboxedShape(entries[frame], *shape) for frame, shape in track.unboxed if frame in entries]
        last_frame = max([last_frame, *(frame for frame, _ in track.frames), *(frame for frame, _ in track.unboxed)])
    for frame, frame_group_ids in group_ids.items():
        merge_groups(entries[frame].labels, frame_group_ids)
    if missing_frames:
        annotations.problems.errors.append(
            f"{file} labels {len(missing_frames)} frame(s) without an image, such as frame_{min(missing_frames):06d}. "
            "Restore the images, or export again."
        )
    return max([last_frame, *(frame for frame, entry in entries.items() if entry.labels)])


def _iterate_visible_labels(
    track: Container, frames: Sequence[int], frame_indices: dict[int, int], entries: dict[int, ImageEntry]
) -> Iterator[tuple[int, Label]]:
    """Yield (frame number, label) for each frame in which the object of `track` is visible.

    CVAT exports every frame. A file that was written for import into CVAT may have only keyframes, which are
    interpolated to `frames` as CVAT does. An object stays until the last of `frames` unless it is `outside`.
    """
    records = sorted(zip(track.frames, track.labels), key=lambda record: record[0])
    for ((frame, is_outside), label), ((next_frame, _), next_label) in zip(records, records[1:]):
        if is_outside:
            continue
        yield frame, label
        if frame in frame_indices and frame_indices.get(next_frame) == frame_indices[frame] + 1:
            continue
        for gap_frame in frames[bisect_right(frames, frame) : bisect_left(frames, next_frame)]:
            if label.polygon or next_label.polygon:
                yield gap_frame, create_unlabeled_region(entries[gap_frame], label.class_id, label.location)
            else:
                weight = (gap_frame - frame) / (next_frame - frame)
                xyxy = [start + weight * (end - start) for start, end in zip(label.xyxy, next_label.xyxy)]
                yield gap_frame, label._replace(xyxy=xyxy)
    for (frame, is_outside), label in records[-1:]:
        if not is_outside:
            yield frame, label
            yield from ((later_frame, label) for later_frame in frames[bisect_right(frames, frame) :])


def _find_integer(task: Element, path: str, default: int) -> int:
    """Return the first integer in the text of the element at `path`, as in "step=3", or `default`."""
    match = re.search("[0-9]{1,9}", task.findtext(path) or "")
    return int(match[0]) if match else default
