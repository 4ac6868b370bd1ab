"""Parsing of `--prompt CLASS=TEXT`."""

from __future__ import annotations

from typing import Sequence

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import CONTROL_CHARACTER
from edgeyolo_core.model_file.class_name_files import check_class_count, validate_class_name

PROMPT_EXAMPLE = '--prompt cone="a yellow traffic cone"'


def parse_prompts(arguments: Sequence[str]) -> dict[str, str]:
    """Return the text of each CLASS=TEXT in `arguments`, by class name and in order. The first "=" separates them.

    Raises:
        UserError: An argument is malformed, has no text, or repeats a class or a text.
    """
    check_class_count(len(arguments), "--prompt")
    prompts: dict[str, str] = {}
    for argument in arguments:
        name, separator, text = argument.partition("=")
        if not separator or not name.strip():
            raise UserError(f"--prompt is {argument[:80]!r}, but must be CLASS=TEXT, as in {PROMPT_EXAMPLE}.")
        name = validate_class_name(name, "--prompt")
        text = " ".join(text.split())
        if not any(character.isalnum() for character in text):
            raise UserError(f"The prompt for {name!r} is empty. Describe the object in words, as in {PROMPT_EXAMPLE}.")
        if CONTROL_CHARACTER.search(text) or text.encode(errors="replace").decode() != text:
            raise UserError(f"The prompt for {name!r} is {text[:80]!r}. Remove its unprintable characters.")
        for other_name, other_text in prompts.items():
            if other_name.casefold() == name.casefold():
                raise UserError(f"--prompt is given twice for {name!r}. Give each class one prompt.")
            if other_text.casefold() == text.casefold():
                raise UserError(
                    f"{other_name!r} and {name!r} have the same prompt, {text[:80]!r}. Describe how they differ."
                )
        prompts[name] = text
    return prompts
