"""Renders class names in any script with Pillow and the system fonts, since OpenCV's font covers only ASCII."""

from __future__ import annotations

import logging
import shutil
import subprocess
import unicodedata
from functools import lru_cache
from importlib.util import find_spec
from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np

from edgeyolo_core.common.text_io import normalize_name

log = logging.getLogger(__name__)

# The first query may have to build fontconfig's cache.
_FONT_QUERY_TIMEOUT_S = 30
_RTL_CLASSES = ("R", "AL")
# Combining marks, and the invisible format characters that control joining and direction.
_SHAPED_CATEGORIES = ("Mn", "Mc", "Me", "Cf")
_reported_packages: set[str] = set()


class GlyphMask(NamedTuple):
    """Rendered text: its uint8 `alpha` of shape (height, width), and the `ascent` in rows above the baseline."""

    alpha: np.ndarray
    ascent: int


class _Font(NamedTuple):
    path: bytes
    face_index: int


@lru_cache(maxsize=4096)
def render_text(name: str, size_px: int) -> GlyphMask | None:
    """Render `name` at a font size of `size_px`, or return None and log the missing Debian packages once."""
    text = normalize_name(name)
    # A single-script font may lack digits and Latin letters. Then each script is matched separately.
    segments = [text] if _match_font(text) else _split_by_script(text)
    runs = [("".join(group), font) for font, group in groupby(segments, _match_font)]
    if packages := _list_missing_packages(text, "".join(run for run, font in runs if not font)):
        if packages not in _reported_packages:
            _reported_packages.add(packages)
            log.warning("Classes such as %r are labeled by class id. Run `apt install %s` and restart.", name, packages)
        return None
    bidi_classes = map(unicodedata.bidirectional, text)
    is_rtl = next((bidi_class for bidi_class in bidi_classes if bidi_class in ("L", *_RTL_CLASSES)), "L") != "L"
    try:
        masks = [_render_run(run, font, size_px, is_rtl) for run, font in runs if font]
    except OSError as error:
        log.warning("The class %r is labeled by class id, since Pillow cannot load its font: %s", name, error)
        return None
    line = np.hstack([np.zeros((3 * size_px, 1), np.uint8), *(masks[::-1] if is_rtl else masks)])
    left, top, width, height = cv2.boundingRect(line)
    return GlyphMask(line[top : top + height, left : left + width].copy(), 2 * size_px - top) if width else None


def format_ascii_fallback(name: str, class_id: int) -> str:
    """Return an ASCII label for `name`. It includes `class_id`, because names may differ only in their accents."""
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return f"{unaccented} ({class_id})" if unaccented.isascii() and unaccented.isprintable() else f"class {class_id}"


@lru_cache(maxsize=4096)
def _match_font(text: str) -> _Font | None:
    """Return fontconfig's best scalable, monochrome font for `text`, or None if it lacks a visible character."""
    code_points = {ord(char) for char in text if unicodedata.category(char) != "Cf"}
    pattern = "sans-serif:scalable=true:color=false:charset=" + " ".join(f"{code:x}" for code in sorted(code_points))
    command = ["fc-match", "--format", r"%{index}\t%{charset}\t%{file}", pattern]
    try:
        output = subprocess.run(command, capture_output=True, timeout=_FONT_QUERY_TIMEOUT_S).stdout
        face_index, charset, path = output.split(b"\t", 2)
        font = _Font(path, int(face_index))
    except (OSError, subprocess.TimeoutExpired, ValueError):
        return None
    # fc-match returns the closest font, even if it covers none of the characters.
    ranges = [[int(bound, 16) for bound in span.split(b"-")] for span in charset.split()]
    return font if all(any(bounds[0] <= code <= bounds[-1] for bounds in ranges) for code in code_points) else None


def _split_by_script(text: str) -> list[str]:
    """Split `text` where the first word of the Unicode character name changes, but never before a mark or joiner."""
    segments: list[str] = []
    previous_script = None
    for char in text:
        script = unicodedata.name(char, "").partition(" ")[0]
        if segments and (script == previous_script or unicodedata.category(char) in _SHAPED_CATEGORIES):
            segments[-1] += char
        else:
            segments.append(char)
            previous_script = script
    return segments


def _list_missing_packages(text: str, text_without_font: str) -> str:
    packages = ["fontconfig"] if text_without_font and not shutil.which("fc-match") else []
    packages += sorted(set(map(_get_font_package, text_without_font)))
    if not find_spec("PIL"):
        packages.append("python3-pil")
    elif any(map(_needs_shaping, text)):
        from PIL import features

        # Without Raqm, letters are unjoined and misordered. The package brings FriBiDi, which Pillow's wheels lack.
        if not features.check("raqm"):
            packages.append("libraqm0")
    return " ".join(packages)


def _get_font_package(char: str) -> str:
    if unicodedata.category(char) == "So":
        return "fonts-symbola"
    return "fonts-noto-cjk" if unicodedata.east_asian_width(char) in ("W", "F", "H") else "fonts-noto-core"


def _needs_shaping(char: str) -> bool:
    return unicodedata.bidirectional(char) in _RTL_CLASSES or unicodedata.category(char) in _SHAPED_CATEGORIES


def _render_run(text: str, font: _Font, size_px: int, is_rtl: bool) -> np.ndarray:
    """Return an alpha mask of height 3 * `size_px`, with the baseline at row 2 * `size_px` and a trailing gap."""
    from PIL import Image, ImageDraw, ImageFont

    face = ImageFont.truetype(font.path, size_px, font.face_index)
    # Pillow 7 and 10 have no text measurement method in common, so measure the rendered mask.
    image = Image.new("L", (face.getmask(text).size[0] + 3 * size_px, 3 * size_px))
    origin = (size_px, 2 * size_px - face.getmetrics()[0])
    ImageDraw.Draw(image).text(origin, text, 255, face, direction="rtl" if is_rtl else None)
    alpha = np.array(image)
    left, _, width, _ = cv2.boundingRect(alpha)
    return alpha[:, left : left + width + size_px // 4]
