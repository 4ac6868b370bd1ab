"""Reads the COCO dataset that `edgeyolo label --append` extends, in whichever layout a labeling tool exported it."""

from __future__ import annotations

import json
import logging
import os
import re
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.file_lock import acquire_file_lock
from edgeyolo_core.common.text_io import escape_control_characters, read_text
from edgeyolo_core.datasets.class_map import find_spelling_conflicts, format_class_list
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.datasets.formats.coco import MAX_JSON_BYTES
from edgeyolo_core.datasets.formats.file_discovery import find_files
from edgeyolo_core.datasets.formats.split_names import infer_split, infer_split_from_file_name
from edgeyolo_core.datasets.path_policy import PathPolicy
from edgeyolo_core.labeling.recordings import report_progress
from edgeyolo_core.streams.prefetch import prefetch_images
from edgeyolo_core.streams.sources import create_image_source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetLayout:
    """The location of a dataset's files.

    Attributes:
        directory: The root directory.
        annotation_file: The COCO file that lists new images.
        image_directory: The directory for new images.
        file_name_prefix: The text before the base name in a new image's `file_name`.
        classes: The existing classes.
        image_paths: The existing images of all splits, including unlabeled ones.
        splits: The existing splits, as the dataset reader returns them.
    """

    directory: Path
    annotation_file: Path
    image_directory: Path
    file_name_prefix: str = ""
    classes: tuple[str, ...] = ()
    image_paths: tuple[Path, ...] = ()
    splits: dict[str, Split] = field(default_factory=dict)

    @classmethod
    def create_default(cls, directory: Path) -> DatasetLayout:
        """Return the layout that CVAT imports, for a new dataset in `directory`."""
        return cls(directory, directory / "annotations/instances_default.json", directory / "images/default")


@contextmanager
def open_existing_dataset(directory: Path) -> Iterator[DatasetLayout]:
    """Wait until no other process appends to the dataset in `directory`, and yield its layout while it is locked.

    Raises:
        UserError: `directory` is not a valid COCO dataset with one annotation file for training.
    """
    if not directory.is_dir():
        raise UserError(f"--append needs a dataset, but --out {directory} is not a directory. Omit it to create one.")
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        # On a file system without locks, the writer still reads the annotations again just before it replaces them.
        with suppress(OSError):
            if not acquire_file_lock(descriptor):
                log.info("Waiting for another `label --append` on %s to finish.", directory)
                acquire_file_lock(descriptor, blocking=True)
        yield _read_layout(Path(os.path.abspath(directory)))
    finally:
        os.close(descriptor)


def read_coco_content(file: Path) -> dict[str, Any]:
    """Return the COCO `file` with all of its fields. Raise `UserError` if it is not JSON."""
    try:
        return json.loads(read_text(file, MAX_JSON_BYTES))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}. Fix it, and run the command again.") from error


def iterate_existing_images(layout: DatasetLayout, stop: threading.Event) -> Iterator[np.ndarray]:
    """Yield the BGR image of each of `layout.image_paths`. Raise `KeyboardInterrupt` once `stop` is set."""
    if layout.image_paths:
        with closing(prefetch_images(create_image_source("directory", layout.image_paths).iterate_frames())) as frames:
            for frame in report_progress(frames, "Reading the dataset", stop, len(layout.image_paths)):
                yield frame.read_image()


def check_appended_classes(classes: Sequence[str], layout: DatasetLayout, draws_boxes: bool) -> None:
    """Compare the `classes` of new frames with those of `layout`, and warn about a class that only one of them has.

    Raises:
        UserError: A name is another spelling of an existing one, or the new frames get boxes (`draws_boxes`) of no
            existing class.
    """
    new_classes = [name for name in classes if name not in layout.classes]
    missing_classes = [name for name in layout.classes if name not in classes]
    for existing, new in find_spelling_conflicts([layout.classes, classes]):
        raise UserError(
            f"The class {new.name!r} conflicts with {existing.name!r} in {layout.directory}. Use the same name. To add "
            "it as another class, name both."
        )
    if draws_boxes and layout.classes and len(new_classes) == len(classes):
        raise UserError(
            f"The classes conflict: {layout.directory} has {_format_names(layout.classes)}, but the new frames would "
            f"have {_format_names(classes)}. Label at least one of its classes, or use `label none` or another --out. "
            "`edgeyolo export --classes` renames a model's classes."
        )
    if new_classes and layout.image_paths:
        log.warning("The existing images have no boxes of %s. Add them before training.", _format_names(new_classes))
    if missing_classes and draws_boxes:
        log.warning("The new frames get no boxes of %s. Add them before training.", _format_names(missing_classes))


def _format_names(names: Sequence[str]) -> str:
    return format_class_list(list(map(repr, names)))


def _read_layout(directory: Path) -> DatasetLayout:
    # Importing every format's reader would delay runs without --append.
    from edgeyolo_core.datasets.loader import read_dataset

    dataset = read_dataset(directory)
    if dataset.format != "COCO":
        raise UserError(
            f"{directory} is a {dataset.format} dataset, but --append needs COCO. Label into a new directory, and pass "
            "both to `train` with one --data each."
        )
    files = list(dataset.listed_images)
    training_files = [
        file for file in files if (infer_split_from_file_name(file) or infer_split(file.parent.name)) == "train"
    ] or files
    if len(training_files) > 1:
        raise UserError(
            f"--append needs one annotation file, but {directory} has {' and '.join(map(str, training_files))}. "
            "Keep the corrected one, and move any other out of the directory."
        )
    dataset.raise_on_errors()
    (annotation_file,) = training_files
    image_directory = DatasetLayout.create_default(directory).image_directory
    file_name_prefix = ""
    if training_images := dataset.listed_images[annotation_file]:
        last_path, last_file_name = next(reversed(training_images.items()))
        image_directory = Path(last_path).parent
        file_name_prefix = re.sub(r"[^/\\]*$", "", last_file_name)
    if directory not in (image_directory, *image_directory.parents):
        raise UserError(f"--append cannot add images to {image_directory}, outside {directory}. Use a new directory.")
    image_paths = [path for images in dataset.listed_images.values() for path in images]
    # The reader does not check the unlabeled images, which it omits from the splits.
    policy = PathPolicy(directory)
    for path in image_paths:
        policy.check_file(path)
    if unlisted_paths := sorted(set(find_files(image_directory, recursive=False)).difference(image_paths)):
        log.warning(
            "%d image(s), such as %s, are in no annotation file, as after a killed --append or an older export. "
            "They are kept, and used again if their frames are selected.",
            len(unlisted_paths),
            escape_control_characters(unlisted_paths[0]),
        )
    existing_paths = tuple(map(Path, image_paths))
    return DatasetLayout(
        directory, annotation_file, image_directory, file_name_prefix, dataset.classes, existing_paths, dataset.splits
    )
