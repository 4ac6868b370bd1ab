"""Recipe defaults that depend on a dataset's class names."""

from __future__ import annotations

import logging
import re
from typing import Any, Collection, Sequence

log = logging.getLogger(__name__)

# The words of turn_left, "Turn Left", turnLeft and TURN_LEFT.
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def get_class_defaults(classes: Sequence[str], explicit_keys: Collection[str]) -> dict[str, Any]:
    """Return overrides of `Recipe`'s defaults, except for `explicit_keys`.

    A horizontal flip turns a left arrow into a right arrow and keeps its label, so such classes disable it.
    """
    if "flip" not in explicit_keys:
        for name in classes:
            if {"left", "right"} & set(map(str.lower, _WORD.findall(name))):
                log.info(
                    "Using flip=0, because a horizontal flip would mislabel the class %r. Set flip to override.", name
                )
                return {"flip": 0.0}
    return {}
