"""Reads COCO JSON annotation files, usually one per split."""

from __future__ import annotations

import os
import re
from operator import countOf
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import rapidjson

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import (
    INVALID_CHARACTER,
    MAX_NAME_LENGTH,
    escape_control_characters,
    normalize_name,
    read_text,
)
from edgeyolo_core.datasets.dataset import ANY_CLASS
from edgeyolo_core.datasets.formats.coco_annotations import (
    IGNORED_INDEX,
    MISSING_FIELDS_MESSAGE,
    CvatMask,
    InvalidAnnotation,
    parse_annotation,
    parse_integer,
)
from edgeyolo_core.datasets.formats.coco_images import resolve_image_paths
from edgeyolo_core.datasets.formats.file_discovery import find_files, list_subdirectories
from edgeyolo_core.datasets.formats.raw_annotations import (
    ImageEntry,
    Label,
    PathCheck,
    RawAnnotations,
    read_file_prefix,
)
from edgeyolo_core.datasets.formats.split_names import infer_split, infer_split_from_file_name, parse_split_name
from edgeyolo_core.datasets.frame_names import UNLABELED_KEY
from edgeyolo_core.model_file.class_name_files import check_class_count, validate_class_names

MAX_JSON_BYTES = 16_000_000_000
_PREFIX_BYTES = 1 << 16
_LIST_KEY_PATTERN = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_MAX_DESCRIPTION_LENGTH = 2000
# The official COCO download has these files next to its detection annotations.
_NON_DETECTION_PREFIXES = ("captions_", "person_keypoints_", "image_info_")


class _CocoFile(NamedTuple):
    path: Path
    images: list[Any]
    records: list[Any]
    """The elements of `annotations`, as `parse_annotation` returns them."""
    names_by_id: dict[int, str]
    model_labeling: str


def find_annotation_files(directory: Path) -> list[Path]:
    """Return the sorted COCO files in `directory` and its immediate subdirectories."""
    directories = (directory, *list_subdirectories(directory))
    files = (file for parent in directories for file in find_files(parent, [".json"], recursive=False))
    return sorted(map(Path, filter(is_coco_file, files)))


def is_coco_file(file: str | Path) -> bool:
    """Return whether the first 64 KiB of `file` contain one of COCO's top-level lists."""
    prefix = read_file_prefix(file, _PREFIX_BYTES)
    keys = _LIST_KEY_PATTERN.findall(prefix)
    # In a larger file, another list may fill the prefix before `images` starts.
    return "images" in keys or (bool(keys) and os.path.getsize(file) >= _PREFIX_BYTES)


def read_directory_annotations(files: Sequence[Path], check_path: PathCheck) -> RawAnnotations:
    """Call `read_annotations` on `files`, skipping caption, keypoint and image info files if there are others.

    `check_path` and the exceptions are those of `read_annotations`.
    """
    detection_files = [file for file in files if not file.name.startswith(_NON_DETECTION_PREFIXES)] or files
    annotations = read_annotations(detection_files, check_path)
    annotations.problems.warnings += [f"{file} is not used." for file in files if file not in detection_files]
    return annotations


def read_annotations(files: Sequence[Path], check_path: PathCheck) -> RawAnnotations:
    """Read the COCO `files`, merging their categories by name.

    `check_path` is applied to candidate images while the image directory is being determined.

    Raises:
        UserError: If a file is not valid JSON, has an invalid structure, or its image directory is missing or
            ambiguous.
    """
    coco_files = [_load_coco_file(file) for file in files]
    ids_by_name = _merge_categories(coco_files)
    classes = tuple(sorted(ids_by_name, key=ids_by_name.__getitem__))
    class_ids_by_name = {name: class_id for class_id, name in enumerate(classes)}
    category_ids = tuple(ids_by_name[name] for name in classes)
    annotations = RawAnnotations("COCO", classes, category_ids, location_label="annotation")
    annotations.model_labeling = "; ".join(filter(None, dict.fromkeys(file.model_labeling for file in coco_files)))
    for file, images, records, names_by_id, _ in coco_files:
        file_split = infer_split_from_file_name(file) or infer_split(file.parent.name)
        entries = _create_entries(file, images, file_split, annotations, check_path)
        class_ids = {category_id: class_ids_by_name[name] for category_id, name in names_by_id.items()}
        _add_labels(file, records, entries, class_ids, annotations)
        _warn_about_crowd_flags(file, records, annotations)
        _exclude_unlabeled_images(file, images, entries, annotations)
        annotations.category_ids_by_file[str(file)] = {name: category_id for category_id, name in names_by_id.items()}
        # `edgeyolo dataset --coco` writes a `split` field for each image.
        splits_by_id = {
            str(image.get("id")): parse_split_name(str(image["split"]))
            for image in images
            if isinstance(image, dict) and "split" in image
        }
        for image_id, entry in entries.items():
            annotations.splits.setdefault(splits_by_id.get(image_id) or file_split, []).append(entry)
    return annotations


def _merge_categories(coco_files: Sequence[_CocoFile]) -> dict[str, int]:
    """Return a unique category id for each class name: its first id, or a new one if another class has that."""
    ids_by_name: dict[str, int] = {}
    used_ids: set[int] = set()
    for coco_file in coco_files:
        for category_id, name in sorted(coco_file.names_by_id.items()):
            if name not in ids_by_name:
                ids_by_name[name] = max(used_ids) + 1 if category_id in used_ids else category_id
                used_ids.add(ids_by_name[name])
        check_class_count(len(ids_by_name), coco_file.path)
    return ids_by_name


def parse_json_file(file: str | Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse `file`, passing each object through `object_hook`. Raise `UserError` with the location if it is invalid."""
    text = read_text(file, MAX_JSON_BYTES)
    try:
        # A large file consists mainly of numbers, which the standard library's parser converts slowly.
        return rapidjson.loads(text, object_hook=object_hook, number_mode=rapidjson.NM_NATIVE | rapidjson.NM_NAN)
    except RecursionError as error:
        # Unlike a syntax error, this carries no offset on Python 3.14.
        raise UserError(f"{file}: its JSON exceeds the maximum nesting depth. Export it again.") from error
    except rapidjson.JSONDecodeError as error:
        location, _, reason = str(error).partition(": ")
        byte_offset = int(location.split()[-1])
        lines = text.encode()[:byte_offset].decode(errors="ignore").split("\n")
        raise UserError(f"{file}, line {len(lines)}, column {len(lines[-1]) + 1}: {reason} Export it again.") from error


def _load_coco_file(file: Path) -> _CocoFile:
    content = parse_json_file(file, parse_annotation)
    for key in ("images", "categories"):
        if not (isinstance(content, dict) and isinstance(content.get(key), list)):
            raise UserError(f"{file} is not a COCO dataset: it has no list of {key}.")
    records = content.get("annotations") or []
    if not isinstance(records, list):
        raise UserError(f"{file} is not a COCO dataset: annotations is not a list.")
    try:
        categories = content["categories"]
        if not all(isinstance(category["name"], (str, int, float)) for category in categories):
            raise TypeError
        names = validate_class_names([str(category["name"]) for category in categories], file)
        names_by_id = {parse_integer(category["id"]): name for category, name in zip(categories, names)}
        referenced_ids = {record[1] for record in records if isinstance(record, tuple)}
        supercategories = {
            normalize_name(str(category.get("supercategory"))) for category in categories if category["id"] != 0
        }
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file}: every category needs an integer id and a name.") from error
    if len(names_by_id) < len(categories):
        raise UserError(f"{file}: two categories have the same id. Give each a unique id.")
    # Roboflow exports the project as category 0, an unreferenced supercategory of the real classes.
    if 0 in names_by_id and 0 not in referenced_ids and names_by_id[0] in supercategories:
        del names_by_id[0]
    return _CocoFile(file, content["images"], records, names_by_id, _get_model_labeling(content.get("info")))


def _get_model_labeling(info: Any) -> str:
    """Return the `description` in a file's `info` if it says that a model made the labels, and otherwise ""."""
    description = str(info.get("description")) if isinstance(info, dict) else ""
    if "model-labelled" not in description.lower():
        return ""
    return escape_control_characters(INVALID_CHARACTER.sub("?", description[:_MAX_DESCRIPTION_LENGTH]))


def _create_entries(
    file: Path, images: list[Any], split: str, annotations: RawAnnotations, check_path: PathCheck
) -> dict[str, ImageEntry]:
    """Return an entry without labels for each valid element of `images`, keyed by its id as a string."""
    errors = annotations.problems.errors
    fields_by_id = {}
    verbatim_names = {}
    for position, image in enumerate(images, 1):
        try:
            size_wh = float(image.get("width") or 0), float(image.get("height") or 0)
            file_name = image["file_name"].replace("\\", "/")
            key = str(image["id"])
            if not isinstance(image["id"], (str, int, float)) or len(key) > MAX_NAME_LENGTH:
                raise TypeError
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            errors.append(f"{file}, image number {position}: it needs an id, a file_name and a size.")
            continue
        if key in fields_by_id:
            errors.append(f"{file}: two images have the id {key}. Give each a unique id.")
        fields_by_id[key] = (file_name, size_wh, image["id"])
        verbatim_names[key] = image["file_name"]
    file_names = [file_name for file_name, _, _ in fields_by_id.values()]
    paths = resolve_image_paths(file, file_names, split, check_path) if file_names else []
    annotations.listed_images[file] = dict(zip(paths, verbatim_names.values()))
    label_file = str(file)
    return {
        key: ImageEntry(path, label_file, [], size_wh, image_id)
        for path, (key, (_, size_wh, image_id)) in zip(paths, fields_by_id.items())
    }


def _add_labels(
    file: Path,
    records: list[Any],
    entries: dict[str, ImageEntry],
    class_ids: dict[int, int],
    annotations: RawAnnotations,
) -> None:
    """Append each valid record to its image's entry and report the others. `class_ids` is keyed by category id."""
    for position, record in enumerate(records, 1):
        if isinstance(record, tuple):
            image_id, category_id, xyxy, annotation_id, ignored, area, polygon = record
            entry = entries.get(str(image_id))
            class_id = class_ids.get(category_id)
            if entry is None:
                problem = f"its image_id, {image_id}, is not among the images. Add the image or remove the label."
            elif class_id is None:
                problem = f"its category_id, {category_id}, is not among the categories. Fix it or add the class."
            else:
                location = f"number {position}" if annotation_id is None else annotation_id
                entry.labels.append(Label(class_id, xyxy, location, ignored, area, polygon))
                continue
        elif isinstance(record, InvalidAnnotation):
            annotation_id = record.annotation_id
            problem = record.problem
        else:
            annotation_id = record.get("id") if isinstance(record, dict) else None
            problem = MISSING_FIELDS_MESSAGE
        location = f"number {position}" if annotation_id is None else annotation_id
        annotations.problems.errors.append(f"{file}, annotation {location}: {problem}")


def _exclude_unlabeled_images(
    file: Path, images: list[Any], entries: dict[str, ImageEntry], annotations: RawAnnotations
) -> None:
    """Keep the frames of `label none` that still have no annotation from being used as background."""
    flagged_ids = {str(image.get("id")) for image in images if isinstance(image, dict) and image.get(UNLABELED_KEY)}
    unlabeled_ids = [image_id for image_id in flagged_ids.intersection(entries) if not entries[image_id].labels]
    if not unlabeled_ids:
        return
    annotations.problems.warnings.append(
        f"{file}: {len(unlabeled_ids)} image(s) from `label none` have no boxes yet, and are not used. Label them, or "
        f'remove "{UNLABELED_KEY}" from those that show no object.'
    )
    if len(unlabeled_ids) < len(entries):
        annotations.omitted_images.update(entries.pop(image_id).image for image_id in unlabeled_ids)
        return
    # A dataset needs images, so each becomes one ignored region.
    for entry in entries.values():
        entry.labels.append(Label(ANY_CLASS, (0, 0, *(entry.declared_wh or (0, 0))), UNLABELED_KEY, ignored=True))


def _warn_about_crowd_flags(file: Path, records: list[Any], annotations: RawAnnotations) -> None:
    """Report how `iscrowd: 1` was interpreted, since tools disagree on whether it marks a crowd or any mask."""
    if mask_count := countOf(map(type, records), CvatMask):
        annotations.problems.warnings.append(
            f"{file}: {mask_count} CVAT mask(s) with iscrowd: 1 are read as objects. To keep a real crowd as an "
            "ignored region, give it a checkbox attribute named iscrowd."
        )
    elif records and all(isinstance(record, tuple) and record[IGNORED_INDEX] for record in records):
        annotations.problems.warnings.append(
            f"{file}: every annotation has iscrowd: 1 or ignore: 1, so all are ignored regions. If they are single "
            "objects, set these to 0."
        )
