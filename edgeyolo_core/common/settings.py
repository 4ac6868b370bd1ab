"""Settings as frozen dataclasses whose fields each declare a default, a constraint and a description."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any, Callable

from edgeyolo_core.common.errors import UserError

MAX_INPUT_SIDE = 8192
MAX_CLASSES = 10_000
DEFAULT_STRIDE = 32
# The AP points that INT8 quantization may lose.
DEFAULT_MAX_AP_LOSS = 1.0


@dataclass(frozen=True)
class Constraint:
    """The valid values of a setting.

    Attributes:
        description: A noun phrase that completes "must be ...".
        accepts: The predicate that is true for a valid value.
        normalize: The conversion of a valid value to the field's type.
    """

    description: str
    accepts: Callable[[Any], bool]
    normalize: Callable[[Any], Any] = lambda value: value

    def validate(self, name: str, value: Any) -> Any:
        """Return the normalized `value`, or raise `UserError` if it is invalid for the setting `name`."""
        if not self.accepts(value):
            raise UserError(f"{name} is {value!r}, but must be {self.description}.")
        return self.normalize(value)


def require_number(low: float, high: float) -> Constraint:
    """Return a constraint for a real number from `low` to `high` inclusive. It rejects booleans."""

    def is_valid(value: Any) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high

    return Constraint(f"a number from {low:g} to {high:g}", is_valid, float)


def require_integer(low: int, high: int) -> Constraint:
    """Return a constraint for an integer from `low` to `high` inclusive. It accepts a float such as 5.0."""

    def is_valid(value: Any) -> bool:
        return require_number(low, high).accepts(value) and value == int(value)

    return Constraint(f"an integer from {low} to {high}", is_valid, int)


def require_choice(*choices: str) -> Constraint:
    """Return a constraint for a string that is one of `choices`."""
    return Constraint(f"one of {', '.join(choices)}", lambda value: isinstance(value, str) and value in choices)


def check_stride(size_wh: tuple[int, int], stride: int) -> None:
    """Raise `UserError`, with the next valid size, unless both sides of `size_wh` are multiples of `stride`."""
    if any(side % stride for side in size_wh):
        width, height = (math.ceil(side / stride) * stride for side in size_wh)
        raise UserError(
            f"The input size is {size_wh[0]}x{size_wh[1]}, but its sides must be multiples of {stride}. "
            f"Try {width}x{height}."
        )


def parse_size(text: str) -> tuple[int, int] | None:
    """Return (width, height) from `text` such as "640x384", or None if it is malformed or out of range."""
    match = re.fullmatch(r"\s*(\d{1,5})\s*[xX\u00d7]\s*(\d{1,5})\s*", text)
    if match and all(0 < int(side) <= MAX_INPUT_SIDE for side in match.groups()):
        return int(match[1]), int(match[2])
    return None


def _normalize_names(value: Any) -> tuple[str, ...]:
    # ROS cannot infer the type of an empty list, so users write [""]. YAML parses the names 1 and 2 as integers.
    items = [value] if isinstance(value, (str, Integral)) else value
    return tuple(str(item) for item in items if item != "")


BOOLEAN = Constraint("true or false", lambda value: isinstance(value, bool))
STRING = Constraint(
    "a string", lambda value: isinstance(value, (str, int, PurePath)) and not isinstance(value, bool), str
)
NAME_LIST = Constraint(
    "a list of class names",
    lambda value: isinstance(value, Integral) or hasattr(value, "__iter__"),
    _normalize_names,
)
SIZE_OR_AUTO = Constraint(
    f"auto or WIDTHxHEIGHT, such as 640x384, with sides up to {MAX_INPUT_SIDE}",
    lambda value: isinstance(value, str) and (value == "auto" or parse_size(value) is not None),
)


def define_setting(default: Any, constraint: Constraint, description: str) -> Any:
    """Return a `Settings` field with the value `default`.

    Its metadata has `constraint` as "rule", and `description` for `--help` and ROS.
    """
    return field(default=default, metadata={"rule": constraint, "description": description})


@dataclass(frozen=True)
class Settings:
    """Base class of a settings group. Construction normalizes each field, and raises `UserError` for an invalid one."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = setting.metadata["rule"].validate(setting.name, getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Return the names of the settings, in declaration order."""
        return [setting.name for setting in fields(cls)]
