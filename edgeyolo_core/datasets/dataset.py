"""The format-independent representation of a loaded and validated dataset."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Sequence

import numpy as np

from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.text_io import escape_control_characters, normalize_name, normalize_unicode
from edgeyolo_core.datasets.holdout import HOLDOUT_VERSION, select_holdout
from edgeyolo_core.structures.boxes import compute_box_sizes

ANY_CLASS = -1
"""The class id of an ignored region that applies to all classes."""
GAP_SPLIT = "gap"
"""The split of the video frames between a holdout and the training frames, which are not used."""
READER_CHANGE_HINT = (
    "If the files are unchanged, an earlier version misread their rotated boxes, masks, keypoints or split lists."
)
"""Appended to the error for a stored fingerprint that differs from `Dataset.compute_fingerprint`."""
_MAX_LISTED_PROBLEMS = 20
_REMOVED_CLASS = ANY_CLASS - 1


@dataclass(frozen=True, eq=False)
class Split:
    """The images and labels of one split, in flat arrays that forked worker processes use without copying."""

    files: np.ndarray
    """(images,) paths as bytes."""
    image_ids: np.ndarray
    """(images,) each image's COCO id, or else its 1-based index, as JSON text."""
    sizes_wh: np.ndarray
    """(images, 2) in pixels, after EXIF orientation."""
    box_offsets: np.ndarray
    """(images + 1,) the index of each image's first row in the per-box arrays below."""
    xyxy: np.ndarray
    """(boxes, 4) in pixels of the EXIF-oriented image, clipped to it."""
    class_id: np.ndarray
    ignored: np.ndarray
    """(boxes,) true for a crowd or an ignored region, which is neither a positive nor a negative sample."""
    area: np.ndarray
    """(boxes,) in square pixels: the annotated object area if there is one, else the box area."""
    polygon_spans: np.ndarray
    """(boxes, 2) start and stop index into `polygon_points`, which are equal for a box without a polygon."""
    polygon_points: np.ndarray
    """(points, 2) in pixels."""
    category_ids: dict[str, int] | None = None
    """The category id of each class name, if the split's label files define ids and agree on them."""

    def __len__(self) -> int:
        return len(self.files)

    def get_image_path(self, image_index: int) -> Path:
        """Return the path of the image file at `image_index`."""
        return Path(os.fsdecode(self.files[image_index]))

    def get_file_names(self) -> list[bytes]:
        """Return the images' base names in Unicode NFC, since a copy to or from macOS changes the normal form."""
        return [os.fsencode(normalize_unicode(os.fsdecode(os.path.basename(file)))) for file in self.files]

    def get_size_wh(self, image_index: int) -> tuple[int, int]:
        """Return the EXIF-oriented width and height in pixels of the image at `image_index`."""
        return int(self.sizes_wh[image_index, 0]), int(self.sizes_wh[image_index, 1])

    def get_box_slice(self, image_index: int) -> slice:
        """Return the slice of the per-box arrays that belongs to the image at `image_index`."""
        return slice(self.box_offsets[image_index], self.box_offsets[image_index + 1])

    @property
    def box_image_indices(self) -> np.ndarray:
        """The image index of each box, with shape (boxes,)."""
        return np.repeat(np.arange(len(self)), np.diff(self.box_offsets))

    @cached_property
    def is_unlabeled_class(self) -> np.ndarray:
        """The mask of the ignored regions of one class that cover their image, in which that class is not labeled."""
        has_full_size = (compute_box_sizes(self.xyxy) == self.sizes_wh[self.box_image_indices]).all(1)
        return has_full_size & self.ignored & (self.class_id != ANY_CLASS)

    def mark_unlabeled_classes(self, class_ids: Sequence[int]) -> Split:
        """Return a split in which each image has an `is_unlabeled_class` region for each of `class_ids`."""
        rows = self.box_offsets[1:].repeat(len(class_ids))
        sizes_wh = self.sizes_wh.repeat(len(class_ids), 0)
        return replace(
            self,
            box_offsets=self.box_offsets + len(class_ids) * np.arange(len(self) + 1),
            xyxy=np.insert(self.xyxy, rows, np.hstack([np.zeros_like(sizes_wh), sizes_wh]), 0),
            class_id=np.insert(self.class_id, rows, np.tile(class_ids, len(self))),
            ignored=np.insert(self.ignored, rows, True),
            area=np.insert(self.area, rows, sizes_wh.prod(1)),
            polygon_spans=np.insert(self.polygon_spans, rows, 0, 0),
        )

    def compute_input_scales(self, input_wh: tuple[int, int], tile: int = 0) -> np.ndarray:
        """Return each image's input pixels per source pixel, in a network input of `input_wh`.

        With a `tile` size, that is the scale of a nominal tile, unless the whole image has a larger one.
        """
        return np.maximum((input_wh / self.sizes_wh).min(1), max(input_wh) / tile if tile else 0)

    def compute_input_box_sizes(self, input_wh: tuple[int, int], tile: int = 0) -> np.ndarray:
        """Return each box's width and height at the `compute_input_scales` of `input_wh` and `tile`."""
        return compute_box_sizes(self.xyxy) * self.compute_input_scales(input_wh, tile)[self.box_image_indices, None]

    def select_subset(self, image_mask: np.ndarray, box_mask: np.ndarray | bool = True) -> Split:
        """Return a split with the images in the boolean `image_mask`, and those of their boxes in `box_mask`."""
        image_indices = self.box_image_indices
        box_mask = image_mask[image_indices] & box_mask
        box_counts = np.bincount(image_indices[box_mask], minlength=len(self))[image_mask]
        return replace(
            self,
            files=self.files[image_mask],
            image_ids=self.image_ids[image_mask],
            sizes_wh=self.sizes_wh[image_mask],
            box_offsets=np.concatenate([[0], np.cumsum(box_counts)]),
            xyxy=self.xyxy[box_mask],
            class_id=self.class_id[box_mask],
            ignored=self.ignored[box_mask],
            area=self.area[box_mask],
            polygon_spans=self.polygon_spans[box_mask],
        )

    def remap_classes(self, new_ids: Sequence[int | None]) -> Split:
        """Return a split in which class `i` has the id `new_ids[i]`, or has no boxes if that is None."""
        # The extra last element is the one that ANY_CLASS (-1) indexes.
        id_mapping = np.array([*(_REMOVED_CLASS if new_id is None else new_id for new_id in new_ids), ANY_CLASS])
        remapped = replace(self, class_id=id_mapping.astype(np.int32)[self.class_id])
        return remapped.select_subset(np.ones(len(self), bool), remapped.class_id != _REMOVED_CLASS)


class TooFewImagesError(UserError):
    """The dataset called `name` has no validation split, and cannot be divided."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has no validation split, and too few images to create one. Add images.")


@dataclass
class DatasetProblems:
    """The error and warning messages that loading a dataset produced."""

    errors: list[str] = field(default_factory=list)
    """Invalid labels and images. Training and evaluation reject a dataset that has any."""
    warnings: list[str] = field(default_factory=list)
    """Labels and files that were corrected or skipped."""


def format_problem_list(messages: Sequence[str]) -> str:
    """Join the first 20 `messages` with newlines, followed by a count of the omitted ones."""
    lines = list(messages[:_MAX_LISTED_PROBLEMS])
    omitted_count = len(messages) - len(lines)
    if omitted_count:
        lines.append(f"... and {omitted_count} more, which `edgeyolo dataset` lists.")
    return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A dataset's classes, splits and validation results, as `read_dataset` returns them."""

    path: Path
    """The absolute path of the directory or file that the user passed, or of the first of `parts`."""
    format: str
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    """Each class's id in the label files. If the files disagree, the first one that defines the class applies."""
    splits: dict[str, Split]
    """Any of train, val, test and `GAP_SPLIT`. Images without an assigned split are in train."""
    problems: DatasetProblems
    model_labeling: str = ""
    """The label files' statement that a model made the labels, and which one. Empty if there is none."""
    listed_images: dict[Path, dict[str, str]] = field(default_factory=dict)
    """For each COCO file, the verbatim `file_name` of each image by its path, including those that are in no split."""
    parts: tuple[Dataset, ...] = ()
    """The datasets that `merge_datasets` combined into this one, if there were several."""

    @property
    def name(self) -> str:
        """The display name, which is the same for a directory and for its data.yaml."""
        if self.parts:
            return " + ".join(part.name for part in self.parts)
        if self.path.suffix.lower() == ".json" or (self.path.suffix.lower() == ".xml" and self.path.is_file()):
            return escape_control_characters(f"{self.path.parent.name}/{self.path.name}")
        return escape_control_characters(self.path.name if self.path.is_dir() else self.path.parent.name)

    def get_parts(self) -> tuple[Dataset, ...]:
        """Return the datasets that this one was merged from, or else only itself."""
        return self.parts or (self,)

    def raise_on_errors(self) -> None:
        """Raise a `UserError` that lists `problems.errors`, if there are any."""
        if errors := self.problems.errors:
            noun = "label or image" if len(errors) == 1 else "labels or images"
            raise UserError(f"{self.name} has {len(errors)} invalid {noun}:\n{format_problem_list(errors)}")

    def get_image_directories(self) -> set[Path]:
        """Return the resolved directories that contain the images of all splits."""
        directories = {os.path.dirname(file) for split in self.splits.values() for file in split.files}
        return {Path(os.fsdecode(directory)).resolve() for directory in directories}

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 digest of the image names and labels of train and val, independent of their directory.

        Checkpoints and search.json store the digest, so the hashed bytes must not change.
        """
        digest = hashlib.sha256()
        for split in (self.splits["train"], self.splits["val"]):
            digest.update(b"/".join(split.get_file_names()))
            for array in (split.box_offsets, split.xyxy, split.class_id, split.ignored):
                digest.update(array.tobytes())
        return digest.hexdigest()

    def compute_identifier(self) -> str:
        """Return a MinHash of the image names, which is stable when the dataset is renamed or slightly extended."""
        names = (name for split in self.splits.values() for name in split.get_file_names())
        return min(hashlib.sha256(name).hexdigest() for name in names)[:12]

    def select_classes(self, names: Sequence[str]) -> Dataset:
        """Return a dataset with only the classes in `names`, in that order. Other objects become background.

        Raises:
            UserError: If a name is not one of `classes`.
        """
        names = [normalize_name(name) for name in names]
        for name in names:
            if name not in self.classes:
                hint = format_suggestion(name, self.classes) or f" It has: {', '.join(self.classes)}."
                raise UserError(f"classes contains {name!r}, which is not a class of {self.name}.{hint}")
        return self.align_classes(tuple(dict.fromkeys(names)))

    def align_classes(self, classes: tuple[str, ...]) -> Dataset:
        """Return a dataset with exactly `classes`, without the boxes of any other. A new class has category id 0."""
        class_ids = {name: class_id for class_id, name in enumerate(classes)}
        new_ids = [class_ids.get(name) for name in self.classes]
        category_ids = dict(zip(self.classes, self.category_ids))
        return replace(
            self,
            classes=classes,
            category_ids=tuple(category_ids.get(name, 0) for name in classes),
            splits={split_name: split.remap_classes(new_ids) for split_name, split in self.splits.items()},
        )

    def ensure_validation_split(self, holdout_version: int = HOLDOUT_VERSION) -> Dataset:
        """Return the dataset itself if it has a val split, and otherwise a copy with part of train held out as val.

        To evaluate a model, take `holdout_version` from `get_holdout_version`.

        Raises:
            TooFewImagesError: If train has too few images to be divided.
        """
        if "val" in self.splits or "train" not in self.splits:
            return self
        train = self.splits["train"]
        is_train, is_val = select_holdout(train, holdout_version)
        if not (is_train.any() and is_val.any()):
            raise TooFewImagesError(self.name)
        masks = {"train": is_train, "val": is_val, GAP_SPLIT: ~(is_train | is_val)}
        new_splits = {name: train.select_subset(mask) for name, mask in masks.items() if mask.any()}
        return replace(self, splits={**self.splits, **new_splits})
