"""Adds frames and their labels to a new or existing COCO dataset, without changing anything that it has."""

from __future__ import annotations

import filecmp
import json
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, Generator, Iterable, Mapping, Sequence

import cv2
import numpy as np

from edgeyolo_core.common.atomic_write import replace_atomically, translate_write_errors
from edgeyolo_core.common.text_io import normalize_name
from edgeyolo_core.datasets.coco_writer import convert_xyxy_to_xywh
from edgeyolo_core.datasets.formats.coco_annotations import parse_integer
from edgeyolo_core.datasets.frame_names import UNLABELED_KEY, format_frame_name, parse_frame_name
from edgeyolo_core.labeling.existing_dataset import DatasetLayout, read_coco_content
from edgeyolo_core.labeling.labeler import FrameLabels, LabelingResult
from edgeyolo_core.labeling.recordings import Recording, SelectedFrame

_MAX_PENDING_IMAGES = 2


class DatasetWriter:
    """Stages the images of `frames` in `staging_directory`, and then commits them to the dataset at `layout`.

    Replacing the annotation file is the commit point. Until then, no reader sees a new image.

    Attributes:
        staged_paths: The JPEG file of each of `frames`, from `stage_images` until `commit_frames`.
    """

    def __init__(self, layout: DatasetLayout, frames: Sequence[SelectedFrame], staging_directory: Path) -> None:
        self._layout = layout
        self._frames = frames
        self._sizes_wh: list[tuple[int, int]] = []
        self.staged_paths = [staging_directory / f"{index}.jpg" for index in range(len(frames))]

    def stage_images(self, images: Iterable[np.ndarray]) -> Generator[np.ndarray, None, None]:
        """Yield the BGR `images` of the frames, while other threads write them to `staged_paths`."""
        pending: deque[Future[None]] = deque()
        with ThreadPoolExecutor(_MAX_PENDING_IMAGES, "encode") as pool:
            for image, path in zip(images, self.staged_paths):
                if len(pending) == _MAX_PENDING_IMAGES:
                    pending.popleft().result()
                pending.append(pool.submit(_write_jpeg, path, image))
                self._sizes_wh.append((image.shape[1], image.shape[0]))
                yield image
            for future in pending:
                future.result()

    def commit_frames(
        self, result: LabelingResult, classes: Sequence[str], existing_names: Mapping[Recording, str | None]
    ) -> None:
        """Move the staged images into the dataset, and add them to its annotation file. Undo that on an exception.

        Args:
            result: The labels. Without any `frames`, the images are marked as unlabeled.
            classes: The names of the categories that the file must have.
            existing_names: The name of each recording of which the dataset already has frames.
        """
        layout = self._layout
        recording_names = self._assign_recording_names(existing_names)
        file_names = [_format_file_name(frame, recording_names[frame.recording]) for frame in self._frames]
        recording_names = {recording: name or recording.default_name for recording, name in recording_names.items()}
        is_append = layout.annotation_file.exists()
        with ExitStack() as rollback:
            for staged_path, file_name in zip(self.staged_paths, file_names):
                path = layout.image_directory / file_name
                if not path.exists():
                    rollback.callback(path.unlink, missing_ok=True)
                    # A new dataset is flushed with its directory.
                    with replace_atomically(path, fsync=is_append) as temporary_path:
                        staged_path.replace(temporary_path)
            # Read only now, so that corrections that were saved during labeling are kept.
            content = read_coco_content(layout.annotation_file) if is_append else {"info": {}, "licenses": []}
            category_ids = _add_categories(content, classes)
            image_ids = self._add_images(content, file_names, recording_names, is_labeled=bool(result.frames))
            _add_annotations(content, dict(zip(image_ids, result.frames)), category_ids)
            self._add_provenance(content, result, recording_names)
            with replace_atomically(layout.annotation_file, fsync=is_append) as temporary_path:
                with translate_write_errors(layout.annotation_file):
                    temporary_path.write_text(json.dumps(content))
                # The images must stay even if an error follows the rename.
                rollback.pop_all()

    def _assign_recording_names(self, existing_names: Mapping[Recording, str | None]) -> dict[Recording, str]:
        """Return a name for each recording, which no other recording has, and with which no file is overwritten."""
        listed_names = {path.name.lower() for path in self._layout.image_paths}
        used_names = {frame_name.recording for frame_name in map(parse_frame_name, listed_names) if frame_name}
        names: dict[Recording, str] = {}

        def is_available(frame: SelectedFrame, staged_path: Path, name: str) -> bool:
            path = self._layout.image_directory / _format_file_name(frame, name)
            # An identical, unlisted file is from an interrupted run.
            is_free = not path.exists() or filecmp.cmp(path, staged_path, shallow=False)
            return is_free and path.name.lower() not in listed_names

        for recording, group in groupby(zip(self._frames, self.staged_paths), lambda item: item[0].recording):
            items = list(group)
            existing_name = existing_names.get(recording)
            new_names = chain([recording.default_name], (f"{recording.default_name}-{number}" for number in count(2)))
            candidates = chain(
                [existing_name] if existing_name is not None and existing_name not in names.values() else [],
                (name for name in new_names if name.lower() not in used_names),
            )
            name = next(name for name in candidates if all(is_available(*item, name) for item in items))
            names[recording] = name
            used_names.add(name.lower())
        return names

    def _add_images(
        self, content: dict[str, Any], file_names: list[str], recording_names: dict[Recording, str], is_labeled: bool
    ) -> range:
        records = content.setdefault("images", [])
        first_id = _find_next_id(records)
        for image_id, frame, file_name, (width, height) in zip(
            count(first_id), self._frames, file_names, self._sizes_wh
        ):
            record = {
                "id": image_id,
                "file_name": self._layout.file_name_prefix + file_name,
                "width": width,
                "height": height,
                "recording": recording_names[frame.recording],
                "frame_index": frame.frame_index,
            }
            records.append(record if is_labeled else {**record, UNLABELED_KEY: True})
        return range(first_id, first_id + len(file_names))

    def _add_provenance(
        self, content: dict[str, Any], result: LabelingResult, recording_names: dict[Recording, str]
    ) -> None:
        content["recordings"] = [
            *(content.get("recordings") or ()),
            *(
                {
                    "name": name,
                    "source": recording.source_name,
                    "description": result.description,
                    "parameters": result.parameters,
                    "frame_indices": [frame.frame_index for frame in self._frames if frame.recording is recording],
                }
                for recording, name in recording_names.items()
            ),
        ]
        info = content["info"] = content.get("info") or {}
        if isinstance(info, dict):
            previous = str(info.get("description") or "")
            entry = result.description
            if self._layout.image_paths:
                entry = f"{', '.join(recording_names.values())}: {entry}"
            if entry not in previous:
                info["description"] = f"{previous}; {entry}" if previous else entry


def _write_jpeg(path: Path, image: np.ndarray) -> None:
    with translate_write_errors(path):
        path.write_bytes(cv2.imencode(".jpg", image)[1].tobytes())


def _format_file_name(frame: SelectedFrame, recording_name: str) -> str:
    return format_frame_name(recording_name, frame.frame_index, frame.image_path.stem if frame.image_path else "")


def _find_next_id(records: Iterable[dict[str, Any]]) -> int:
    """Return an integer above every numeric id of `records`. Some tools write ids as strings."""
    max_id = 0
    for record in records:
        with suppress(KeyError, TypeError, ValueError):
            max_id = max(max_id, parse_integer(record["id"]))
    return max_id + 1


def _add_categories(content: dict[str, Any], classes: Sequence[str]) -> dict[str, Any]:
    """Add those of `classes` that `content` lacks, and return the id of every category by name."""
    records = content.setdefault("categories", [])
    category_ids = {normalize_name(str(record["name"])): record["id"] for record in records}
    for name in classes:
        if name not in category_ids:
            category_ids[name] = _find_next_id(records)
            records.append({"id": category_ids[name], "name": name, "supercategory": ""})
    return category_ids


def _add_annotations(
    content: dict[str, Any], labels_by_image_id: dict[int, FrameLabels], category_ids: dict[str, Any]
) -> None:
    records = content["annotations"] = content.get("annotations") or []
    annotation_ids = count(_find_next_id(records))
    for image_id, labels in labels_by_image_id.items():
        for is_crowd, detections in enumerate((labels.boxes, labels.ignored)):
            if not detections:
                continue
            bboxes = convert_xyxy_to_xywh(detections.xyxy.astype(float)).round(2).tolist()
            records += [
                {
                    "id": next(annotation_ids),
                    "image_id": image_id,
                    "category_id": category_ids[name],
                    "bbox": bbox,
                    "area": round(bbox[2] * bbox[3], 2),
                    "iscrowd": is_crowd,
                    "segmentation": [],
                    "score": round(score, 4),
                }
                for name, bbox, score in zip(detections.names, bboxes, detections.score.tolist())
            ]
