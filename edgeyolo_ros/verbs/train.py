"""`edgeyolo train`: train a model on a dataset, and export it for the detector node."""

from __future__ import annotations

import argparse
import threading
from dataclasses import fields
from pathlib import Path
from typing import Any, Sequence

from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.training.recipe import Recipe, read_recipe_overrides
from edgeyolo_ros.common.package_share import resolve_recipe_path
from edgeyolo_ros.common.signals import set_event_on_signals
from edgeyolo_ros.verbs.flags import add_class_map_flag, add_data_flag, get_class_map_override


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `train` and `search` have in common to `parser`."""
    add_data_flag(parser, required=True)
    add_class_map_flag(parser)
    parser.add_argument(
        "--out", metavar="DIR", required=True, type=expand_user_path, help="The run's output directory."
    )
    parser.add_argument("--model", help="starter (the default), a checkpoint, or a name from `edgeyolo models`.")
    parser.add_argument(
        "--recipe", metavar="FILE", type=resolve_recipe_path, help="A recipe file, or a name from training/."
    )
    parser.add_argument("--resume", action="store_true", help="Resume the run in DIR.")
    parser.add_argument("settings", metavar="KEY=VALUE", nargs="*", help="Settings that override the recipe.")
    parser.set_defaults(setting_keys=Recipe.get_field_names())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the training flags to `parser`, and list every recipe key with its default in the help epilog."""
    add_run_arguments(parser)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    # List the fields that `Recipe` declares, such as model and epochs, before the inherited ones.
    recipe_fields = sorted(fields(Recipe), key=lambda field: field.name not in Recipe.__annotations__)
    lines = ["settings, with their defaults:"]
    for field in recipe_fields:
        assignment = f"{field.name}={_format_default(field.default)}"
        lines.append(f"  {assignment:<26}{field.metadata['description']}")
    parser.epilog = "\n".join(lines)


def run_command(arguments: argparse.Namespace) -> int:
    """Run or resume training in the output directory, and return 0. Raise `UserError` for invalid `arguments`."""
    overrides = collect_recipe_overrides(arguments, arguments.settings)
    run_training(arguments.data, arguments.out, overrides, arguments.resume, write_report=True)
    return 0


def collect_recipe_overrides(arguments: argparse.Namespace, assignments: Sequence[str]) -> dict[str, Any]:
    """Merge the `--recipe` file, `--model`, the KEY=VALUE `assignments` and `--class-map`; later ones win."""
    model_assignment = [f"model={arguments.model}"] if arguments.model else []
    overrides = read_recipe_overrides(arguments.recipe, [*model_assignment, *assignments])
    return {**overrides, **get_class_map_override(arguments)}


def run_training(
    data_paths: Sequence[Path], output_directory: Path, overrides: dict[str, Any], resume: bool, **options: Any
) -> None:
    """Train on `data_paths` with the recipe `overrides`, into `output_directory`.

    With `resume`, the run in that directory continues. `options` are passed to `train_model`. A signal stops
    training and raises `KeyboardInterrupt`.
    """
    # Imported here, so that --help and the error for a misspelled key do not wait for torch to load.
    from edgeyolo_core.training.run import train_model

    try:
        train_model(
            data_paths, output_directory, overrides, resume, lambda: set_event_on_signals(threading.Event()), **options
        )
    except Cancelled:
        raise KeyboardInterrupt from None


def _format_default(default: object) -> str:
    return "[]" if default == () else str(default).lower()
