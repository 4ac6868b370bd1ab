"""A parser of Darknet cfg files, with the same semantics as Darknet's own."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Collection, NamedTuple

from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.text_io import read_text

MAX_CFG_BYTES = 1_000_000
MAX_LAYERS = 2000
# Limits the magnitude of any parsed value, such as filters or size, and the output channels of a layer.
MAX_VALUE = 100_000

UNSUPPORTED_HINT = "docs/importing.md lists the supported layers. `edgeyolo train` can train on the same dataset."

_SECTION_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "local_avg": "local_avgpool"}
_COMMENT = re.compile("[#;].*")


class _Entry(NamedTuple):
    value: str
    line_number: int


@dataclass
class Section:
    """One [section] of a cfg file.

    Its getters raise `UserError` for an invalid value, or for a missing key without a default. They record each key,
    for `reject_unread_keys`.
    """

    path: Path
    line_number: int
    name: str
    entries: dict[str, _Entry] = field(default_factory=dict)
    _read_keys: set[str] = field(default_factory=set)

    def create_error(self, problem: str, key: str = "") -> UserError:
        """Return an error that locates `problem` at the line of `key`, or at the section header if `key` is absent."""
        if entry := self.entries.get(key):
            location = f"line {entry.line_number}: {key:.60}={entry.value:.200} in"
        else:
            location = f"line {self.line_number}:"
        return UserError(f"{self.path}, {location} [{self.name}] {problem}")

    def get_choice(self, key: str, choices: Collection[str], default: str) -> str:
        """Return the value of `key`, or `default` if it is absent. Raise `UserError` unless it is one of `choices`."""
        self._read_keys.add(key)
        value = self.entries[key].value if key in self.entries else default
        if _COMMENT.search(value):
            raise self.create_error("has a comment, so Darknet used a default instead. Set it to that default.", key)
        if value not in choices:
            raise self.create_error(f"is not supported. Supported values: {', '.join(choices)}.", key)
        return value

    def get_floats(self, key: str, default: list[float] | None = None) -> list[float]:
        """Return the comma-separated finite numbers of `key`, or `default` if it is absent.

        Raise `UserError` if the value is invalid, or if `key` is absent and `default` is None.
        """
        self._read_keys.add(key)
        if key not in self.entries:
            if default is None:
                raise self._create_missing_key_error(key)
            return default
        try:
            values = [float(item) for item in _COMMENT.sub("", self.entries[key].value).rstrip(",").split(",")]
        except ValueError:
            values = [math.nan]
        if not all(map(math.isfinite, values)):
            raise self.create_error("must be a finite number, or a comma-separated list of them.", key)
        if max(map(abs, values)) > MAX_VALUE or len(values) > MAX_LAYERS:
            raise self.create_error(f"must have at most {MAX_LAYERS:,} numbers, each up to {MAX_VALUE:,}.", key)
        return values

    def get_float(self, key: str, default: float | None = None) -> float:
        """Return the single number of `key`, or `default` if it is absent.

        Raise `UserError` as `get_floats` does, or if there are several numbers.
        """
        values = self.get_floats(key, None if default is None else [default])
        if len(values) > 1:
            raise self.create_error("must be one number. Use a period as the decimal separator.", key)
        return values[0]

    def get_integers(self, key: str, default: list[float] | None = None) -> list[int]:
        """Return the comma-separated integers of `key`, or `default` if it is absent.

        Raise `UserError` as `get_floats` does, or if a number is not an integer.
        """
        values = self.get_floats(key, default)
        if any(value % 1 for value in values):
            raise self.create_error("must be a list of integers.", key)
        return list(map(int, values))

    def get_integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        """Return the integer of `key`, or `default` if it is absent.

        Raise `UserError` as `get_float` does, or unless the value is an integer of at least `minimum`.
        """
        value = self.get_float(key, default)
        if value % 1 or value < minimum:
            raise self.create_error(f"must be an integer of at least {minimum}.", key)
        return int(value)

    def get_flag(self, key: str) -> bool:
        """Return whether `key` is present and nonzero."""
        return bool(self.get_integer(key, 0, minimum=0))

    def require_values(self, **supported_values: float) -> None:
        """Raise `UserError` if a key of `supported_values` is present with another value."""
        for key, value in supported_values.items():
            if self.get_float(key, value) != value:
                raise self.create_error(f"is not supported, only {key}={value:g}. {UNSUPPORTED_HINT}", key)

    def reject_unread_keys(self, ignored_keys: Collection[str]) -> None:
        """Raise `UserError` for a key that no getter has read and that is not in `ignored_keys`."""
        for key in self.entries:
            if key not in self._read_keys and key not in ignored_keys:
                hint = format_suggestion(key, [*self._read_keys, *ignored_keys]) or f" {UNSUPPORTED_HINT}"
                raise self.create_error(f"is not supported.{hint}", key)

    def _create_missing_key_error(self, key: str) -> UserError:
        for present_key in self.entries:
            if present_key.lower() == key:
                return self.create_error("is ignored by Darknet. Its keys are lowercase.", present_key)
        return self.create_error(f"has no {key}=. Use the cfg that the model was trained with.")


def read_cfg(path: Path) -> tuple[Section, list[Section]]:
    """Return the [net] section and the layer sections of the cfg file at `path`.

    Raises:
        UserError: The file has a syntax error, does not start with [net], or exceeds a size limit.
    """
    sections: list[Section] = []
    for line_number, raw_line in enumerate(read_text(path, MAX_CFG_BYTES).split("\n"), 1):
        line = "".join(raw_line.split())
        uncommented = _COMMENT.sub("", line)
        if not uncommented:
            continue
        key, separator, value = line.partition("=")
        if uncommented.startswith("[") and uncommented.endswith("]"):
            name = uncommented[1:-1]
            sections.append(Section(path, line_number, _SECTION_ALIASES.get(name, name)))
        elif separator and sections:
            # Darknet uses the first value of a duplicate key.
            sections[-1].entries.setdefault(key, _Entry(value, line_number))
        else:
            raise UserError(
                f"{path}, line {line_number}: {raw_line.strip()[:60]!r} is neither a [section] nor a key=value in one. "
                "Start a comment with #."
            )
    if not sections or sections[0].name != "net":
        raise UserError(f"{path} does not start with [net]. Use the cfg that the model was trained with.")
    net, *layers = sections
    if len(layers) > MAX_LAYERS:
        raise UserError(f"{path} has {len(layers):,} layers, but the limit is {MAX_LAYERS:,}. Use a smaller network.")
    return net, layers
