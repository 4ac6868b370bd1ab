"""The file names and image fields that `edgeyolo label` writes, and that dataset readers interpret.

Labeling tools discard unknown fields but keep file names, so the name identifies a frame's recording and index.
"""

from __future__ import annotations

import re
from typing import NamedTuple

CONTACT_SHEET_NAME = "contact_sheet.jpg"
UNLABELED_KEY = "unlabeled"
"""True in the COCO record of an image that was only extracted, so that its lack of boxes does not mean background."""
UNNAMED_RECORDING = ""
"""The recording of an image directory whose frames are called STEM_INDEX.jpg, as an earlier `label` named them."""

_MAX_COMPONENT_LENGTH = 100
_FRAME_NAME = re.compile(r"(?:[\w-]+\.)?([\w-]+)_(\d{6,12})\.jpg", re.ASCII)
# A prefix of 8 decimal digits that starts like a year is a date, as in 20240131-drive.
_UPLOAD_PREFIX = re.compile(r"^(?!20\d{6}-)[0-9a-f]{8}(-|__)")


class FrameName(NamedTuple):
    """The name of a recording, and the zero-based index of a frame in it."""

    recording: str
    frame_index: int


def sanitize_name_component(text: str) -> str:
    """Return `text` as a URL-safe part of a file name, without dots. It is empty if no character is safe."""
    return re.sub(r"[^A-Za-z0-9-]+", "_", text).strip("_")[:_MAX_COMPONENT_LENGTH]


def format_frame_name(recording: str, frame_index: int, image_stem: str = "") -> str:
    """Return the file name for frame `frame_index` of `recording`, prefixed by the `image_stem` of an image file."""
    prefix = ".".join(filter(None, [sanitize_name_component(image_stem), recording]))
    return f"{prefix}_{frame_index:06d}.jpg"


def parse_frame_name(file_name: str) -> FrameName | None:
    """Invert `format_frame_name` for the base name `file_name`, or return None if it has another form."""
    match = _FRAME_NAME.fullmatch(strip_upload_prefix(file_name))
    return FrameName(match[1], int(match[2])) if match else None


def strip_upload_prefix(file_name: str) -> str:
    """Return the base name `file_name` without the random hexadecimal prefix that Label Studio adds."""
    return _UPLOAD_PREFIX.sub("", file_name)
