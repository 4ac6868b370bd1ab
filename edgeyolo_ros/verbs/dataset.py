"""`edgeyolo dataset`: validate, summarize, merge, convert and preview datasets."""

from __future__ import annotations

import argparse
from pathlib import Path

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.datasets.coco_writer import write_coco
from edgeyolo_core.datasets.dataset import Dataset
from edgeyolo_core.datasets.loader import check_output_outside_dataset, read_datasets
from edgeyolo_core.datasets.merging import merge_datasets
from edgeyolo_core.datasets.summary import find_classes_without_training_labels, format_dataset_summary
from edgeyolo_core.datasets.training_data import describe_holdout, hold_out_if_possible, list_training_warnings
from edgeyolo_core.imaging.image_files import IMAGE_SUFFIXES
from edgeyolo_core.models.catalog import CATALOG
from edgeyolo_core.training.class_defaults import get_class_defaults
from edgeyolo_core.training.recipe import Recipe, read_recipe_overrides
from edgeyolo_core.training.tile_size import format_tile_suggestion, resolve_size_and_tile
from edgeyolo_ros.common.package_share import resolve_recipe_path
from edgeyolo_ros.verbs.flags import add_class_map_flag, add_data_flag, get_class_map_override


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the dataset paths, `--class-map`, the output flags and the recipe settings to `parser`."""
    parser.add_argument(
        "path", metavar="DATA", nargs="?", help="A directory, a data.yaml, a COCO JSON or a CVAT XML file."
    )
    add_data_flag(parser, required=False)
    add_class_map_flag(parser)
    parser.add_argument(
        "--coco", metavar="FILE", type=expand_user_path, help="Write all annotations as one COCO JSON file."
    )
    parser.add_argument(
        "--preview", metavar="FILE", type=expand_user_path, help="Render augmented samples to this image."
    )
    parser.add_argument(
        "--recipe", metavar="FILE", type=resolve_recipe_path, help="A recipe with the size, classes and augmentation."
    )
    parser.add_argument("settings", metavar="KEY=VALUE", nargs="*", help="Recipe settings, as for `train`.")
    parser.set_defaults(setting_keys=Recipe.get_field_names())


def run_command(arguments: argparse.Namespace) -> int:
    """Print the dataset summary, write the requested outputs and return 0. Raise `UserError` if it has errors."""
    paths, assignments = _split_positional_arguments(arguments)
    overrides = {**read_recipe_overrides(arguments.recipe, assignments), **get_class_map_override(arguments)}
    recipe = Recipe(**overrides)
    if arguments.preview and arguments.preview.suffix.lower() not in IMAGE_SUFFIXES:
        raise UserError(f"--preview is {arguments.preview}, but must be an image file, such as preview.jpg.")
    if arguments.coco and arguments.coco.suffix.lower() != ".json":
        raise UserError(f"--coco is {arguments.coco}, but its name must end in .json.")
    datasets = read_datasets(paths)
    dataset = merge_datasets(datasets, recipe.class_map, recipe.classes)
    for output in filter(None, (arguments.coco, arguments.preview)):
        check_output_outside_dataset(dataset, output)
    size_wh, tile = resolve_size_and_tile(recipe, (CATALOG["edgeyolo_nano"].input_side,) * 2)

    errors = dataset.problems.errors
    warnings = _list_warnings(datasets, dataset)
    if not tile and "train" in dataset.splits:
        warnings += filter(None, [format_tile_suggestion(dataset.splits["train"], size_wh)])
    print(format_dataset_summary(dataset, size_wh, tile))
    for title, messages in (("Warnings", warnings), ("Errors", errors)):
        if messages:
            print(f"\n{title}:", *messages, sep="\n  ")
    if errors:
        output_note = " Nothing was written." if arguments.coco or arguments.preview else ""
        raise UserError(f"Fix the listed errors ({len(errors)} in total) before training.{output_note}")
    print("\nAll labels and images are valid.")
    if arguments.coco:
        write_coco(dataset, arguments.coco)
        print(f"Wrote {arguments.coco}.")
    if arguments.preview:
        # Imported here, so that a summary does not wait for them.
        from edgeyolo_core.streams.sinks import write_image
        from edgeyolo_core.training.data.preview import render_augmentation_preview

        recipe = Recipe(**overrides, **get_class_defaults(dataset.classes, overrides))
        first_split = next(iter(dataset.splits.values()))
        write_image(arguments.preview, render_augmentation_preview(first_split, dataset.classes, recipe, size_wh, tile))
        print(f"Wrote {arguments.preview}.")
    return 0


def _split_positional_arguments(arguments: argparse.Namespace) -> tuple[list[Path], list[str]]:
    """Return the dataset paths and the KEY=VALUE settings. With `--data`, DATA is optional, so it may be a setting."""
    if arguments.path is None:
        if not arguments.data:
            raise UserError("No dataset was given. Pass a directory, a data.yaml or a COCO JSON file.")
        return arguments.data, arguments.settings
    path = expand_user_path(arguments.path)
    if arguments.data and "=" in arguments.path and not path.exists():
        return arguments.data, [arguments.path, *arguments.settings]
    return [path, *arguments.data], arguments.settings


def _list_warnings(datasets: list[Dataset], merged: Dataset) -> list[str]:
    warnings = list(merged.problems.warnings)
    for dataset in datasets:
        if (divided := hold_out_if_possible(dataset)) is not dataset:
            warnings.append(f"For `train`, {describe_holdout(divided)}")
    if unlabeled_classes := find_classes_without_training_labels(merged):
        warnings.append(f"The training images have no {', '.join(unlabeled_classes)}.")
    return warnings + list_training_warnings(datasets, merged)
