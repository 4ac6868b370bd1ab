"""Command-line flags that several verbs use: detector settings, datasets, sizes and JSON outputs."""

from __future__ import annotations

import argparse
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Sequence, TypeVar

from edgeyolo_core.common.detector_settings import BackendSettings, MaskSettings, PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.common.settings import MAX_INPUT_SIDE, Settings, parse_size

SettingsType = TypeVar("SettingsType", bound=Settings)


class _ExtendTuple(argparse.Action):
    """Appends a flag's values to its earlier ones. argparse's "extend" fails on a default that is a tuple."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        setattr(namespace, self.dest, (*getattr(namespace, self.dest), *values))


class StoreOnce(argparse.Action):
    """Stores a flag's value and rejects a second one, which argparse would silently use instead of the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        """Set `values` in `namespace`, or exit through `parser` if `flag` has been given before."""
        if getattr(namespace, self.dest, None) is not None:
            parser.error(f"{flag} is given twice, but this verb takes one. Run it once for each.")
        setattr(namespace, self.dest, values)


# The flag and the `add_argument` options for each settings field.
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "score_threshold": ("--score", {"type": float, "metavar": "S"}),
    "class_thresholds": ("--class-thresholds", {"nargs": "+", "action": _ExtendTuple, "metavar": "NAME=SCORE"}),
    "nms_iou": ("--nms-iou", {"type": float, "metavar": "T"}),
    "nms_kind": ("--nms-kind", {"metavar": "TYPE"}),
    "agnostic_nms": ("--agnostic-nms", {"action": "store_true"}),
    "classes": ("--classes", {"nargs": "+", "metavar": "NAME"}),
    "max_detections": ("--max-detections", {"type": int, "metavar": "N"}),
    "mask": ("--mask", {"action": StoreOnce, "metavar": "FILE_OR_POLYGONS"}),
    "backend": ("--backend", {"metavar": "B"}),
    "precision": ("--precision", {"metavar": "P"}),
    "input_size": ("--size", {"metavar": "WxH"}),
    "tile": ("--tile", {"type": int, "metavar": "PIXELS"}),
    "fallback_tile": ("--fallback-tile", {"type": int, "metavar": "PIXELS"}),
    "tile_overlap": ("--tile-overlap", {"type": float, "metavar": "FRACTION"}),
    "batch": ("--batch", {"type": int, "metavar": "N"}),
    "threads": ("--threads", {"type": int, "metavar": "N"}),
    "dla_core": ("--dla-core", {"type": int, "metavar": "N"}),
    "calibration_images": ("--calibration-images", {"metavar": "DIR"}),
    "detect_interval": ("--interval", {"type": int, "metavar": "N"}),
    "track": ("--track", {"action": "store_true"}),
    "track_start_score": ("--track-start-score", {"type": float, "metavar": "S"}),
    "track_memory_s": ("--track-memory", {"type": float, "metavar": "SECONDS"}),
    "track_camera_motion": (
        "--fixed-camera",
        {"action": "store_false", "help": "Disable camera motion compensation."},
    ),
}


def add_detector_flags(parser: argparse.ArgumentParser, defaults: PostprocessSettings, with_mask: bool = True) -> None:
    """Add to `parser` the postprocessing flags with `defaults`, the backend flags, and `--mask` if `with_mask`."""
    add_settings_flags(parser, defaults)
    if with_mask:
        add_mask_flag(parser)
    add_settings_flags(parser, BackendSettings())


def add_mask_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--mask`, which defaults to None, to `parser`."""
    _add_field_flags(parser, MaskSettings())


def add_settings_flags(parser: argparse.ArgumentParser, defaults: Settings) -> None:
    """Add one flag to `parser` for each field of `defaults`, with that field's value as its default."""
    _add_field_flags(parser, defaults)
    parser.set_defaults(**asdict(defaults))


def create_settings(settings_type: type[SettingsType], arguments: argparse.Namespace) -> SettingsType:
    """Construct `settings_type` from the parsed `arguments`. Raise `UserError` if a value is invalid."""
    return settings_type(**{name: getattr(arguments, name) for name in settings_type.get_field_names()})


def get_detector_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the `Detector` keyword arguments among the parsed `arguments`."""
    names = PostprocessSettings.get_field_names() + BackendSettings.get_field_names()
    if getattr(arguments, "mask", None):
        names.append("mask")
    return {name: getattr(arguments, name) for name in names}


def add_backend_flags(parser: argparse._ActionsContainer, excluded_fields: Sequence[str] = ()) -> None:
    """Add the backend flags to `parser`, except `excluded_fields`.

    They default to None, for `get_explicit_backend_settings`.
    """
    _add_field_flags(parser, BackendSettings(), excluded_fields)


def get_explicit_backend_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return only the backend settings in `arguments` that the user passed, for flags from `add_backend_flags`."""
    return {
        name: value
        for name in BackendSettings.get_field_names()
        if (value := getattr(arguments, name, None)) is not None
    }


def get_flag_name(field_name: str) -> str:
    """Return the flag of the settings field `field_name`, such as --score for score_threshold."""
    return _FLAGS[field_name][0]


def add_topic_flag(parser: argparse._ActionsContainer) -> None:
    """Add `--topic`, which selects a bag's image topic, to `parser`."""
    parser.add_argument("--topic", help="The image topic, if a bag has several.")


def add_data_flag(parser: argparse.ArgumentParser, required: bool) -> None:
    """Add the repeatable `--data`, a list of dataset paths, to `parser`. It is mandatory if `required`."""
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        required=required,
        type=expand_user_path,
        help="A directory, a data.yaml, a COCO JSON or a CVAT XML file. Repeat it to merge datasets, or to add "
        "a directory of background images.",
    )


def add_class_map_flag(parser: argparse.ArgumentParser) -> None:
    """Add the repeatable `--class-map`, a list of OLD=NEW assignments, to `parser`."""
    parser.add_argument(
        "--class-map",
        metavar="OLD=NEW",
        action="append",
        default=[],
        help="Rename a class of the dataset, or merge it into another. Repeat it for each class.",
    )


def get_class_map_override(arguments: argparse.Namespace) -> dict[str, tuple[str, ...]]:
    """Return the recipe override for the `--class-map` flags in `arguments`, which is independent of their order."""
    return {"class_map": tuple(sorted(set(arguments.class_map)))} if arguments.class_map else {}


def parse_size_flag(flag: str, text: str | None) -> tuple[int, int] | None:
    """Parse `text` as WIDTHxHEIGHT, or return None if it is empty. Raise `UserError`, naming `flag`, if invalid."""
    size_wh = parse_size(text) if text else None
    if text and not size_wh:
        raise UserError(
            f"{flag} is {text!r}, but must be WIDTHxHEIGHT, such as 640x480, with sides up to {MAX_INPUT_SIDE}."
        )
    return size_wh


def check_json_suffix(path: Path) -> None:
    """Raise `UserError` unless the output `path` ends in .json."""
    if path.suffix.lower() != ".json":
        raise UserError(f"The output is {path}, but its name must end in .json.")


def _add_field_flags(
    parser: argparse._ActionsContainer, settings: Settings, excluded_fields: Sequence[str] = ()
) -> None:
    for field in fields(settings):
        if field.name in excluded_fields:
            continue
        flag, options = _FLAGS[field.name]
        default = getattr(settings, field.name)
        takes_value = "type" in options or (default and isinstance(default, str))
        constraint_text = f" ({field.metadata['rule'].description}; default {default})" if takes_value else ""
        parser.add_argument(
            flag, dest=field.name, **{"help": field.metadata["description"] + constraint_text, **options}
        )
