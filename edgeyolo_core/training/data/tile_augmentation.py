"""Training samples for tiled inference: crops at the scale of a tile, and some at that of the full frame."""

from __future__ import annotations

import cv2
import numpy as np

from edgeyolo_core.common.settings import DEFAULT_STRIDE
from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.imaging.letterbox import PAD_VALUE
from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes
from edgeyolo_core.training.data.affine_warp import (
    SampleLabels,
    Tile,
    concatenate_labels,
    create_scale_matrix,
    create_translation_matrix,
    warp_tiles,
)
from edgeyolo_core.training.data.augmentation import AugmentationSettings, Augmenter
from edgeyolo_core.training.tile_size import compute_tile_layouts

# The other crops have a uniformly random position, so that regions without objects are seen too.
_OBJECT_CROP_PROBABILITY = 0.75
# An object that is longer than this fraction of a tile is usually cut by its border, so the full frame must detect it.
_LARGE_OBJECT_FRACTION = 0.5


def create_augmenter(
    images: ResizedImageCache, settings: AugmentationSettings, stride: int = DEFAULT_STRIDE
) -> Augmenter:
    """Return the augmenter with `settings` that suits `images`, for a network whose largest stride is `stride`."""
    return TileAugmenter(images, settings, stride) if images.tile else Augmenter(images, settings)


class TileAugmenter(Augmenter):
    """Renders samples from `images` at the scales at which inference with `images.tile` and `stride` runs them.

    An epoch has one sample for each network input of inference: every tile, and every full frame.

    Raises:
        BadFrame: An image needs too many tiles.
    """

    def __init__(self, images: ResizedImageCache, settings: AugmentationSettings, stride: int) -> None:
        super().__init__(images, settings)
        layouts = compute_tile_layouts(self._split, images.size_wh, images.tile, stride)
        self.samples_per_image = np.array([1 + layout.tile_count if layout else 1 for layout in layouts])
        self._frame_scales = self._split.compute_input_scales(images.size_wh)
        self._tile_scales = [
            np.divide(layout.input_wh, layout.tile_wh).min() if layout else frame_scale
            for layout, frame_scale in zip(layouts, self._frame_scales)
        ]

    def compute_closing_wh(self, image_index: int, max_wh: tuple[int, int], stride: int) -> tuple[int, int]:
        """Return `max_wh`, the size of a tile, whatever `image_index` and `stride`."""
        return max_wh

    def render_letterboxed_sample(self, image_index: int, canvas: np.ndarray, rng: np.random.Generator) -> SampleLabels:
        """Fill `canvas` with a tile or the full frame of `image_index`, with only color jitter and flip from `rng`."""
        center_xy, is_full_frame = self._sample_view(image_index, rng)
        if is_full_frame:
            return super().render_letterboxed_sample(image_index, canvas, rng)
        scale = self._tile_scales[image_index] * max(canvas.shape[:2]) / max(self._images.size_wh)
        labels = self._render_crop(image_index, canvas, center_xy, create_scale_matrix(scale, scale), rng)
        return self._apply_color_jitter_and_flip(canvas, labels, rng)

    def _render_single_image(
        self, image_index: int, canvas: np.ndarray, scale: float, rng: np.random.Generator
    ) -> SampleLabels:
        center_xy, is_full_frame = self._sample_view(image_index, rng)
        scale *= (self._frame_scales if is_full_frame else self._tile_scales)[image_index]
        return self._render_crop(image_index, canvas, center_xy, self._sample_linear_matrix(scale, rng), rng)

    def _render_mosaic(
        self, image_index: int, canvas: np.ndarray, scale: float, rng: np.random.Generator
    ) -> SampleLabels:
        """Fill each quadrant around a random center with a crop. Whole images would show only their corners."""
        x, y = (rng.uniform(0.25, 0.75, 2) * canvas.shape[1::-1]).astype(int).tolist()
        quadrants = (canvas[:y, :x], canvas[:y, x:], canvas[y:, :x], canvas[y:, x:])
        image_indices = rng.permutation([image_index, *rng.integers(len(self._split), size=3)]).tolist()
        labels = []
        for index, quadrant, origin_xy in zip(image_indices, quadrants, ((0, 0), (x, 0), (0, y), (x, y))):
            quadrant_labels = self._render_single_image(index, quadrant, scale, rng)
            labels.append(quadrant_labels._replace(xyxy=quadrant_labels.xyxy + origin_xy * 2))
        return concatenate_labels(labels)

    def _add_mixup_image(
        self, image_index: int, canvas: np.ndarray, weight: float, rng: np.random.Generator
    ) -> SampleLabels:
        """Blend in a crop, since the objects of an uncropped image would shrink to a few pixels."""
        layer = np.empty_like(canvas)
        labels = self._render_single_image(image_index, layer, 1.0, rng)
        cv2.addWeighted(canvas, 1, layer, weight, -weight * PAD_VALUE, dst=canvas)
        return labels

    def _sample_view(self, image_index: int, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
        """Return a point that the sample must show, in source pixels, and whether it has the full frame's scale."""
        rows = self._split.get_box_slice(image_index)
        xyxy = self._split.xyxy[rows][~self._split.ignored[rows]]
        is_full_frame = rng.random() < 1 / self.samples_per_image[image_index]
        if not len(xyxy) or rng.random() >= _OBJECT_CROP_PROBABILITY:
            return rng.random(2) * self._split.sizes_wh[image_index], is_full_frame
        box = xyxy[rng.integers(len(xyxy), size=1)]
        is_large = compute_box_sizes(box).max() > _LARGE_OBJECT_FRACTION * self._images.tile
        # Half of a large object's samples remain tiles, which see its fragments in inference too.
        return compute_box_centers(box)[0], is_full_frame or (is_large and rng.random() < 0.5)

    def _render_crop(
        self, image_index: int, canvas: np.ndarray, point_xy: np.ndarray, matrix: np.ndarray, rng: np.random.Generator
    ) -> SampleLabels:
        """Fill `canvas` with a random crop that contains `point_xy`. The linear `matrix` maps source pixels to it."""
        canvas_wh = np.array(canvas.shape[1::-1])
        source_wh = self._split.sizes_wh[image_index]
        crop_wh = canvas_wh / np.sqrt(np.linalg.det(matrix))
        # The crop stays inside the image, or contains it if it is larger.
        limits = np.sort([crop_wh / 2, source_wh - crop_wh / 2], 0)
        center_xy = np.clip(point_xy + rng.uniform(-0.5, 0.5, 2) * crop_wh, *limits)
        to_source = create_scale_matrix(*(source_wh / self._images.sizes_wh[image_index]))
        to_canvas = create_translation_matrix(*(canvas_wh / 2)) @ matrix @ create_translation_matrix(*-center_xy)
        return warp_tiles(
            canvas, self._images, [Tile(image_index, 0, 0)], to_canvas @ to_source, self._settings.polygons
        )
