"""Reads CVAT's own XML export of a job, a task or a project."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Sequence

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.formats.class_index import ClassIndex
from edgeyolo_core.datasets.formats.coco_images import resolve_image_paths
from edgeyolo_core.datasets.formats.cvat_tracks import add_subset_tracks
from edgeyolo_core.datasets.formats.cvat_xml import Container, CvatDocument
from edgeyolo_core.datasets.formats.file_discovery import find_files, fold_name, resolve_case_insensitive
from edgeyolo_core.datasets.formats.raw_annotations import (
    ImageEntry,
    PathCheck,
    RawAnnotations,
    parse_numbers,
    read_file_prefix,
)
from edgeyolo_core.datasets.formats.shapes import UnboxedShape, merge_groups, resolve_unboxed_shapes
from edgeyolo_core.datasets.formats.split_names import (
    infer_split_from_directories,
    infer_split_from_file_name,
    parse_split_name,
)

_ROOT_PATTERN = re.compile(r"<annotations(?:\s[^<>]*)?>.*?<(?:version|meta|image|track)\b", re.DOTALL)


def find_annotation_files(directory: Path) -> list[str]:
    """Return the CVAT XML files under `directory`."""
    return list(filter(is_cvat_file, find_files(directory, [".xml"])))


def is_cvat_file(file: str | Path) -> bool:
    """Return whether `file` starts with CVAT's root element."""
    return bool(_ROOT_PATTERN.search(read_file_prefix(file, 4096)))


def read_annotations(directory: Path, files: Sequence[str], check_path: PathCheck) -> RawAnnotations:
    """Read the XML `files` of the dataset in `directory`, calling `check_path` on each before it is read.

    Raises:
        UserError: A file is malformed or has an invalid class name, or its images are missing or ambiguous.
    """
    annotations = RawAnnotations("CVAT", (), ())
    class_index = ClassIndex()
    unboxed_shapes: list[UnboxedShape] = []
    for file in files:
        check_path(file)
        document = CvatDocument(file, class_index, annotations.problems.errors)
        tasks = [*document.meta.iter("task"), *document.meta.iter("job")]
        subsets_by_task = {task.findtext("id"): task.findtext("subset") or "" for task in tasks}
        file_split = (
            (len(tasks) == 1 and parse_split_name(tasks[0].findtext("subset") or ""))
            or infer_split_from_file_name(Path(file))
            or infer_split_from_directories(file, directory)
        )
        for subset, images in _group_by_subset(document.images, subsets_by_task).items():
            split = parse_split_name(subset) or file_split
            entries = _create_image_entries(file, subset, split, images, check_path)
            for entry, image in zip(entries, images):
                unboxed_shapes += [UnboxedShape(entry, *shape) for _, shape in image.unboxed]
            annotations.splits.setdefault(split, []).extend(entries)
        for subset, tracks in _group_by_subset(document.tracks, subsets_by_task).items():
            subset_tasks = [task for task in tasks if not subset or (task.findtext("subset") or "default") == subset]
            frame_files = next(filter(None, map(find_files, _list_image_directories(file, subset))), None)
            if not frame_files:
                raise UserError(f'{file} has tracks, but no frames in images/ beside it. Export with "Save images".')
            split = parse_split_name(subset) or file_split
            unboxed_shapes += add_subset_tracks(file, subset_tasks, tracks, frame_files, split, annotations)
    class_index.store_classes(annotations, sort=False)
    resolve_unboxed_shapes(unboxed_shapes, annotations)
    return annotations


def _group_by_subset(
    containers: Sequence[Container], subsets_by_task: dict[str | None, str]
) -> dict[str, list[Container]]:
    """Group the images or tracks of a project by their subset. Those of a task or job have the subset ""."""
    groups: dict[str, list[Container]] = {}
    for container in containers:
        subset = container.attributes.get("subset", "")
        if not subset and (task_id := container.attributes.get("task_id")):
            subset = subsets_by_task.get(task_id) or "default"
        groups.setdefault(subset, []).append(container)
    return groups


def _list_image_directories(file: str, subset: str) -> list[Path]:
    """Return the directories that may have the images of `subset`. Subsets may use the same image names."""
    parent = os.path.dirname(file)
    # These directories are searched recursively, so a subset must not name one outside the dataset.
    subset = "/".join(name for name in subset.split("/") if name != "..")
    return [Path(resolve_case_insensitive(os.path.normpath(f"{parent}/{name}/{subset}"))) for name in ("images", ".")]


def _create_image_entries(
    file: str, subset: str, split: str, images: Sequence[Container], check_path: PathCheck
) -> list[ImageEntry]:
    names = [image.attributes.get("name", "").replace("\\", "/") for image in images]
    entries = []
    for image, name, path in zip(images, names, _resolve_names(file, subset, split, names, check_path)):
        try:
            if not name:
                raise ValueError("an image needs a name. Export it again.")
            width, height = parse_numbers([image.attributes.get(key) or "0" for key in ("width", "height")])
        except ValueError as error:
            raise UserError(f"{file}, line {image.line_number}: {error}") from error
        if len(image.group_ids) > 1:
            merge_groups(image.labels, image.group_ids)
        entries.append(ImageEntry(path, file, image.labels, (width, height)))
    return entries


def _resolve_names(file: str, subset: str, split: str, names: list[str], check_path: PathCheck) -> list[str]:
    """Return the path of each of the image `names`: in CVAT's own layout, or else as for a COCO file."""
    for directory in _list_image_directories(file, subset):
        start = len(str(directory)) + 1
        files = find_files(directory)
        # The name of a video's frame has no suffix.
        paths = {fold_name(path[start:].rpartition(".")[0]): path for path in files}
        paths.update((fold_name(path[start:]), path) for path in files)
        paths.update((path[start:], path) for path in files)
        matches = [paths.get(name) or paths.get(fold_name(name)) for name in names]
        if any(matches):
            return [path or f"{directory}/{name}" for path, name in zip(matches, names)]
    try:
        return resolve_image_paths(Path(file), names, split, check_path)
    except UserError as error:
        raise UserError(f'{error} CVAT includes them if "Save images" is checked.') from error
