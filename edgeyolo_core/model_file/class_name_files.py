"""Validation of the class names in datasets and class list files."""

from __future__ import annotations

from pathlib import Path
from typing import Collection

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import MAX_CLASSES
from edgeyolo_core.common.text_io import CONTROL_CHARACTER, MAX_NAME_LENGTH, normalize_name, read_lines


def validate_class_name(text: str, source: object) -> str:
    """Return `text` as a normalized class name.

    Raises:
        UserError: It is too long or blank, or has a control character. The message starts with `source`.
    """
    if len(text) > MAX_NAME_LENGTH:
        raise UserError(f"{source}: the class name {text[:40]!r}... is over {MAX_NAME_LENGTH} characters. Shorten it.")
    name = normalize_name(text)
    if not name or CONTROL_CHARACTER.search(name):
        raise UserError(f"{source}: a class is called {text!r}. Give it a name without control characters.")
    return name


def check_class_count(class_count: int, source: object) -> None:
    """Raise `UserError`, naming `source`, if `class_count` exceeds `MAX_CLASSES`."""
    if class_count > MAX_CLASSES:
        raise UserError(
            f"{source} has {class_count:,} classes, but the limit is {MAX_CLASSES:,}. Merge or remove some."
        )


def validate_class_names(texts: Collection[str], source: object) -> tuple[str, ...]:
    """Return `texts` as normalized class names. Raise `UserError`, naming `source`, for too many or an invalid one."""
    check_class_count(len(texts), source)
    return tuple(validate_class_name(text, source) for text in texts)


def read_class_names(path: Path) -> tuple[str, ...]:
    """Return the class names in `path`, one per line. Raise `UserError` if it is YAML, JSON, empty or invalid."""
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        raise UserError(f"{path} is not a plain-text list. Give a text file with one class name on each line.")
    names = validate_class_names(read_lines(path), path)
    if not names:
        raise UserError(f"{path} is empty. It must have one class name on each line.")
    return names
