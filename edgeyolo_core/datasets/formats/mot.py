"""Reads MOT sequences, each a directory with img1/ and gt/gt.txt, as MOTChallenge and CVAT write them."""

from __future__ import annotations

import configparser
import filecmp
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Iterator, Sequence

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import read_text
from edgeyolo_core.datasets.formats.class_index import ClassIndex
from edgeyolo_core.datasets.formats.file_discovery import find_files, get_stem, resolve_case_insensitive
from edgeyolo_core.datasets.formats.raw_annotations import (
    MAX_LIST_BYTES,
    ImageEntry,
    Label,
    PathCheck,
    RawAnnotations,
    parse_numbers,
    read_file_prefix,
)
from edgeyolo_core.datasets.formats.split_names import infer_split_from_directories
from edgeyolo_core.datasets.formats.video_frames import add_frames, sort_naturally
from edgeyolo_core.model_file.class_name_files import read_class_names

_ROW_PATTERN = re.compile(r'^[ \t"]*\d[\d.eE+]*(?:[ \t,;"]+[-+\d.eE]+){5}', re.MULTILINE)
_SEPARATOR_PATTERN = re.compile(r"\s*[,;]\s*|\s+")
# MOT17 has each sequence three times, once for each detector whose output it includes.
_DETECTOR_COPY_PATTERN = re.compile("(.+)-(?:DPM|FRCNN|SDP)")
_DEFAULT_CLASS = "person"
_PEDESTRIAN_IDS = (-1, 1)
# Car, bicycle, motorbike and three types of occluder. MOTChallenge's other classes resemble or contain people.
_BACKGROUND_IDS = (3, 4, 5, 9, 10, 11)
_MIN_COLUMN_COUNT = 6
# MOT15 has world coordinates instead of the class and the visibility.
_MOT15_COLUMN_COUNT = 10


def find_annotation_files(directory: Path) -> list[str]:
    """Return the gt.txt files under `directory` that have MOT rows."""
    files = [file for file in find_files(directory, ["gt.txt"]) if os.path.basename(file).lower() == "gt.txt"]
    return files if any(_ROW_PATTERN.search(read_file_prefix(file, 1024)) for file in files) else []


def read_annotations(directory: Path, files: Sequence[str], check_path: PathCheck) -> RawAnnotations:
    """Read the gt.txt `files` of the dataset in `directory`, calling `check_path` on each file before it is read.

    Raises:
        UserError: A file is not text, a seqinfo.ini or labels.txt is invalid, or a sequence has no images.
    """
    annotations = RawAnnotations("MOT", (), (), has_amodal_boxes=True)
    class_index = ClassIndex()
    first_files: dict[str, str] = {}
    splits_by_file = {file: infer_split_from_directories(file, directory) for file in files}
    # A sequence that has copies in train and in another split must not be trained on.
    for file in sorted(files, key=lambda file: splits_by_file[file] == "train"):
        check_path(file)
        parent = Path(file).parent
        sequence_directory = parent.parent if parent.name.lower() == "gt" else parent
        images, size_wh = _find_images(sequence_directory, check_path)
        name_match = _DETECTOR_COPY_PATTERN.fullmatch(sequence_directory.name)
        first_file = first_files.setdefault(name_match[1], file) if name_match else file
        if first_file != file and filecmp.cmp(first_file, file, shallow=False):
            annotations.omitted_images.update(images)
            annotations.problems.warnings.append(f"{file} is a copy of {first_file}, so its sequence is used once.")
            continue
        class_index.source = file
        class_list = resolve_case_insensitive(f"{parent}/labels.txt")
        check_path(class_list)
        if has_class_list := os.path.exists(class_list):
            class_ids = [class_index[name] for name in read_class_names(Path(class_list))]
            labels_by_frame = _read_exported_labels(file, class_ids, annotations.problems.errors)
        else:
            labels_by_frame = _read_challenge_labels(file, class_index[_DEFAULT_CLASS], annotations.problems.errors)
        # CVAT numbers the frames as their files are numbered, which may be from 0.
        images_by_frame = _number_images(images, may_start_at_zero=has_class_list or 0 in labels_by_frame)
        if missing_frames := sorted(labels_by_frame.keys() - images_by_frame.keys()):
            annotations.problems.errors.append(
                f"{file} labels {len(missing_frames)} frame(s) without an image in {os.path.dirname(images[0])}, such "
                f"as frame {missing_frames[0]:g}. Restore the images, or remove these rows."
            )
        entries = {
            frame: ImageEntry(image, file, labels_by_frame.get(frame, []), size_wh)
            for frame, image in images_by_frame.items()
        }
        last_frame = int(max(labels_by_frame, default=-1))
        add_frames(entries, last_frame, splits_by_file[file], annotations)
    class_index.store_classes(annotations, sort=False)
    return annotations


def _find_images(sequence_directory: Path, check_path: PathCheck) -> tuple[list[str], tuple[float, float]]:
    """Return the sequence's images, and the size that its seqinfo.ini declares, or zeros."""
    info_file = resolve_case_insensitive(f"{sequence_directory}/seqinfo.ini")
    check_path(info_file)
    parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=(";", "#"))
    try:
        if os.path.exists(info_file):
            parser.read_file(map(str.strip, read_text(info_file).split("\n")), "seqinfo.ini")
        info = {key: value.strip('"') for section in parser.values() for key, value in section.items()}
        width, height = parse_numbers([info.get(key) or "0" for key in ("imwidth", "imheight")])
    except (configparser.Error, ValueError) as error:
        raise UserError(f"{info_file} is invalid: {' '.join(str(error).split())}") from error
    name = (info.get("imdir") or "img1").replace("\\", "/")
    for candidate in (name, "images", "."):
        image_directory = resolve_case_insensitive(os.path.normpath(sequence_directory / candidate))
        if images := find_files(Path(image_directory), recursive=False):
            return images, (width, height)
    raise UserError(
        f"The MOT sequence {sequence_directory} has no images in {name}. Put its frames there, as 000001.jpg and so "
        'on. In CVAT, export with "Save images".'
    )


def _number_images(images: Sequence[str], may_start_at_zero: bool) -> dict[int, str]:
    """Key `images` by the numbers that are their stems or, if these are not frame numbers, by 1-based position."""
    stems = list(map(get_stem, images))
    by_number = {int(stem): image for stem, image in zip(stems, images) if stem.isdecimal()}
    if by_number and (may_start_at_zero or 0 not in by_number):
        return dict(sorted(by_number.items()))
    if by_number:
        return {number + 1: image for number, image in sorted(by_number.items())}
    return dict(enumerate(sort_naturally(images), 1))


def _iterate_rows(file: str, errors: list[str]) -> Iterator[tuple[int, list[float]]]:
    """Yield the line number and the values of each valid row of `file`, and append the others to `errors`."""
    for line_number, line in enumerate(read_text(file, MAX_LIST_BYTES).split("\n"), 1):
        try:
            values = parse_numbers(line.split(","))
        except ValueError:
            # Some tools separate by spaces, and a spreadsheet saves rows with quotes, semicolons or tabs.
            row = line.replace('"', "").strip().rstrip(",; \t")
            try:
                values = parse_numbers(row.split(";") if ";" in row else _SEPARATOR_PATTERN.split(row)) if row else []
            except ValueError as error:
                errors.append(f"{file}, line {line_number}: {error}")
                continue
        if _MIN_COLUMN_COUNT <= len(values) <= _MOT15_COLUMN_COUNT:
            yield line_number, values
        elif values:
            errors.append(
                f"{file}, line {line_number}: {len(values)} values, but a MOT row has {_MIN_COLUMN_COUNT} to "
                f"{_MOT15_COLUMN_COUNT}: frame, id, left, top, width, height and so on. Fix the label."
            )


def _read_challenge_labels(file: str, class_id: int, errors: list[str]) -> dict[float, list[Label]]:
    """Read MOTChallenge's rows by frame: coordinates are 1-based, and only pedestrians are objects, of `class_id`."""
    rows = list(_iterate_rows(file, errors))
    # A converter without visibility data may fill that column with zeros.
    has_visibility = any(len(values) == 9 and values[8] > 0 for _, values in rows)
    labels_by_frame: dict[float, list[Label]] = defaultdict(list)
    for line_number, values in rows:
        labels = labels_by_frame[values[0]]
        column_count = len(values)
        is_ignored = column_count > 6 and values[6] == 0
        if 7 < column_count < _MOT15_COLUMN_COUNT and values[7] not in _PEDESTRIAN_IDS:
            if not is_ignored:
                errors.append(
                    f"{file}, line {line_number}: class {values[7]:g}, but only class 1, {_DEFAULT_CLASS}, is defined. "
                    "Add a labels.txt beside it, with one class name on each line."
                )
            if values[7] in _BACKGROUND_IDS:
                continue
        is_hidden = has_visibility and column_count == 9 and values[8] == 0
        left, top = values[2] - 1, values[3] - 1
        xyxy = (left, top, left + values[4], top + values[5])
        labels.append(Label(class_id, xyxy, line_number, is_ignored or is_hidden))
    return labels_by_frame


def _read_exported_labels(file: str, class_ids: Sequence[int], errors: list[str]) -> dict[float, list[Label]]:
    """Read CVAT's rows by frame: coordinates are 0-based, and the class is a 1-based index into `class_ids`."""
    ids_by_number: dict[float, int] = dict(enumerate(class_ids, 1))
    labels_by_frame: dict[float, list[Label]] = defaultdict(list)
    for line_number, values in _iterate_rows(file, errors):
        class_number = values[7] if 7 < len(values) < _MOT15_COLUMN_COUNT else -1
        class_id = class_ids[0] if class_number == -1 and len(class_ids) == 1 else ids_by_number.get(class_number)
        if class_id is None:
            errors.append(
                f"{file}, line {line_number}: class {class_number:g}, but labels.txt names {len(class_ids)} classes "
                f"(1 to {len(class_ids)}). Fix the label or add the class."
            )
            continue
        frame, _, left, top, width, height = values[:6]
        is_ignored = len(values) > 6 and values[6] == 0
        labels_by_frame[frame].append(Label(class_id, (left, top, left + width, top + height), line_number, is_ignored))
    return labels_by_frame
