"""Keeps `source` out of rcl's argument parser, which prints the arguments that it rejects or logs at debug level."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, Sequence

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.yaml_io import parse_yaml

_SOURCE_RULE = re.compile(r"((?:[\w*]+:)?source):=(.*)", re.DOTALL)


def replace_source_arguments(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return `argv` without credentials, and the value of each placeholder that stands for a `source` in it.

    A placeholder keeps the argument's precedence over parameter files. A URL in any other argument is a mistake, such
    as a misspelled name or a missing `-p`, and is redacted.
    """
    arguments = []
    values: dict[str, Any] = {}
    for previous, argument in zip(["", *argv], argv):
        if previous in ("-p", "--param") and (rule := _SOURCE_RULE.fullmatch(argument)):
            placeholder = f"source_argument_{len(values)}"
            values[placeholder] = _parse_source(rule[2])
            arguments.append(f"{rule[1]}:={placeholder}")
        else:
            arguments.append(redact_credentials(argument) if ":/" in argument else argument)
    return arguments, values


def _parse_source(text: str) -> Any:
    """Parse a list or a quoted string as YAML. Return other text unchanged, since YAML would cut a pipeline at " #"."""
    if text.startswith(("[", "'", '"')):
        with suppress(UserError):
            value = parse_yaml(text, "source")
            if all(isinstance(item, str) for item in value) and not isinstance(value, dict):
                return value or ""
    return text
