"""The steps of `edgeyolo label`: select frames, label them, and add them to a dataset with a contact sheet."""

from __future__ import annotations

import threading
from contextlib import ExitStack, closing
from typing import Iterable, Sequence

import numpy as np

from edgeyolo_core.common.atomic_write import create_temporary_directory, replace_atomically
from edgeyolo_core.datasets.frame_names import CONTACT_SHEET_NAME
from edgeyolo_core.labeling.contact_sheet import render_contact_sheet
from edgeyolo_core.labeling.dataset_writer import DatasetWriter
from edgeyolo_core.labeling.existing_dataset import DatasetLayout, check_appended_classes, iterate_existing_images
from edgeyolo_core.labeling.frame_selection import MAX_FRAMES, DiverseFrameSelector
from edgeyolo_core.labeling.known_recordings import find_existing_name, remove_leaking_frames
from edgeyolo_core.labeling.labeler import FrameLabels, Labeler, LabelingResult
from edgeyolo_core.labeling.model_labeler import ModelLabeler
from edgeyolo_core.labeling.recordings import Recording, SelectedFrame, iterate_images, select_frames
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_core.streams.sources import estimate_size_counts
from edgeyolo_core.structures.detections import Detections

# When appending, a model ranks this many diverse candidates for each frame to select.
_CANDIDATES_PER_FRAME = 4


class FrameExtractor:
    """A `Labeler` that draws no boxes of `classes`. The frames are unlabeled, unless `is_background`."""

    def __init__(self, classes: tuple[str, ...], is_background: bool) -> None:
        self.classes = classes
        self._is_background = is_background

    def label_frames(self, images: Iterable[np.ndarray]) -> LabelingResult:
        """Consume `images`. The result has no `frames` unless they are background."""
        empty_labels = FrameLabels(Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int), self.classes))
        frames = [empty_labels for _ in images]
        if self._is_background:
            return LabelingResult(frames, "Declared as background")
        return LabelingResult([], "Extracted without labels")


def label_recordings(
    recordings: Sequence[Recording], labeler: Labeler, layout: DatasetLayout, max_count: int, stop: threading.Event
) -> tuple[list[SelectedFrame], LabelingResult | None]:
    """Add up to `max_count` frames of `recordings`, labeled by `labeler`, to the dataset at `layout`.

    After an exception, the dataset's images and annotations are unchanged.

    Returns:
        The added frames, and their labels, which are None if every frame duplicates an existing image.

    Raises:
        UserError: The classes conflict with the dataset's, a recording is unreadable, every frame would leak across
            splits, or a file cannot be written.
        KeyboardInterrupt: `stop` was set.
    """
    draws_boxes = not isinstance(labeler, FrameExtractor)
    check_appended_classes(labeler.classes, layout, draws_boxes)
    ranks_frames = isinstance(labeler, ModelLabeler) and bool(layout.image_paths)
    candidate_count = min(_CANDIDATES_PER_FRAME * max_count, MAX_FRAMES) if ranks_frames else max_count
    selector = DiverseFrameSelector(candidate_count, iterate_existing_images(layout, stop))
    frames = select_frames(recordings, selector, stop)
    if not frames:
        return [], None
    existing_names = {
        recording: find_existing_name(recording, layout, selector.existing_matches) for recording in recordings
    }
    frames = remove_leaking_frames(frames, layout, selector.existing_matches, existing_names)
    if isinstance(labeler, ModelLabeler):
        if image_paths := [frame.image_path for frame in frames if frame.image_path]:
            labeler.detector.plan_frame_sizes(estimate_size_counts(image_paths))
        if len(frames) > max_count:
            with closing(iterate_images(frames, "Ranking", stop)) as images:
                frames = [frames[index] for index in labeler.select_uncertain_indices(images, max_count)]
    with ExitStack() as stack:
        # In the image directory, since a rename cannot cross file systems.
        writer = DatasetWriter(layout, frames, stack.enter_context(create_temporary_directory(layout.image_directory)))
        images = stack.enter_context(closing(iterate_images(frames, "Labeling", stop)))
        result = labeler.label_frames(stack.enter_context(closing(writer.stage_images(images))))
        if draws_boxes:
            sheet_path = stack.enter_context(replace_atomically(layout.directory / CONTACT_SHEET_NAME, fsync=False))
            write_image(sheet_path, render_contact_sheet(result, labeler.classes, writer.staged_paths))
        if stop.is_set():
            raise KeyboardInterrupt
        writer.commit_frames(result, labeler.classes, existing_names)
    return frames, result
