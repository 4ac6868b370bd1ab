"""`Mask`: one camera's excluded regions, from any of their formats, scaled to its frames."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Sequence, Union

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.common.yaml_io import parse_yaml
from edgeyolo_core.imaging.image_files import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from edgeyolo_core.imaging.letterbox import compute_resized_wh
from edgeyolo_core.inference.masking.mask_images import find_excluded_pixels, read_mask_image
from edgeyolo_core.inference.masking.polygons import Polygons, convert_nested_lists, parse_polygons, read_polygon_file
from edgeyolo_core.structures.frame_mask import FrameMask

log = logging.getLogger(__name__)

# A cell is 3 pixels of a 4K frame, which is less than the error of a box.
_MAX_GRID_WH = (1280, 1280)
# 848x480 and 1920x1088 pass as 16:9.
_ASPECT_RATIO_TOLERANCE = 0.01
# A vertex may be outside the frame by this fraction of its size.
_VERTEX_TOLERANCE = 0.05
_MAX_EXCLUDED_FRACTION = 0.999
_MAX_CACHED_SIZES = 8
_COORDINATES = re.compile(r"\s*(\d+\s*[xX\u00d7]\s*\d+\s*:|[\[(]|[-+.\d]+\s*([,;\s]|$))")


class MaskSizeError(BadFrame):
    """A mask does not fit a frame's size."""


class Mask:
    """The regions that one camera excludes. Create it with `load_mask`.

    Args:
        name: The subject of messages, such as "mask body.png".
        regions: Polygons, or a uint8 image in which 255 is excluded.

    Raises:
        UserError: `regions` has an image size, and excludes all or none of that image.
    """

    def __init__(self, name: str, regions: Polygons | np.ndarray) -> None:
        self._name = name
        self._regions = regions
        self._image_wh = regions.image_wh if isinstance(regions, Polygons) else (regions.shape[1], regions.shape[0])
        self._frame_masks: dict[tuple[int, int], FrameMask] = {}
        self._has_logged_fraction = False
        if self._image_wh:
            self.scale_to_frame(self._image_wh)
        elif isinstance(regions, Polygons) and regions.is_normalized:
            self.scale_to_frame(_MAX_GRID_WH)

    def scale_to_frame(self, frame_wh: tuple[int, int]) -> FrameMask:
        """Return the cached mask for frames of `frame_wh`. Raise `MaskSizeError` if it was made for another camera."""
        frame_mask = self._frame_masks.get(frame_wh)
        if frame_mask is None:
            self._check_frame_size(frame_wh)
            is_excluded = self._rasterize(frame_wh) > 127
            self._check_fraction(np.count_nonzero(is_excluded) / is_excluded.size)
            if len(self._frame_masks) >= _MAX_CACHED_SIZES:
                self._frame_masks.clear()
            frame_mask = self._frame_masks[frame_wh] = FrameMask.from_grid(is_excluded, frame_wh)
        return frame_mask

    def _check_frame_size(self, frame_wh: tuple[int, int]) -> None:
        width, height = frame_wh
        if self._image_wh:
            mask_width, mask_height = self._image_wh
            if abs(mask_width * height / (mask_height * width) - 1) > _ASPECT_RATIO_TOLERANCE:
                raise MaskSizeError(
                    f"{self._name} is {mask_width}x{mask_height}, but the frame is {width}x{height}, which has another "
                    f"aspect ratio ({width / height:.2f}, not {mask_width / mask_height:.2f}). Draw the mask on a "
                    "frame of this camera."
                )
        elif isinstance(self._regions, Polygons) and not self._regions.is_normalized:
            points = np.concatenate(self._regions.convert_to_pixels(frame_wh))
            if len(outside := points[(points / frame_wh > 1 + _VERTEX_TOLERANCE).any(1)]):
                raise MaskSizeError(
                    f"{self._name} has the vertex {outside[0, 0]:g},{outside[0, 1]:g}, outside the frame of "
                    f"{width}x{height}. Start it with the size that it was drawn at, as in 1920x1080: before the "
                    "coordinates."
                )

    def _rasterize(self, frame_wh: tuple[int, int]) -> np.ndarray:
        grid_wh = min(frame_wh, compute_resized_wh(frame_wh, _MAX_GRID_WH))
        if isinstance(self._regions, Polygons):
            return self._regions.rasterize(frame_wh, grid_wh)
        return cv2.resize(self._regions, grid_wh)

    def _check_fraction(self, fraction: float) -> None:
        """Raise `MaskSizeError` if the excluded `fraction` is all or nothing. Otherwise log it, the first time."""
        if isinstance(self._regions, Polygons):
            rule = "The inside of each polygon is excluded."
        else:
            rule = "Black is excluded, and white or transparent is kept."
        if not 0 < fraction <= _MAX_EXCLUDED_FRACTION:
            raise MaskSizeError(f"{self._name} excludes {'the entire frame' if fraction else 'nothing'}. {rule}")
        if not self._has_logged_fraction:
            self._has_logged_fraction = True
            level = logging.WARNING if round(fraction, 2) > 0.5 else logging.INFO
            log.log(level, "%s excludes %.1f%% of the frame. %s", self._name, 100 * fraction, rule)


MaskSource = Union[str, "os.PathLike[str]", np.ndarray, Sequence[Any], Mask, None]


def load_mask(source: MaskSource, name: str = "mask") -> Mask | None:
    """Return the mask that `source` describes, or None if it is None or "".

    Args:
        source: The path of an image or a polygon file; coordinates as text or nested lists; or an image array.
        name: The start of each message about the mask.

    Raises:
        UserError: `source` is unreadable or invalid, or excludes everything or nothing.
    """
    if source is None or isinstance(source, Mask):
        return source
    if isinstance(source, (str, os.PathLike)):
        return _load_text(os.fspath(source), name) if source else None
    # The other arrays hold vertices, or rectangles such as `Detections.xyxy`.
    if (
        isinstance(source, np.ndarray)
        and source.size
        and source.ndim > 1
        and source.shape[1] > 4
        and source.shape[-1] != 2
    ):
        return Mask(name, find_excluded_pixels(source, name))
    if not isinstance(source, (list, tuple, np.ndarray)):
        raise UserError(f"{name} is {source!r:.40}, but must be a path, polygons or an image array.")
    return Mask(name, Polygons(convert_nested_lists(source, name)))


def load_camera_masks(value: str | Sequence[Any], cameras: Sequence[str]) -> list[Mask | None]:
    """Return the mask of each of `cameras`, which are their names, from the `value` of the `mask` parameter.

    A list of strings has an item for each camera, which is "" or "none" if it has no mask. Any other value applies to
    all cameras.

    Raises:
        UserError: The list has another length, or a mask is invalid.
    """
    items = value
    # A launch argument is always text.
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(UserError):
            items = parse_yaml(value, "mask")
    if isinstance(items, str) or not all(isinstance(item, str) and not _is_number(item) for item in items):
        return [load_mask(value)] * len(cameras)
    sources = [None if item.strip().lower() == "none" else item for item in items]
    if len(sources) < 2:
        return [load_mask(sources[0] if sources else None)] * len(cameras)
    if len(sources) != len(cameras):
        raise UserError(
            f"mask has {len(sources)} items, but there are {len(cameras)} camera(s). Give one for each camera, with "
            '"none" for no mask. Separate the polygons of one camera with semicolons.'
        )
    return [load_mask(source, f"{camera}'s mask") for source, camera in zip(sources, cameras)]


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+.\deE]+\s*", text))


def _load_text(text: str, name: str) -> Mask:
    # `os.path.isfile` accepts a text that is too long for a file name.
    if _COORDINATES.match(text) and not os.path.isfile(text):
        name = f"{name} {text[:60] + '...' * (len(text) > 60)!r}"
        return Mask(name, parse_polygons(text, name))
    path = expand_user_path(text)
    name = f"{name} {path}"
    try:
        return Mask(name, _read_file(path, name))
    except OSError as error:
        raise UserError(f"The mask {path.absolute()} cannot be read: {error.strerror}.") from error


def _read_file(path: Path, name: str) -> Polygons | np.ndarray:
    if path.suffix.lower() in (*IMAGE_SUFFIXES, *UNSUPPORTED_IMAGE_SUFFIXES):
        return find_excluded_pixels(read_mask_image(path), name)
    return read_polygon_file(path)
