"""Reports the images and label files that a reader skipped, so that none is dropped silently."""

from __future__ import annotations

import os
from pathlib import Path

from edgeyolo_core.datasets.formats.file_discovery import find_files, get_stem
from edgeyolo_core.datasets.formats.raw_annotations import RawAnnotations

_LABEL_SUFFIXES = (".txt", ".xml", ".json")


def report_unused_files(annotations: RawAnnotations, dataset_path: Path) -> None:
    """Add unlabeled images, unread label files and unreferenced images to `annotations.problems`.

    Unreferenced images are reported only if `dataset_path` is a directory: a file explicitly selects its images.
    """
    entries = list(annotations.iterate_entries())
    warnings = annotations.problems.warnings
    unlabeled_images = [entry.image for entry in entries if not entry.label_file]
    if unlabeled_images:
        root = str(dataset_path if dataset_path.is_dir() else dataset_path.parent)
        _check_unread_label_files(unlabeled_images, root, {entry.label_file for entry in entries}, annotations)
        warnings.append(f"Images without a label file are used as background: {_summarize_files(unlabeled_images)}.")
    if dataset_path.is_dir():
        listed_images = annotations.omitted_images.union(entry.image for entry in entries)
        unused_images = sorted(set(find_files(dataset_path)) - listed_images)
        if unused_images:
            warnings.append(
                f"Images that no label file or image list references are not used: {_summarize_files(unused_images)}."
            )


def _summarize_files(files: list[str]) -> str:
    return f"{files[0]} and {len(files) - 1} more" if len(files) > 1 else files[0]


def _check_unread_label_files(images: list[str], root: str, read_files: set[str], annotations: RawAnnotations) -> None:
    """Report each of `images` that has a nearby, unread label file: its objects would be trained as background."""
    unread_by_directory: dict[str, dict[str, str]] = {}
    for image in filter(os.path.exists, images):
        image_directory = os.path.dirname(image)
        search_directory = image_directory if image_directory == root else os.path.dirname(image_directory)
        if search_directory not in unread_by_directory:
            unread_by_directory[search_directory] = {
                get_stem(file): file
                for file in find_files(Path(search_directory), _LABEL_SUFFIXES)
                if file not in read_files and os.path.isfile(file) and os.path.getsize(file)
            }
        if label_file := unread_by_directory[search_directory].get(get_stem(image)):
            annotations.problems.errors.append(
                f"{image} has no {annotations.format} label file, but {label_file} may contain its labels. Convert "
                "that file or move it to the label directory, or add a label file without objects for the image."
            )
