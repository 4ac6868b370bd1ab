"""Reads Pascal VOC, which has one XML file per image."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, NamedTuple, Sequence
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import normalize_unicode, read_bytes
from edgeyolo_core.datasets.formats.file_discovery import find_files, get_stem, resolve_case_insensitive
from edgeyolo_core.datasets.formats.raw_annotations import (
    LABEL_DIRECTORY_NAMES,
    MAX_BOXES_IN_IMAGE,
    ImageEntry,
    Label,
    PathCheck,
    RawAnnotations,
    format_box_limit_error,
    parse_numbers,
    read_file_prefix,
)
from edgeyolo_core.datasets.formats.rotated_boxes import parse_rotation_degrees, rotate_box
from edgeyolo_core.datasets.formats.voc_splits import assign_splits
from edgeyolo_core.model_file.class_name_files import check_class_count, validate_class_name

MAX_XML_DEPTH = 50
# 2 pi, with a margin for rounding.
_MAX_RADIANS = 6.3
_IMAGE_DIRECTORY_NAMES = ("JPEGImages", "images", "img")


class _Document(NamedTuple):
    file: str
    image_name: str
    declared_wh: tuple[float, float] | None
    objects: list[tuple[str, Sequence[float], bytes, int]]
    """Class name, xyxy, packed polygon and line number."""


def find_annotation_files(directory: Path) -> list[str]:
    """Return all XML files under `directory` if any of them is a VOC annotation, else an empty list."""
    files = find_files(directory, [".xml"])
    return files if any(map(_is_voc_file, files)) else []


def read_annotations(directory: Path, files: Sequence[str], check_path: PathCheck) -> RawAnnotations:
    """Read the XML `files` of the dataset in `directory`, calling `check_path` on each XML file and image list.

    Raises:
        UserError: If a class name is invalid, or a class count or box count exceeds its limit.
    """
    for file in files:
        check_path(file)
    annotations = RawAnnotations("Pascal VOC", (), ())
    errors = annotations.problems.errors
    documents = [document for file in files if (document := _read_document(file, annotations))]
    annotations.classes = tuple(sorted({name for document in documents for name, *_ in document.objects}))
    check_class_count(len(annotations.classes), directory)
    class_ids = {name: class_id for class_id, name in enumerate(annotations.classes)}
    annotations.category_ids = tuple(range(1, len(annotations.classes) + 1))
    images_by_directory = {
        parent: _index_images_by_stem(parent) for parent in {os.path.dirname(file) for file in files}
    }
    entries: dict[str, ImageEntry] = {}
    for file, image_name, declared_wh, objects in documents:
        image = _find_image(file, image_name, images_by_directory[os.path.dirname(file)])
        if image is None:
            errors.append(f"{file} has no image with a matching name. Restore it, or remove the labels.")
        elif image in entries:
            errors.append(f"{file} and {entries[image].label_file} both label {image}. Remove one.")
        else:
            labels = [Label(class_ids[name], xyxy, line, polygon=polygon) for name, xyxy, polygon, line in objects]
            entries[image] = ImageEntry(image, file, labels, declared_wh)
    xml_stems = set(map(get_stem, files))
    images = {image for by_stem in images_by_directory.values() for matches in by_stem.values() for image in matches}
    unlabeled_images = sorted(image for image in images - entries.keys() if get_stem(image) not in xml_stems)
    entries.update((image, ImageEntry(image, "", [])) for image in unlabeled_images)
    assign_splits(directory, entries, annotations, check_path)
    return annotations


def check_doctype(_name: str, *definitions: Any) -> None:
    """Raise `ValueError` with a user-facing message if a DOCTYPE has `definitions`. This is an expat handler."""
    # Entities can reference another file or expand without bound. No labeling tool writes them.
    if any(definitions):
        raise ValueError("its DOCTYPE has entities or other definitions, which are not supported. Remove it.")


def _is_voc_file(file: str) -> bool:
    prefix = read_file_prefix(file, 4096)
    return "<annotation>" in prefix or "<annotation " in prefix


def _parse_xml(file: str) -> Element:
    """Parse `file`, with a `line` attribute on each object. Raise `ValueError` with a user-facing message."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    depth = 0

    def start_element(tag: str, _attributes: object) -> None:
        nonlocal depth
        depth += 1
        if depth > MAX_XML_DEPTH:
            raise ValueError(f"it is nested over {MAX_XML_DEPTH} levels deep. Fix the XML.")
        builder.start(tag, {"line": str(parser.CurrentLineNumber)} if tag == "object" else {})

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    parser.StartElementHandler = start_element
    parser.EndElementHandler = end_element
    parser.CharacterDataHandler = builder.data
    parser.StartDoctypeDeclHandler = check_doctype
    parser.buffer_text = True
    parser.Parse(read_bytes(Path(file)), True)
    return builder.close()


def _read_document(file: str, annotations: RawAnnotations) -> _Document | None:
    """Return the valid objects of `file`, or None if it is unusable. Report each problem in `annotations`."""
    errors = annotations.problems.errors
    try:
        root = _parse_xml(file)
        size_texts = [root.findtext(f"size/{dimension}") for dimension in ("width", "height")]
        width, height = parse_numbers([(text or "").strip() or "0" for text in size_texts])
    except expat.ExpatError as error:
        errors.append(f"{file}, line {error.lineno}: {expat.ErrorString(error.code)}. Fix the XML, as UTF-8.")
        return None
    except (ValueError, LookupError) as error:
        errors.append(f"{file}: {error}")
        return None
    except UserError as error:
        errors.append(str(error))
        return None
    if root.tag != "annotation":
        annotations.problems.warnings.append(f"{file} is not a VOC annotation, and is not used.")
        return None
    # Only direct children of the root: a person's <part> elements have boxes too, but are not objects.
    elements = root.findall("object")
    if len(elements) > MAX_BOXES_IN_IMAGE:
        raise UserError(format_box_limit_error(file, len(elements)))
    objects = []
    for element in elements:
        name = (element.findtext("name") or "").strip()
        line = int(element.attrib["line"])
        try:
            if not name:
                raise ValueError("an object needs a name.")
            objects.append((validate_class_name(name, f"{file}, line {line}"), *_parse_box(element), line))
        except ValueError as error:
            errors.append(f"{file}, line {line}: {error}")
    image_name = (root.findtext("filename") or "").strip().replace("\\", "/").rpartition("/")[2]
    return _Document(file, normalize_unicode(image_name), (width, height), objects)


def _parse_box(element: Element) -> tuple[Sequence[float], bytes]:
    """Return an object's xyxy and, if it is rotated, its polygon. Raise `ValueError` with a user-facing message."""
    # roLabelImg's element. If there is a bndbox too, that already encloses it.
    if element.find("bndbox") is None and element.find("robndbox") is not None:
        x, y, width, height, angle = _parse_fields(element, "robndbox", ("cx", "cy", "w", "h", "angle"))
        if abs(angle) > _MAX_RADIANS:
            raise ValueError(f"the robndbox angle is {angle:g}, but must be in radians. Convert it from degrees.")
        return rotate_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle))
    xyxy = _parse_fields(element, "bndbox", ("xmin", "ymin", "xmax", "ymax"))
    for attribute in element.iterfind("attributes/attribute"):
        if (attribute.findtext("name") or "").strip() == "rotation":
            return rotate_box(xyxy, parse_rotation_degrees((attribute.findtext("value") or "").strip() or 0))
    return xyxy, b""


def _parse_fields(element: Element, tag: str, field_names: Sequence[str]) -> list[float]:
    box = element.find(tag)
    texts = [] if box is None else [box.findtext(name) or "" for name in field_names]
    if not (texts and all(texts)):
        raise ValueError(f"an object needs a {tag} with {', '.join(field_names)}.")
    return parse_numbers(texts)


def _find_image(xml_file: str, image_name: str, images_by_stem: dict[str, list[str]]) -> str | None:
    # The XML file's stem takes precedence, because <filename> is often outdated after a rename.
    matches = images_by_stem.get(get_stem(xml_file)) or images_by_stem.get(get_stem(image_name), [])
    exact_matches = [path for path in matches if normalize_unicode(path).lower().endswith(f"/{image_name.lower()}")]
    return next(iter(exact_matches or matches), None)


def _index_images_by_stem(xml_directory: str) -> dict[str, list[str]]:
    """Index the images in `xml_directory` or, if it has none, in the corresponding image directory."""
    components = Path(xml_directory).parts
    candidates = [Path(xml_directory)] + [
        Path(*components[:index], name, *components[index + 1 :])
        for index in reversed(range(len(components)))
        if components[index].lower() in LABEL_DIRECTORY_NAMES
        for name in (*_IMAGE_DIRECTORY_NAMES, "")
    ]
    images_by_stem: dict[str, list[str]] = {}
    for directory in candidates:
        for image in find_files(Path(resolve_case_insensitive(str(directory))), recursive=False):
            images_by_stem.setdefault(get_stem(image), []).append(image)
        if images_by_stem:
            break
    return images_by_stem
