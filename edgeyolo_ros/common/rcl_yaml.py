"""ROS parameter files, parsed without ROS to the same values as rcl_yaml_param_parser and rclpy produce.

rcl does not load a YAML document. It consumes libyaml's events, so it accepts repeated keys and several documents,
rejects aliases, and types scalars with strtoll and strtod.
"""

from __future__ import annotations

import math
import posixpath
import re
from pathlib import Path
from typing import Any, Dict, Iterator

import yaml

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.params_format import PARAMETERS_KEY
from edgeyolo_core.common.text_io import read_bytes, read_text
from edgeyolo_core.common.yaml_io import MAX_YAML_BYTES, MAX_YAML_DEPTH

BOOLEANS = {
    spelling: value
    for value, keywords in ((True, "y yes true on"), (False, "n no false off"))
    for keyword in keywords.split()
    for spelling in (keyword, keyword.capitalize(), keyword.upper())
}
# From node name pattern, as the file spells it, to parameter values. In order of first appearance.
Sections = Dict[str, Dict[str, Any]]

_INTEGER_BASES = {r"0[xX][0-9a-fA-F]{1,16}": 16, r"0[0-7]{0,22}": 8, r"[1-9][0-9]{0,18}": 10}
_DECIMAL_FLOAT = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_HEXADECIMAL_FLOAT = r"(?i)[+-]?0x([0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)(p[+-]?[0-9]{1,2})?"
_NON_FINITE_FLOAT = r"(?i:[+-]?(inf|infinity|nan))|\.(nan|NaN|NAN)|[+-]?\.(inf|Inf|INF)"
_SCALAR_TYPES = (bool, int, float, str)


def read_sections(path: Path) -> Sections:
    """Parse the parameter file at `path`. Raise `UserError`, with the line number, for what rcl cannot parse."""
    parser = _SectionParser(path)
    content = read_bytes(path, MAX_YAML_BYTES)
    events = yaml.parse(content, Loader=yaml.CBaseLoader)
    try:
        for event in events:
            parser.consume_event(event, events)
    except (yaml.YAMLError, UserError) as error:
        message = str(error) if isinstance(error, UserError) else _format_syntax_error(path, error)
        if ":\xa0".encode() in content:
            message += " A colon is followed by a no-break space. Replace that with a plain space."
        raise UserError(message) from error
    return parser.sections


def matches_node(pattern: str, node_name: str, distro: str) -> bool:
    """Return whether rclpy of the ROS `distro` applies the section `pattern` to the fully qualified `node_name`."""
    pattern = posixpath.join("/", pattern)
    if distro == "foxy":
        return pattern in ("/**", node_name)
    wildcards = {"*": r"/\w+", "**": r"(/\w+)*"}
    expression = "".join(wildcards.get(part, f"/{re.escape(part)}") for part in pattern.split("/")[1:])
    return bool(re.fullmatch(expression, node_name))


def select_parameters(sections: Sections, node_name: str, distro: str) -> dict[str, Any]:
    """Merge the `sections` that match `node_name`.

    A later section takes precedence, except that the `distro` Foxy applies `/**` first.
    """
    patterns = [pattern for pattern in sections if matches_node(pattern, node_name, distro)]
    if distro == "foxy":
        patterns.sort(key=lambda pattern: "*" not in pattern)
    return {name: value for pattern in patterns for name, value in sections[pattern].items()}


class _SectionParser:
    def __init__(self, path: Path) -> None:
        self.sections: Sections = {}
        self._path = path
        self._pattern = ""
        self._key: str | None = None
        # The key of each open mapping, which is None for a document's root.
        self._node_keys: list[str | None] = []
        # The key of each open mapping from `ros__parameters` inward.
        self._parameter_keys: list[str] = []

    def consume_event(self, event: Any, events: Iterator[Any]) -> None:
        self._validate_event(event, len(self._node_keys) + len(self._parameter_keys))
        if isinstance(event, yaml.MappingStartEvent):
            self._open_mapping(event)
        elif isinstance(event, yaml.MappingEndEvent):
            self._close_mapping()
        elif isinstance(event, yaml.SequenceStartEvent):
            self._assign_parameter(event, self._read_sequence(events))
        elif isinstance(event, yaml.ScalarEvent) and self._key is None:
            self._key = event.value
        elif isinstance(event, yaml.ScalarEvent):
            self._assign_parameter(event, self._read_scalar(event))

    def _pop_key(self) -> str | None:
        key = self._key
        self._key = None
        return key

    def _open_mapping(self, event: Any) -> None:
        key = self._pop_key()
        if self._parameter_keys:
            self._parameter_keys.append(key or "")
        elif key and key.startswith(PARAMETERS_KEY):
            if not self._pattern:
                raise self._create_misplaced_error(event, key)
            self.sections.setdefault(self._pattern, {})
            self._parameter_keys.append(key)
        else:
            self._node_keys.append(key)
            if key:
                is_nested = len(self._node_keys) > 2 and not self._pattern.endswith("/")
                self._pattern += f"/{key}" if is_nested else key

    def _close_mapping(self) -> None:
        self._key = None
        if self._parameter_keys:
            self._parameter_keys.pop()
        else:
            self._node_keys.pop()
            # rcl removes one path component, even if the key had several.
            self._pattern = self._pattern.rpartition("/")[0] if len(self._node_keys) > 1 else ""

    def _assign_parameter(self, event: Any, value: Any) -> None:
        key = self._pop_key()
        if key is None or not self._parameter_keys:
            raise self._create_misplaced_error(event, key or "a list")
        parameters = self.sections[self._pattern]
        name = ".".join([*self._parameter_keys[1:], key])
        if name not in parameters or _get_type_rank(value) <= _get_type_rank(parameters[name]):
            parameters[name] = value

    def _read_scalar(self, event: Any) -> Any:
        if event.style in ("'", '"') or event.tag == "tag:yaml.org,2002:str":
            # rcl copies a C string.
            return event.value.partition("\0")[0]
        if not event.value:
            raise self._create_error(event, f"{self._key} has no value. Set one, or remove the key.")
        return _parse_plain_scalar(event.value)

    def _read_sequence(self, events: Iterator[Any]) -> list[Any]:
        """Return the items, flattened as rcl flattens them. Mappings, which no parameter can hold, are skipped."""
        items: list[Any] = []
        is_mapping_stack = [False]
        while is_mapping_stack:
            event = next(events)
            self._validate_event(event, len(is_mapping_stack))
            if isinstance(event, yaml.CollectionStartEvent):
                is_mapping_stack.append(isinstance(event, yaml.MappingStartEvent))
            elif isinstance(event, yaml.CollectionEndEvent):
                is_mapping_stack.pop()
            elif not any(is_mapping_stack):
                items.append(self._read_scalar(event))
                if type(items[-1]) is not type(items[0]):
                    first, last = (redact_credentials(repr(item)) for item in (items[0], items[-1]))
                    problem = f"{self._key} mixes the types of {first} and {last}."
                    raise self._create_error(event, f"{problem} Quote every name, or write every number as a float.")
        return items

    def _validate_event(self, event: Any, depth: int) -> None:
        if isinstance(event, yaml.AliasEvent):
            raise self._create_error(event, f"ROS does not support the alias *{event.anchor}. Repeat its value.")
        if depth > MAX_YAML_DEPTH:
            raise self._create_error(event, f"the nesting depth exceeds {MAX_YAML_DEPTH}.")

    def _create_misplaced_error(self, event: Any, key: str) -> UserError:
        hint = f"Parameters go under a node's name and then `{PARAMETERS_KEY}:`, as in config/example_params.yaml."
        return self._create_error(event, f"{key} is outside a node's parameter section. {hint}")

    def _create_error(self, event: Any, message: str) -> UserError:
        return UserError(f"{self._path}, line {event.start_mark.line + 1}: {message}")


def _parse_plain_scalar(text: str) -> Any:
    if text in BOOLEANS:
        return BOOLEANS[text]
    for pattern, base in _INTEGER_BASES.items():
        if re.fullmatch(f"[+-]?{pattern}", text) and -(2**63) <= int(text, base) < 2**63:
            return int(text, base)
    if re.fullmatch(_NON_FINITE_FLOAT, text):
        return float(text.replace(".", ""))
    if re.fullmatch(_HEXADECIMAL_FLOAT, text) and len(text) < 200:
        return float.fromhex(text)
    if match := re.fullmatch(_DECIMAL_FLOAT, text):
        # After ERANGE, for overflow or underflow, rcl keeps the text.
        is_zero = not match[1].strip("0.")
        if is_zero or 2.0**-1022 <= abs(float(text)) < math.inf:
            return float(text)
    return text


def _get_type_rank(value: Any) -> int:
    """Return the rank of the type of `value`. For a repeated name rcl keeps one value per type, and the lowest wins."""
    if not isinstance(value, list):
        return _SCALAR_TYPES.index(type(value))
    return len(_SCALAR_TYPES) + (_get_type_rank(value[0]) if value else len(_SCALAR_TYPES))


def _format_syntax_error(path: Path, error: yaml.YAMLError) -> str:
    # If the encoding is the cause, this raises a more specific error.
    lines = read_text(path).split("\n")
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{path} is not YAML: {str(error).splitlines()[0]}."
    line = "".join(lines[mark.line : mark.line + 1])
    problem = f"{getattr(error, 'problem', '')}. Fix the YAML."
    if line.lstrip(" ").startswith("\t"):
        problem = "it is indented with a tab, which ROS rejects even in a blank line. Indent with spaces."
    return f"{path}, line {mark.line + 1}: {problem}"
