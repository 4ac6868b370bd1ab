"""Reads a directory of images without labels, as background for the classes of other datasets."""

from __future__ import annotations

import os
from pathlib import Path

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.formats.file_discovery import find_files
from edgeyolo_core.datasets.formats.raw_annotations import ImageEntry, RawAnnotations

FORMAT_NAME = "background images"
_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".csv")
_DOCUMENT_PREFIXES = ("readme", "license", "licence", "credits")


def read_annotations(directory: Path, images: list[str]) -> RawAnnotations:
    """Return the `images` of `directory` as a train split without classes.

    Raises:
        UserError: A file may hold labels in an unsupported format, whose objects would be trained as background.
    """
    label_files = find_files(directory, _LABEL_SUFFIXES)
    # YOLO keeps the labels of images/train in labels/train.
    parent, separator, child = f"{directory}/".rpartition("/images/")
    if separator:
        label_files += find_files(Path(parent, "labels", child), [".txt"])
    for file in label_files:
        is_document = os.path.basename(file).lower().startswith(_DOCUMENT_PREFIXES)
        if not is_document and os.path.isfile(file) and os.path.getsize(file):
            raise UserError(
                f"{directory} is not a dataset in a supported format, and is not used as background because {file} "
                "may contain labels. Pass the directory with all of the dataset's files, or a "
                "directory with only images."
            )
    return RawAnnotations(FORMAT_NAME, (), (), {"train": [ImageEntry(image, "", []) for image in images]})
