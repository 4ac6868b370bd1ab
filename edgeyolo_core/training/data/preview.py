"""An image grid of augmented training samples, for `edgeyolo dataset --preview`."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.datasets.dataset import ANY_CLASS, Split
from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.training.data.tile_augmentation import create_augmenter
from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.visualization.annotation import annotate, create_image_grid

_SAMPLE_COUNT = 16


def render_augmentation_preview(
    split: Split, classes: tuple[str, ...], recipe: Recipe, size_wh: tuple[int, int], tile: int = 0
) -> np.ndarray:
    """Return a BGR grid of annotated samples of `split`, as `recipe` augments them at the input size `size_wh`.

    `classes` has the name of each class id, and `tile` is the resolved tile size.
    """
    augmenter = create_augmenter(ResizedImageCache(split, size_wh, tile=tile), recipe)
    rng = np.random.default_rng(recipe.seed)
    width, height = recipe.compute_window_wh(size_wh)
    tiles = []
    for image_index in np.resize(rng.permutation(len(split)), _SAMPLE_COUNT).tolist():
        canvas = np.empty((height, width, 3), np.uint8)
        labels = augmenter.render_augmented_sample(image_index, canvas, 1.0, rng)
        class_id = np.where(labels.ignored, len(classes), labels.class_id)
        detections = Detections(labels.xyxy, np.ones(len(class_id)), class_id, (*classes, "(ignored)"))
        # The region of an unlabeled class would only outline its image.
        is_drawn = ~labels.ignored | (labels.class_id == ANY_CLASS)
        tiles.append(annotate(canvas, detections.select_rows(is_drawn), with_scores=False))
    return create_image_grid(tiles)
