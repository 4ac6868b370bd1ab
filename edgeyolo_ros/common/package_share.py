"""Lookup of the package's data files, such as config/ and training/, in a checkout or in its share directory."""

from __future__ import annotations

from pathlib import Path

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path


def find_share_file(relative_path: str) -> Path:
    """Return `relative_path` under the checkout's root, or under share/edgeyolo_ros of the pip or colcon prefix.

    Raises:
        UserError: Neither directory contains package.xml.
    """
    parents = Path(__file__).resolve().parents
    for directory in (parents[2], *(parent / "share/edgeyolo_ros" for parent in parents)):
        if (directory / "package.xml").is_file():
            return directory / relative_path
    raise UserError(f"{relative_path} was not installed. Reinstall the package, as described in docs/install.md.")


def resolve_recipe_path(recipe: str) -> Path:
    """Return `recipe` as a path. If no such file exists, resolve a bundled recipe's name.

    A bundled recipe can be named as training/starter.yaml, starter.yaml or starter.
    """
    path = expand_user_path(recipe)
    if path.is_file() or path.parent not in (Path(), Path("training")):
        return path
    bundled_path = find_share_file(f"training/{path.name}{'' if path.suffix else '.yaml'}")
    return bundled_path if bundled_path.is_file() else path
