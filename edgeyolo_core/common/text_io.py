"""Size-limited reading of text files, and normalization of the names in them."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from pathlib import Path

from edgeyolo_core.common.errors import UserError

MAX_TEXT_BYTES = 16_000_000
MAX_NAME_LENGTH = 500

CONTROL_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f]")
# NUL and lone surrogates, which a ROS string cannot hold.
INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")


def read_bytes(path: str | Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return the content of `path`. Raise `UserError` if it exceeds `max_bytes`."""
    with open(path, "rb") as stream:
        # A pipe or a device reports size 0, and may be endless.
        size = os.fstat(stream.fileno()).st_size
        content = b"" if size > max_bytes else stream.read(size or max_bytes + 1)
    if max(size, len(content)) > max_bytes:
        raise UserError(
            f"{path} is over {max_bytes // 10**6:,} MB, the limit for this file type. Check that it is the right file."
        )
    return content


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32 `content`, without its byte-order mark and with LF line endings.

    `errors` is the codec's error handler. With the default, invalid bytes raise `UnicodeDecodeError`.
    """
    text = content.decode(json.detect_encoding(content), errors)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text(path: str | Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of `path`, as `decode_text` decodes it.

    Raises:
        UserError: The file exceeds `max_bytes`, is not Unicode, or contains a NUL or a second byte-order mark.
    """
    try:
        text = decode_text(read_bytes(path, max_bytes))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} contains NUL characters, so it is binary or corrupt. Save it as UTF-8 text.")
    # It is invisible, and would become part of a class name, path or key.
    if (index := text.find("\n\ufeff")) >= 0:
        line_number = text.count("\n", 0, index) + 2
        raise UserError(
            f"{path}, line {line_number}: it starts with a byte-order mark (U+FEFF), as in concatenated files. "
            "Remove that character."
        )
    return text


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """Return the stripped, non-blank lines of `path`. Raise `UserError` as `read_text` does for `max_bytes`."""
    return [line for line in map(str.strip, read_text(path, max_bytes).split("\n")) if line]


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC. macOS stores file names decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", name)


def normalize_name(text: str) -> str:
    """Return `text` stripped and in NFC, with each run of whitespace collapsed to one space."""
    return normalize_unicode(" ".join(text.split()))


def escape_control_characters(text: str) -> str:
    """Replace the control characters in `text` with escape sequences, so that a terminal does not interpret them."""
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
