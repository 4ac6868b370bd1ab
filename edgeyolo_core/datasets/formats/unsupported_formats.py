"""Recognizes well-known annotation formats that have no reader, so that an error can name them."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

from edgeyolo_core.datasets.formats.raw_annotations import read_file_prefix

_PREFIX_BYTES = 1 << 16
_MAX_FILES_PER_TYPE = 20
_DATUMARO_HINT = "Convert it to COCO, as with Datumaro's `datum convert -f coco_instances`."
_FIFTYONE_HINT = "Convert it to COCO, as with FiftyOne's `fiftyone convert`."
_EXPORT_HINT = "Export it as COCO instead."


class UnsupportedFormat(NamedTuple):
    """A format, the regular expressions that a file's path and first 64 KiB match, and what to use instead."""

    name: str
    path_pattern: str
    content_pattern: str
    hint: str


_JSON, _CSV, _XML, _TEXT = r"\.json$", r"\.csv$", r"\.xml$", r"\.txt$"
UNSUPPORTED_FORMATS = tuple(
    UnsupportedFormat(*row)
    for row in (
        ("Label Studio JSON", _JSON, r'"(from_name|rectanglelabels|polygonlabels|completed_by)"\s*:', _EXPORT_HINT),
        ("Label Studio CSV", _CSV, r"\A.*\bannotation_id\b.*\bannotator\b", _EXPORT_HINT),
        ("VGG Image Annotator (VIA) JSON", _JSON, r'"(_via_\w+|shape_attributes)"\s*:', _EXPORT_HINT),
        ("VGG Image Annotator (VIA) CSV", _CSV, "region_shape_attributes", _EXPORT_HINT),
        ("Supervisely JSON", _JSON, r'"(classTitle|geometry_config|projectType)"\s*:', _EXPORT_HINT),
        ("Datumaro JSON", _JSON, r'"dm_format_version"|"categories"\s*:\s*\{\s*"(label|points|mask)"', _DATUMARO_HINT),
        ("CreateML JSON", _JSON, r'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"', _EXPORT_HINT),
        ("BDD100K (Scalabel) JSON", _JSON, r'"(box2d|poly2d)"\s*:', "Convert it with `bdd100k.label.to_coco`."),
        ("Cityscapes JSON", _JSON, r'"imgHeight"\s*:', _DATUMARO_HINT),
        ("a Cityscapes mask", r"_gt(Fine|Coarse)_\w+\.png$", "", _DATUMARO_HINT),
        (
            "nuImages or nuScenes JSON",
            _JSON,
            r'"(sample_data_token|sample_token|category_token)"\s*:',
            "Convert it to COCO, as with MMDetection3D's nuImages converter.",
        ),
        ("VoTT JSON", _JSON, r'"asset"\s*:\s*\{', "Export it as Pascal VOC instead."),
        ("Labelbox JSON", r"\.(nd)?json$", r'"(data_row|Labeled Data)"\s*:', "Convert it to COCO."),
        ("V7 Darwin JSON", _JSON, "darwin-json", _EXPORT_HINT),
        ("a SageMaker Ground Truth manifest", r"\.(manifest|jsonl?)$", '"source-ref"', "Convert it to COCO."),
        (
            "a CVAT backup",
            r"/(task|project)\.json$",
            r'"bug_tracker"\s*:',
            'Export the dataset as "CVAT for images" instead.',
        ),
        ("Open Images CSV", _CSV, r"\A.*\bImageID\b.*\b(LabelName|OriginalURL)\b", _FIFTYONE_HINT),
        ("TensorFlow or VoTT CSV", _CSV, r"(?i)\A.*\bxmin\b.*\bymax\b", "Export it as COCO or Pascal VOC instead."),
        ("LabelMe XML", _XML, "<pt>", "Export it as COCO, or convert it with Datumaro's `datum convert`."),
        ("KITTI tracking", _TEXT, r"\A\d+ -?\d+ [A-Za-z_]+( [-\d.]+){14}", "Convert it to MOT, with a labels.txt."),
        ("MOTS text", _TEXT, r"\A(\d+ ){5}\S*[A-Za-z]", "Use the MOT labels of the same sequences."),
        ("a MOTS mask", r"/instances/(\d+/)?\d+\.png$", "", "Use the MOT labels of the same sequences."),
        ("WIDER FACE", r"/wider_face_\w+\.txt$", "", _DATUMARO_HINT),
        ("TFRecord", r"\.(tfrecords?|record)(-\d+-of-\d+)?$", "", "Export it as COCO or Pascal VOC instead."),
        ("Parquet or Arrow", r"\.(parquet|arrow)$", "", "Write its images to files, and its boxes to a COCO file."),
        ("an archive", r"\.(zip|tar|tgz|gz|bz2|xz|7z|rar)$", "", "Extract it, and pass the directory."),
    )
)


def describe_unsupported_format(files: Iterable[str]) -> str | None:
    """Return a message about the first of `UNSUPPORTED_FORMATS` that one of the paths `files` has, or None."""
    files = list(files)
    samples_by_pattern: dict[str, list[tuple[str, str]]] = {}
    for name, path_pattern, content_pattern, hint in UNSUPPORTED_FORMATS:
        if path_pattern not in samples_by_pattern:
            matching_files = filter(re.compile(path_pattern, re.IGNORECASE).search, files)
            samples_by_pattern[path_pattern] = [
                (file, read_file_prefix(file, _PREFIX_BYTES))
                for _, file in zip(range(_MAX_FILES_PER_TYPE), matching_files)
            ]
        for file, prefix in samples_by_pattern[path_pattern]:
            if re.search(content_pattern, prefix):
                return f"{file} is {name}, which is not supported. {hint}"
    return None
