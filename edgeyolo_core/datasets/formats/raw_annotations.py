"""The unvalidated annotations that every reader returns, and the parsing functions that readers have in common."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import decode_text, read_text
from edgeyolo_core.datasets.dataset import DatasetProblems

MAX_BOXES_IN_IMAGE = 100_000
MAX_LIST_BYTES = 1_000_000_000

RUN_MARKERS = ("last.pt", "recipe.yaml")
"""A directory with all of these files is a training run, whose images are not part of a dataset."""
LABEL_DIRECTORY_NAMES = ("annotations", "labels", "xml", "xmls")
PathCheck = Callable[[str], None]
"""A callback that raises `UserError` for a file that the dataset is not allowed to open."""


class Label(NamedTuple):
    """One annotated object or ignored region, in the coordinate units of its label file."""

    class_id: int
    xyxy: Sequence[float]
    location: object
    """The line number, or the annotation id in a COCO file, for error messages."""
    ignored: bool = False
    area: float = 0.0
    """The object's area if the label file has one, else 0."""
    polygon: bytes = b""
    """Packed float32 x, y pairs, which use an eighth of the memory of Python floats."""


class ImageEntry(NamedTuple):
    """An image path with its labels, and the size and id that its label file declares, if any."""

    image: str
    label_file: str
    """Empty if the image has no label file."""
    labels: list[Label]
    declared_wh: tuple[float, float] | None = None
    image_id: object = None


@dataclass
class RawAnnotations:
    """A dataset's classes and labels as its files declare them, before validation against the images."""

    format: str
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    splits: dict[str, list[ImageEntry]] = field(default_factory=dict)
    problems: DatasetProblems = field(default_factory=DatasetProblems)
    is_normalized: bool = False
    """Whether coordinates are fractions of the image width and height instead of pixels."""
    location_label: str = "line"
    """The word that precedes `Label.location` in messages."""
    category_ids_by_file: dict[str, dict[str, int]] = field(default_factory=dict)
    """Each label file's mapping from class name to id, for a format in which files can disagree."""
    model_labeling: str = ""
    """The label files' statement that a model made the labels, or empty."""
    omitted_images: set[str] = field(default_factory=set)
    """Images that a label file lists, but that are in no split. The reader has reported them."""
    listed_images: dict[Path, dict[str, str]] = field(default_factory=dict)
    """See `Dataset.listed_images`."""
    class_id_mapping: Sequence[int] | None = None
    """The index into `classes` for each `Label.class_id`, if the reader assigned ids before it knew all classes."""
    has_amodal_boxes: bool = False
    """Whether boxes include the parts of objects outside the image, so that exceeding it is not a mistake."""

    def iterate_entries(self) -> Iterator[ImageEntry]:
        """Yield the entries of all splits."""
        for entries in self.splits.values():
            yield from entries


def format_box_limit_error(file: str, box_count: int) -> str:
    """Return the error message for a `file` whose `box_count` exceeds `MAX_BOXES_IN_IMAGE`."""
    return f"{file} has {box_count:,} boxes, but an image may have {MAX_BOXES_IN_IMAGE:,}. Cut it into tiles."


def read_file_prefix(file: str | Path, max_bytes: int) -> str:
    """Decode the first `max_bytes` of `file` for format detection. Return "" for a pipe, since reading could block."""
    if not os.path.isfile(file):
        return ""
    with open(file, "rb", buffering=0) as stream:
        return decode_text(stream.read(max_bytes), errors="replace")


def read_label_rows(
    file: str, parse_row: Callable[[str, int], Label | None], annotations: RawAnnotations
) -> list[Label]:
    """Return one label for each valid, non-blank line of `file`.

    Args:
        file: The path of a text label file.
        parse_row: Takes a line and its 1-based number, and returns None for a header. Raises
            `ValueError` with a user-facing message.
        annotations: Its `problems` receive the errors for invalid lines and for an undecodable file.

    Raises:
        UserError: If the file has more than `MAX_BOXES_IN_IMAGE` rows.
    """
    try:
        lines = read_text(file).split("\n")
    except UserError as error:
        annotations.problems.errors.append(str(error))
        return []
    if len(lines) > MAX_BOXES_IN_IMAGE:
        row_count = sum(1 for line in lines if line.strip())
        if row_count > MAX_BOXES_IN_IMAGE:
            raise UserError(format_box_limit_error(file, row_count))
    labels = []
    for line_number, row in enumerate(map(str.strip, lines), 1):
        # A spreadsheet saves an empty row as a sequence of separators.
        if not row.strip(",;"):
            continue
        try:
            if label := parse_row(row, line_number):
                labels.append(label)
        except ValueError as error:
            annotations.problems.errors.append(f"{file}, line {line_number}: {error}")
    return labels


def parse_numbers(tokens: Sequence[str]) -> list[float]:
    """Convert `tokens` to finite floats. Raise `ValueError` with a user-facing message that quotes an invalid one."""
    try:
        # Fast path. The loop below finds the token to report.
        values = list(map(float, tokens))
        if math.isfinite(sum(values)):
            return values
    except ValueError:
        pass
    values = []
    for token in tokens:
        try:
            values.append(float(token))
        except ValueError:
            values.append(math.nan)
        if not math.isfinite(values[-1]):
            hint = "Write decimals with a point, and spaces between numbers" if "," in token else "Fix the label"
            raise ValueError(f"{token.strip()[:40]!r} is not a number. {hint}.")
    return values
