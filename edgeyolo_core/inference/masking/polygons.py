"""Masks that are polygons: typed coordinates, nested lists and LabelMe files."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import parse_size
from edgeyolo_core.common.text_io import read_text
from edgeyolo_core.common.yaml_io import parse_yaml

# LabelMe embeds the image.
_MAX_FILE_BYTES = 100_000_000
# Above 1, since a normalized vertex may be slightly outside the frame.
_MAX_NORMALIZED_COORDINATE = 2
_MAX_COORDINATE = 100_000
_CIRCLE_VERTEX_COUNT = 64
_SUBPIXEL_BITS = 2
# A spreadsheet's error value, such as #REF!, replaces a coordinate, so it does not start a comment.
_COMMENT = r"#(?!(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!|NAME\?|N/A).*"
_SYNTAX_HINT = "Write a polygon as x1,y1,x2,y2,x3,y3,... and a rectangle as left,top,right,bottom."


class Polygons(NamedTuple):
    """Regions to exclude.

    Attributes:
        vertices: The (n, 2) x and y of each polygon.
        image_wh: The size of the image that the coordinates refer to, or None if they refer to each frame.
    """

    vertices: list[np.ndarray]
    image_wh: tuple[int, int] | None = None

    @property
    def is_normalized(self) -> bool:
        """Whether all coordinates are fractions of the frame's width and height."""
        return not self.image_wh and all(map(_is_normalized, self.vertices))

    def convert_to_pixels(self, size_wh: tuple[int, int]) -> list[np.ndarray]:
        """Return the polygons in pixels of a frame of `size_wh`."""
        if self.image_wh:
            return [points * size_wh / self.image_wh for points in self.vertices]
        return [points * size_wh if _is_normalized(points) else points for points in self.vertices]

    def rasterize(self, frame_wh: tuple[int, int], grid_wh: tuple[int, int]) -> np.ndarray:
        """Return a uint8 grid of `grid_wh` that spans a frame of `frame_wh`, and is 255 inside the polygons."""
        grid = np.zeros(grid_wh[::-1], np.uint8)
        # One at a time, since `fillPoly` leaves the overlap of two polygons empty.
        for points in self.convert_to_pixels(frame_wh):
            cells = np.rint((points * grid_wh / frame_wh - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
            cv2.fillPoly(grid, [cells], (255,), shift=_SUBPIXEL_BITS)
        return grid


def read_polygon_file(path: Path) -> Polygons:
    """Read `path`, a LabelMe file or a text file in the syntax of `parse_polygons`. Raise `UserError` if invalid."""
    text = read_text(path, _MAX_FILE_BYTES)
    return _parse_labelme(text, str(path)) if text.lstrip().startswith("{") else parse_polygons(text, str(path))


def parse_polygons(text: str, name: str) -> Polygons:
    """Parse `text`, which is nested lists, or has a polygon or a vertex in each line or between semicolons.

    It may start with the image size, as in "1280x720:". A comment starts with #, and quotes are ignored.

    Raises:
        UserError: `text` is invalid. The message starts with `name`.
    """
    text = re.sub(f"{_COMMENT}|[\"']", "", text).strip()
    size_text, _, remainder = text.partition(":")
    image_wh = parse_size(size_text)
    text = remainder.strip() if image_wh else text
    if text.startswith(("[", "(")):
        items = parse_yaml("[" + text.translate(str.maketrans("();", "[],")) + "]", name)
    else:
        items = [numbers for line in re.split("[;\n]", text) if (numbers := line.replace(",", " ").split())]
    vertices = convert_nested_lists(items, name)
    if image_wh:
        vertices = Polygons(vertices).convert_to_pixels(image_wh)
    return Polygons(vertices, image_wh)


def convert_nested_lists(items: Any, name: str) -> list[np.ndarray]:
    """Return the polygons in `items`: a flat list of coordinates, a list of vertices, or a list of any of these.

    Raises:
        UserError: `items` has no polygon, or an invalid one. The message starts with `name`.
    """
    if not len(items):
        raise UserError(f"{name} has no polygon. {_SYNTAX_HINT}")
    if not all(map(_is_list, items)):
        return [_create_polygon(items, name)]
    if all(len(item) == 2 and not any(map(_is_list, item)) for item in items):
        return [_create_polygon([value for vertex in items for value in vertex], name)]
    return [polygon for item in items for polygon in convert_nested_lists(item, name)]


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple, np.ndarray))


def _is_normalized(points: np.ndarray) -> bool:
    return bool(points.max() < _MAX_NORMALIZED_COORDINATE)


def _parse_coordinate(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(float(value)) <= _MAX_COORDINATE:
            return float(value)
    raise UserError(f"{name} has {value!r:.40}, which is not a coordinate. {_SYNTAX_HINT}")


def _create_polygon(values: Any, name: str) -> np.ndarray:
    coordinates = [_parse_coordinate(value, name) for value in values]
    if len(coordinates) % 2 or len(coordinates) < 4:
        raise UserError(f"{name} has a polygon of {len(coordinates)} number(s). {_SYNTAX_HINT}")
    points = np.reshape(coordinates, (-1, 2))
    # Decimal commas give such a sliver, since every x is then 0 or 1.
    if np.ptp(points, axis=0).min() <= (0 if _is_normalized(points) else 1):
        raise UserError(f"{name} has a polygon without a width or a height. Write decimals with a point, as in 0.5.")
    if len(points) > 2:
        return points
    if (points[1] <= points[0]).any():
        raise UserError(
            f"{name} has the rectangle {','.join(f'{value:g}' for value in coordinates)}, but it must be "
            "left,top,right,bottom, not a width and a height."
        )
    return _create_rectangle(points)


def _create_rectangle(points: np.ndarray) -> np.ndarray:
    (left, top), (right, bottom) = points.min(0), points.max(0)
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def _parse_labelme(text: str, name: str) -> Polygons:
    try:
        document = json.loads(text)
        image_wh = int(document["imageWidth"]), int(document["imageHeight"])
        vertices = [_convert_labelme_shape(shape, name) for shape in document["shapes"]]
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: it is not valid JSON: {error.msg}.") from error
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise UserError(
            f"{name} is not a LabelMe file, which has imageWidth, imageHeight, and shapes with points."
        ) from error
    if not vertices or min(image_wh) < 1:
        raise UserError(f"{name} has no shapes, or no image size. Draw the regions to exclude in LabelMe.")
    return Polygons(vertices, image_wh)


def _convert_labelme_shape(shape: dict[str, Any], name: str) -> np.ndarray:
    shape_type = shape.get("shape_type") or "polygon"
    points = np.array([[_parse_coordinate(x, name), _parse_coordinate(y, name)] for x, y in shape["points"]])
    if shape_type == "rectangle":
        return _create_rectangle(points)
    if shape_type == "circle":
        center, rim = points
        angles = np.linspace(0, 2 * np.pi, _CIRCLE_VERTEX_COUNT, endpoint=False)
        return center + np.linalg.norm(rim - center) * np.column_stack([np.cos(angles), np.sin(angles)])
    if shape_type in ("polygon", "oriented_rectangle") and len(points) > 2:
        return points
    raise UserError(
        f"{name}: the shape {shape.get('label')!r} is a {shape_type} of {len(points)} point(s). Draw it as a polygon, "
        "a rectangle or a circle."
    )
