"""The table of the formats that are tried if no YOLO, VisDrone, VOC or COCO reader finds a box."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, NamedTuple, Sequence

from edgeyolo_core.datasets.formats import cvat, dota, kitti, labelme, mot
from edgeyolo_core.datasets.formats.raw_annotations import PathCheck, RawAnnotations


class NativeFormat(NamedTuple):
    """The name and the reader of a labeling tool's or a benchmark's own format."""

    name: str
    find_annotation_files: Callable[[Path], Sequence[str]]
    read_annotations: Callable[[Path, Sequence[str], PathCheck], RawAnnotations]


NATIVE_FORMATS = (
    NativeFormat("CVAT", cvat.find_annotation_files, cvat.read_annotations),
    NativeFormat("LabelMe", labelme.find_annotation_files, labelme.read_annotations),
    NativeFormat("MOT", mot.find_annotation_files, mot.read_annotations),
    NativeFormat("KITTI", kitti.find_annotation_files, kitti.read_annotations),
    NativeFormat("DOTA", dota.find_annotation_files, dota.read_annotations),
)


def detect_native_format(directory: Path) -> tuple[NativeFormat, Sequence[str]] | None:
    """Return the first of `NATIVE_FORMATS` that has label files under `directory`, and those files."""
    for native_format in NATIVE_FORMATS:
        if files := native_format.find_annotation_files(directory):
            return native_format, files
    return None
