"""Formats dataset statistics as text tables."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from edgeyolo_core.datasets.dataset import Dataset, Split

# Bins of sqrt(box area). Objects under 8 px, one cell at the finest stride, are hard to detect. The rest are COCO's.
_SIZE_BIN_EDGES = (0, 8, 32, 96, np.inf)
_SIZE_BIN_NAMES = ("under 8 px", "8 to 32 px", "32 to 96 px", "96 px and more")


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Format `rows` as plain text, with the first column left-aligned and the others right-aligned."""
    cells = [[str(cell) for cell in row] for row in rows]
    first_width, *other_widths = (max(map(len, column)) for column in zip(*cells))
    lines = ("  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], other_widths)]) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def format_dataset_summary(dataset: Dataset, size_wh: tuple[int, int], tile: int = 0) -> str:
    """Return a table of the image and object counts in each split of `dataset`.

    Objects are counted by class, and by their size in a network input of `size_wh` pixels, which shows a tile if
    `tile` is set.
    """
    splits = list(dataset.splits.values())
    class_count = len(dataset.classes)
    counts_by_class = [np.bincount(split.class_id[~split.ignored], minlength=class_count) for split in splits]
    counts_by_size = [_count_objects_by_size(split, size_wh, tile) for split in splits]
    tile_note = f" with tile={tile}" if tile else ""
    empty_cells = [""] * len(splits)
    rows: list[Sequence[object]] = [
        ["", *dataset.splits],
        ["Images", *map(len, splits)],
        ["  without objects", *map(_count_background_images, splits)],
        ["Crowds and ignored regions", *((split.ignored & ~split.is_unlabeled_class).sum() for split in splits)],
        ["Objects", *(counts.sum() for counts in counts_by_class)],
        ["  with a polygon", *(np.count_nonzero(np.diff(split.polygon_spans[~split.ignored])) for split in splits)],
        ["By class", *empty_cells],
        *([f"  {name}", *counts] for name, *counts in zip(dataset.classes, *counts_by_class)),
        [f"By size, in an input of {size_wh[0]}x{size_wh[1]}{tile_note}", *empty_cells],
        *([f"  {name}", *counts] for name, *counts in zip(_SIZE_BIN_NAMES, *counts_by_size)),
    ]
    noun = "classes" if class_count > 1 else "class"
    heading = f"{dataset.name}: {dataset.format}, {class_count} {noun}"
    return "\n".join([heading, *filter(None, [dataset.model_labeling]), "", format_table(rows)])


def find_classes_without_training_labels(dataset: Dataset) -> list[str]:
    """Return the classes of `dataset` with no object in the train split, or an empty list without that split."""
    train = dataset.splits.get("train")
    if not train:
        return []
    labeled_ids = set(train.class_id[~train.ignored].tolist())
    return [name for class_id, name in enumerate(dataset.classes) if class_id not in labeled_ids]


def _count_background_images(split: Split) -> int:
    return len(split) - len(np.unique(split.box_image_indices[~split.ignored]))


def _count_objects_by_size(split: Split, size_wh: tuple[int, int], tile: int) -> np.ndarray:
    sizes_px = np.sqrt(split.compute_input_box_sizes(size_wh, tile).prod(1))
    return np.histogram(sizes_px[~split.ignored], _SIZE_BIN_EDGES)[0]
