"""Selects the reader for a dataset's path. docs/datasets.md documents the order.

The modules of the native and the unsupported formats are imported on demand, to keep the startup time short.
"""

from __future__ import annotations

from pathlib import Path

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.formats import background, coco, visdrone, voc, yolo
from edgeyolo_core.datasets.formats.file_discovery import find_files
from edgeyolo_core.datasets.formats.raw_annotations import RawAnnotations
from edgeyolo_core.datasets.path_policy import PathPolicy

_YAML_SUFFIXES = (".yaml", ".yml")


def read_raw_annotations(path: Path, policy: PathPolicy, allow_background: bool) -> RawAnnotations:
    """Read the directory or file at the absolute `path`, opening only the label files that `policy` allows.

    With `allow_background`, a directory of images without labels is a dataset without classes.

    Raises:
        UserError: The format is unknown or unsupported, or its reader rejects the dataset.
    """
    try:
        annotations = _read_common_format(path, policy)
    except UserError as error:
        raise UserError(_add_format_name(str(error), path)) from error
    if annotations and any(not label.ignored for entry in annotations.iterate_entries() for label in entry.labels):
        # The corrections to a dataset of `label` may be saved beside its COCO file, in the tool's own format.
        coco_file_count = len(annotations.listed_images)
        if coco_file_count and path.is_dir() and len(find_files(path, (".xml", ".json"))) > coco_file_count:
            _warn_about_native_labels(path, annotations)
        return annotations
    if annotations and not annotations.problems.errors:
        if path.is_dir():
            _warn_about_native_labels(path, annotations)
        return annotations
    # A classes.txt may be beside LabelMe files, and Roboflow puts a data.yaml beside DOTA files.
    if native_annotations := _read_native_format(path, policy):
        return native_annotations
    if annotations:
        errors = annotations.problems.errors
        errors[:1] = [_add_format_name(message, path) for message in errors[:1]]
        return annotations
    if allow_background and path.is_dir() and (images := find_files(path)):
        try:
            return background.read_annotations(path, images)
        except UserError as error:
            raise UserError(_add_format_name(str(error), path)) from error
    raise UserError(_describe_unknown_format(path))


def _read_common_format(path: Path, policy: PathPolicy) -> RawAnnotations | None:
    """Read `path` as YOLO, VisDrone, VOC or COCO, or return None if it has none of their files."""
    if not path.is_dir():
        if path.suffix.lower() == ".json":
            return coco.read_annotations([path], policy.check_file)
        return yolo.read_annotations(path, policy.check_file) if path.suffix.lower() in _YAML_SUFFIXES else None
    if config_files := yolo.find_config_files(path):
        return yolo.read_annotations(policy.check_files(config_files)[0], policy.check_file)
    if split_directories := visdrone.find_split_directories(path):
        return visdrone.read_annotations(split_directories, policy.check_file)
    if xml_files := voc.find_annotation_files(path):
        return voc.read_annotations(path, xml_files, policy.check_file)
    if json_files := coco.find_annotation_files(path):
        return coco.read_directory_annotations(policy.check_files(json_files), policy.check_file)
    if class_lists := yolo.find_class_lists(path):
        return yolo.read_annotations_with_class_lists(path, policy.check_files(class_lists), policy.check_file)
    return None


def _read_native_format(path: Path, policy: PathPolicy) -> RawAnnotations | None:
    """Read `path` in one of `NATIVE_FORMATS`, or return None."""
    from edgeyolo_core.datasets.formats import cvat
    from edgeyolo_core.datasets.formats.native_formats import detect_native_format

    if not path.is_dir() and path.suffix.lower() not in _YAML_SUFFIXES:
        is_cvat_file = path.suffix.lower() == ".xml" and cvat.is_cvat_file(path)
        return cvat.read_annotations(path.parent, [str(path)], policy.check_file) if is_cvat_file else None
    directory = path if path.is_dir() else path.parent
    detected = detect_native_format(directory)
    if not detected:
        return None
    native_format, files = detected
    return native_format.read_annotations(directory, files, policy.check_file)


def _warn_about_native_labels(directory: Path, annotations: RawAnnotations) -> None:
    """Add a warning to `annotations`, which were read from `directory`, if that has labels of a native format too."""
    from edgeyolo_core.datasets.formats.native_formats import detect_native_format

    if detected := detect_native_format(directory):
        annotations.problems.warnings.append(
            f"{directory} also has {detected[0].name} labels, which are not used because {annotations.format} takes "
            f"precedence. To use them, move the {annotations.format} files out of it."
        )


def _add_format_name(message: str, path: Path) -> str:
    """Return a reader's error `message`, with the format of the file under `path` that it names, if that is known."""
    from edgeyolo_core.datasets.formats.labelme import is_labelme_file
    from edgeyolo_core.datasets.formats.unsupported_formats import describe_unsupported_format

    if path.suffix.lower() == ".json" and is_labelme_file(path):
        return f"{path} is a LabelMe file, which labels one image. Pass its directory."
    description = describe_unsupported_format(file for file in _list_files(path) if file in message)
    return f"{message} {description}" if description else message


def _describe_unknown_format(path: Path) -> str:
    from edgeyolo_core.datasets.formats.unsupported_formats import describe_unsupported_format

    if description := describe_unsupported_format(_list_files(path)):
        return description
    if not path.is_dir():
        return f"{path} is not a data.yaml, a COCO JSON file or a CVAT XML file. Pass the dataset's directory."
    hint = " `train` takes background images as a further --data, after a labeled dataset." if find_files(path) else ""
    return (
        f"{path} has no labels in a supported format: YOLO with a data.yaml or classes.txt, COCO, Pascal VOC, "
        f"VisDrone, CVAT, LabelMe, MOT, KITTI or DOTA. If the dataset is in a subdirectory, pass that.{hint}"
    )


def _list_files(path: Path) -> list[str]:
    return find_files(path, [""]) if path.is_dir() else [str(path)]
