"""Parses one XML file of "CVAT for images 1.1" or "CVAT for video 1.1", without opening its images."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Sequence
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.formats.class_index import ClassIndex
from edgeyolo_core.datasets.formats.raw_annotations import Label, parse_numbers
from edgeyolo_core.datasets.formats.rotated_boxes import parse_rotation_degrees, rotate_box
from edgeyolo_core.datasets.formats.shapes import convert_ellipse, convert_polygon
from edgeyolo_core.datasets.formats.voc import check_doctype

_UNBOXED_TAGS = ("points", "polyline", "skeleton")
_IGNORE_ATTRIBUTES = ("iscrowd", "is_crowd", "ignore", "ignored")
_CUBOID_KEYS = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]
_POINT_PATTERN = re.compile("[^,;]+,[^,;]+(?:;[^,;]+,[^,;]+)*")


class UnboxedElement(NamedTuple):
    """The class name, first point (empty if unknown) and line number of a point, polyline or skeleton."""

    class_name: str
    point: Sequence[float]
    line_number: int


@dataclass
class Container:
    """An `image` or `track` element."""

    attributes: dict[str, str]
    line_number: int
    labels: list[Label] = field(default_factory=list)
    group_ids: dict[int, object] = field(default_factory=dict)
    """The group of each grouped label of an image, by its index."""
    frames: list[tuple[int, bool]] = field(default_factory=list)
    """For each label of a track: its frame number, and whether it is `outside`, which ends the object."""
    unboxed: list[tuple[int, UnboxedElement]] = field(default_factory=list)
    """The visible shapes without a box, each with its frame number in a track."""


def _parse_points(text: str) -> list[float]:
    if not _POINT_PATTERN.fullmatch(text):
        raise ValueError(f"points is {text[:40]!r}, but must have the form x,y;x,y. Fix the label.")
    return parse_numbers(text.replace(";", ",").split(","))


def _convert_box(attributes: dict[str, str]) -> tuple[Sequence[float], bytes]:
    xyxy = parse_numbers((attributes["xtl"], attributes["ytl"], attributes["xbr"], attributes["ybr"]))
    return rotate_box(xyxy, parse_rotation_degrees(attributes["rotation"])) if "rotation" in attributes else (xyxy, b"")


def _convert_ellipse(attributes: dict[str, str]) -> tuple[Sequence[float], bytes]:
    center_x, center_y, radius_x, radius_y = parse_numbers([attributes[key] for key in ("cx", "cy", "rx", "ry")])
    degrees = parse_rotation_degrees(attributes.get("rotation", 0))
    return convert_ellipse(center_x, center_y, radius_x, radius_y, degrees)


def _convert_mask(attributes: dict[str, str]) -> tuple[Sequence[float], bytes]:
    # CVAT crops a mask to its object.
    left, top, width, height = parse_numbers([attributes[key] for key in ("left", "top", "width", "height")])
    return (left, top, left + width, top + height), b""


_CONVERTERS: dict[str, Callable[[dict[str, str]], tuple[Sequence[float], bytes]]] = {
    "box": _convert_box,
    "polygon": lambda attributes: convert_polygon(_parse_points(attributes["points"])),
    "ellipse": _convert_ellipse,
    "mask": _convert_mask,
    "cuboid": lambda attributes: (convert_polygon(parse_numbers([attributes[key] for key in _CUBOID_KEYS]))[0], b""),
}


class CvatDocument:
    """The content of the XML `file`, which the constructor parses as a stream, since it holds a whole dataset.

    Class names are added to `class_index`, and a message for each invalid shape to `errors`.

    Attributes:
        meta: The `meta` element, which describes the tasks and their labels.
        images: The `image` elements.
        tracks: The `track` elements.

    Raises:
        UserError: The XML is malformed or defines entities, or a class name is invalid.
    """

    def __init__(self, file: str, class_index: ClassIndex, errors: list[str]) -> None:
        self.file = class_index.source = file
        self.meta = Element("meta")
        self.images: list[Container] = []
        self.tracks: list[Container] = []
        self._class_index = class_index
        self._errors = errors
        self._container = Container({}, 0)
        self._is_track = False
        self._is_last_shape_boxed = False
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartDoctypeDeclHandler = check_doctype
        self._set_handlers(self._start_element)
        try:
            with open(file, "rb") as stream:
                while chunk := stream.read(1 << 20):
                    self._parser.Parse(chunk, False)
            self._parser.Parse(b"", True)
        except expat.ExpatError as error:
            reason = expat.ErrorString(error.code)
            raise UserError(f"{file}, line {error.lineno}: {reason}. Export it again, as UTF-8.") from error
        except (ValueError, LookupError) as error:
            raise UserError(f"{file}: {error}") from error

    def _set_handlers(self, start: Any, end: Any = None, text: Any = None) -> None:
        # Only `meta` and a few attributes need the last two, which would triple the number of callbacks.
        self._parser.StartElementHandler = start
        self._parser.EndElementHandler = end
        self._parser.CharacterDataHandler = text

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag in _CONVERTERS or tag in _UNBOXED_TAGS:
            try:
                self._add_shape(tag, attributes)
            except (KeyError, ValueError) as error:
                problem = f"the {tag} has no attribute {error}. Fix the label." if type(error) is KeyError else error
                self._errors.append(f"{self.file}, line {self._parser.CurrentLineNumber}: {problem}")
        elif tag == "attribute":
            if self._is_last_shape_boxed and attributes.get("name") in _IGNORE_ATTRIBUTES:
                self._set_handlers(self._start_element, self._end_ignore_attribute, self._read_ignore_attribute)
        else:
            self._is_last_shape_boxed = False
            if tag in ("image", "track"):
                self._is_track = tag == "track"
                self._container = Container(attributes, self._parser.CurrentLineNumber)
                (self.tracks if self._is_track else self.images).append(self._container)
            elif tag == "meta":
                self._start_meta()

    def _add_shape(self, tag: str, attributes: dict[str, str]) -> None:
        container = self._container
        line_number = self._parser.CurrentLineNumber
        self._is_last_shape_boxed = False
        frame, is_outside = 0, False
        if not self._is_track:
            name = attributes["label"]
        elif tag == "points" and "frame" not in attributes:
            # A keypoint of the preceding skeleton.
            return
        else:
            name = container.attributes["label"]
            frame, is_outside = _parse_frame_number(attributes["frame"]), attributes.get("outside") == "1"
        if tag in _UNBOXED_TAGS:
            point = [] if tag == "skeleton" else _parse_points(attributes["points"])[:2]
            if not is_outside:
                container.unboxed.append((frame, UnboxedElement(name, point, line_number)))
            return
        if not name:
            raise ValueError(f"the {tag} has an empty label. Assign one, or remove it.")
        xyxy, polygon = _CONVERTERS[tag](attributes)
        if self._is_track:
            container.frames.append((frame, is_outside))
        elif "group_id" in attributes and attributes["group_id"] != "0":
            container.group_ids[len(container.labels)] = attributes["group_id"]
        container.labels.append(Label(self._class_index[name], xyxy, line_number, False, 0.0, polygon))
        self._is_last_shape_boxed = True

    def _read_ignore_attribute(self, text: str) -> None:
        if self._is_last_shape_boxed and text.strip().lower() in ("true", "1"):
            self._container.labels[-1] = self._container.labels[-1]._replace(ignored=True)

    def _end_ignore_attribute(self, _tag: str) -> None:
        self._set_handlers(self._start_element)

    def _start_meta(self) -> None:
        builder = TreeBuilder()
        meta = builder.start("meta", {})

        def end_element(tag: str) -> None:
            if builder.end(tag) is meta:
                self.meta = meta
                self._declare_classes()
                self._set_handlers(self._start_element)

        self._set_handlers(builder.start, end_element, builder.data)

    def _declare_classes(self) -> None:
        """Add the labels that can have a box to the class index, in their declared order."""
        for label in self.meta.iterfind(".//labels/label"):
            name = (label.findtext("name") or "").strip()
            if name and label.findtext("type") not in (*_UNBOXED_TAGS, "tag"):
                self._class_index.declare_class(name)


def _parse_frame_number(text: str) -> int:
    try:
        return int(text)
    except ValueError as error:
        raise ValueError(f"frame is {text[:40]!r}, but must be an integer. Fix the label.") from error
