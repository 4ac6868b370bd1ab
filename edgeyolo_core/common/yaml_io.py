"""YAML parsing with limits on size and depth, and with scalars kept as strings."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import INVALID_CHARACTER, read_text

MAX_YAML_BYTES = 4_000_000
MAX_YAML_VALUES = 200_000
MAX_YAML_DEPTH = 50

BACKSLASH_HINT = "In double quotes a backslash starts an escape: write a Windows path in single quotes."


def parse_yaml(text: str, source: str) -> Any:
    """Parse one YAML document into dicts, lists and strings, or None if `text` is empty.

    Scalars stay strings, because YAML's implicit typing would turn the class names "no" and "007" into False and 7.

    Raises:
        UserError: The YAML is invalid, repeats a key or exceeds a `MAX_YAML_*` limit. The message starts with `source`.
    """
    if len(text) > MAX_YAML_BYTES:
        raise UserError(f"{source} is over {MAX_YAML_BYTES // 10**6} MB, the limit for YAML.")
    try:
        root = _LimitedComposer(text).get_single_node()
        return None if root is None else _convert_node(root, 1, _LimitChecker())
    except yaml.MarkedYAMLError as error:
        location = source
        if error.problem_mark:
            # libyaml reports the end of the text one line after the last.
            line_index = min(error.problem_mark.line, text.count("\n"))
            location = f"{source}, line {line_index + 1}"
        raise UserError(f"{location}: {_format_syntax_error(error, text)}") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{source} is not YAML: {str(error).splitlines()[0]}.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file `path`, as `parse_yaml` parses it. Raise `UserError` for any other root."""
    content = parse_yaml(read_text(path, MAX_YAML_BYTES), str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines such as `key: value`, with a space after the colon.")
    return content


class _LimitChecker:
    """Checks the depth, value count and character count of one document against the `MAX_YAML_*` limits."""

    def __init__(self) -> None:
        self._value_count = 0
        self._character_count = 0

    def count_value(self, depth: int, mark: Any, character_count: int = 0) -> None:
        self._value_count += 1
        self._character_count += character_count
        if depth > MAX_YAML_DEPTH:
            raise _create_error(f"it is nested over {MAX_YAML_DEPTH} deep, or an alias contains itself", mark)
        if self._value_count > MAX_YAML_VALUES or self._character_count > MAX_YAML_BYTES:
            limits = f"{MAX_YAML_VALUES:,} values or {MAX_YAML_BYTES // 10**6} MB"
            raise _create_error(f"it has over {limits}, with its aliases expanded", mark)


class _LimitedComposer(yaml.composer.Composer, yaml.CBaseLoader):
    """Composes libyaml's events in Python, to enforce the limits before the nodes exhaust the memory or the stack.

    libyaml accepts tabs between tokens, as the YAML specification does. PyYAML's own scanner rejects them.
    """

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        self._limit_checker = _LimitChecker()
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        event: Any = self.peek_event()
        self._limit_checker.count_value(self._depth, event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _convert_node(node: yaml.Node, depth: int, limit_checker: _LimitChecker) -> Any:
    """Convert `node` to built-in types. Each use of an alias counts in full, since callers traverse each use."""
    if isinstance(node, yaml.ScalarNode):
        limit_checker.count_value(depth, node.start_mark, len(node.value))
        if INVALID_CHARACTER.search(node.value):
            raise _create_error("an escape sequence gives a NUL character", node.start_mark)
        return node.value
    limit_checker.count_value(depth, node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        return [_convert_node(item, depth + 1, limit_checker) for item in node.value]
    mapping = {}
    for key_node, value_node in node.value:
        key = _convert_node(key_node, depth + 1, limit_checker)
        if not isinstance(key, str):
            raise _create_error("a key is a list or a mapping", key_node.start_mark)
        if key in mapping:
            raise _create_error(f"{key!r} is given twice", key_node.start_mark)
        mapping[key] = _convert_node(value_node, depth + 1, limit_checker)
    return mapping


def _create_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _format_syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    """Return libyaml's description of the error with a hint, or the likely cause where that description hides it."""
    problem = str(error.problem)
    if error.problem_mark and text.startswith("\t", error.problem_mark.index):
        return "it is indented with a tab, which is invalid even in a blank line or after `-`. Indent with spaces."
    if ":\xa0" in text:
        return f"{problem}. A colon is followed by a no-break space (U+00A0). Replace it with a regular space."
    if "escape" in problem or "hexdecimal" in problem:
        return f"{problem}. {BACKSLASH_HINT}"
    return f"{problem}. Fix the YAML."
