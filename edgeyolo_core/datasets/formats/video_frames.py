"""Maps the frame numbers of CVAT's tracks and of MOT to image files."""

from __future__ import annotations

import re
from typing import Iterable

from edgeyolo_core.datasets.formats.raw_annotations import ImageEntry, RawAnnotations


def sort_naturally(images: Iterable[str]) -> list[str]:
    """Sort the paths `images` so that frame2 precedes frame10."""
    return sorted(
        images, key=lambda image: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", image)]
    )


def add_frames(entries: dict[int, ImageEntry], last_frame: int, split: str, annotations: RawAnnotations) -> None:
    """Add `entries`, which are keyed by frame number, to `split` of `annotations`.

    The frames after `last_frame`, the last one that the label file mentions, are omitted with a warning: nothing
    distinguishes an empty scene there from unfinished labeling.
    """
    annotations.splits.setdefault(split, []).extend(entry for frame, entry in entries.items() if frame <= last_frame)
    if omitted := [entry for frame, entry in entries.items() if frame > last_frame]:
        annotations.omitted_images.update(entry.image for entry in omitted)
        annotations.problems.warnings.append(
            f"{omitted[0].label_file} has no label for the last {len(omitted)} frame(s), from {omitted[0].image}. "
            "They may be unlabeled, so they are not used."
        )
