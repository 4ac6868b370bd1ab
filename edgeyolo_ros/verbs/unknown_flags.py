"""Parse a verb's arguments, and suggest a replacement for each unknown flag."""

from __future__ import annotations

import argparse
from typing import Sequence

from edgeyolo_core.common.errors import find_closest_choice


def parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv` like `parser.parse_intermixed_args`, which exits with status 2 on an unknown argument.

    The error suggests the equivalent of a misspelled flag, or of another tool's flag such as `--conf`. A verb that
    takes KEY=VALUE settings lists their keys in its parser's `setting_keys` default, so that they are suggested too.
    """
    arguments, unrecognized = parser.parse_known_intermixed_args(argv)
    if not unrecognized:
        return arguments
    # An unknown flag's value is consumed as a positional argument, so the remaining ones are not the user's error.
    unknown_flags = [argument.partition("=")[0] for argument in unrecognized if argument.startswith("-")]
    if not unknown_flags:
        parser.error(f"unrecognized arguments: {' '.join(unrecognized)}")
    spellings = _collect_spellings(parser)
    parser.error("\n".join(f"unrecognized flag {flag}.{_suggest_spelling(flag, spellings)}" for flag in unknown_flags))


def _collect_spellings(parser: argparse.ArgumentParser) -> dict[str, str]:
    """Map each flag name, setting name and recipe key of `parser` to its spelling on the command line."""
    spellings = {key: f"{key}=VALUE" for key in parser.get_default("setting_keys") or ()}
    for action in parser._actions:
        if action.option_strings:
            flag = action.option_strings[-1]
            # Synonyms are listed by setting name, such as score_threshold for --score.
            spellings[action.dest] = flag
            spellings[flag.lstrip("-")] = flag
        else:
            spellings[action.dest] = str(action.metavar or action.dest)
    return spellings


def _suggest_spelling(flag: str, spellings: dict[str, str]) -> str:
    name = find_closest_choice(flag.lstrip("-"), spellings)
    return "" if name is None else f" Did you mean {spellings[name]!r}?"
