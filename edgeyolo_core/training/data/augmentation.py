"""Data augmentation: Enhanced Mosaic & Mixup, CutMix, affine warps, color jitter and flips. See docs/training.md."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edgeyolo_core.common.settings import BOOLEAN, Settings, define_setting, require_integer, require_number
from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.imaging.letterbox import PAD_VALUE, apply_letterbox, compute_adaptive_input_wh
from edgeyolo_core.training.data.affine_warp import (
    SampleLabels,
    Tile,
    concatenate_labels,
    create_scale_matrix,
    create_translation_matrix,
    transform_labels,
    warp_tiles,
)
from edgeyolo_core.training.data.cutmix import apply_cutmix

_FRACTION = require_number(0, 1)
_SCALE = require_number(0.05, 10)
# The corner of each mosaic image that lies on the mosaic center, as a fraction of its width and height.
_MOSAIC_CORNERS = ((1, 1), (0, 1), (1, 0), (0, 0))


@dataclass(frozen=True)
class AugmentationSettings(Settings):
    """The recipe keys that control data augmentation."""

    mosaic: float = define_setting(0.75, _FRACTION, "The probability that a sample consists of four-image mosaics.")
    mosaic_groups: int = define_setting(1, require_integer(1, 8), "The number of mosaics blended into such a sample.")
    mixup: float = define_setting(0.0, _FRACTION, "The probability of blending one uncropped image into the mosaics.")
    cutmix: float = define_setting(0.0, _FRACTION, "The probability of pasting a patch of another image on a sample.")
    scale_min: float = define_setting(0.6, _SCALE, "The minimum random scale factor.")
    scale_max: float = define_setting(1.4, _SCALE, "The maximum random scale factor.")
    rotate: float = define_setting(0.0, require_number(0, 180), "The maximum rotation, in degrees.")
    shear: float = define_setting(0.0, require_number(0, 40), "The maximum shear, in degrees.")
    translate: float = define_setting(0.2, _FRACTION, "The maximum translation, as a fraction of the input size.")
    hue: float = define_setting(0.0138, _FRACTION, "The maximum hue shift, as a fraction of the hue circle.")
    saturation: float = define_setting(0.6, _FRACTION, "The maximum relative change in saturation.")
    brightness: float = define_setting(0.6, _FRACTION, "The maximum relative change in brightness.")
    flip: float = define_setting(
        0.5, _FRACTION, "The probability of a horizontal flip. Set 0 if classes distinguish left from right."
    )
    polygons: bool = define_setting(True, BOOLEAN, "Derive a warped object's bounding box from its polygon, if any.")


class Augmenter:
    """Renders training samples from `images` according to `settings`.

    A sample depends only on the arguments of the call, so any process can reproduce it.

    Attributes:
        samples_per_image: The number of samples in an epoch that have each image as their primary one.
    """

    def __init__(self, images: ResizedImageCache, settings: AugmentationSettings) -> None:
        self._images = images
        self._settings = settings
        self._split = images.split
        self._labeled_image_indices = np.unique(self._split.box_image_indices[~self._split.ignored])
        self.samples_per_image = np.ones(len(self._split), int)

    def compute_closing_wh(self, image_index: int, max_wh: tuple[int, int], stride: int) -> tuple[int, int]:
        """Return the smallest multiple of `stride` that holds the letterboxed sample of `image_index` in `max_wh`."""
        return compute_adaptive_input_wh(self._split.get_size_wh(image_index), max_wh, stride)

    def render_augmented_sample(
        self, image_index: int, canvas: np.ndarray, scale: float, rng: np.random.Generator
    ) -> SampleLabels:
        """Fill `canvas` with a fully augmented sample, and return its labels.

        Args:
            image_index: The index of the sample's primary image in the split.
            canvas: The BGR destination. It may be smaller than the input size.
            scale: An additional scale factor, for multi-scale training.
            rng: The source of all randomness.
        """
        if rng.random() < self._settings.mosaic:
            labels = self._render_blended_mosaics(image_index, canvas, scale, rng)
        else:
            labels = self._render_single_image(image_index, canvas, scale, rng)
        if self._settings.cutmix and rng.random() < self._settings.cutmix:
            source = np.empty_like(canvas)
            source_labels = self._render_single_image(int(rng.integers(len(self._split))), source, scale, rng)
            canvas_wh = np.array(canvas.shape[1::-1])
            patch_wh = (canvas_wh * rng.uniform(0.3, 0.7, 2)).astype(int)
            top_left = rng.integers(canvas_wh - patch_wh + 1)
            patch_xyxy = np.concatenate([top_left, top_left + patch_wh])
            labels = apply_cutmix(canvas, labels, source, source_labels, patch_xyxy)
        return self._apply_color_jitter_and_flip(canvas, labels, rng)

    def render_letterboxed_sample(self, image_index: int, canvas: np.ndarray, rng: np.random.Generator) -> SampleLabels:
        """Letterbox the image at `image_index` into `canvas` as inference does, and return its labels.

        Only color jitter and flip are applied, with random values from `rng`.
        """
        content_wh = apply_letterbox(self._images[image_index], canvas).content_wh
        matrix = create_scale_matrix(*(content_wh / self._split.sizes_wh[image_index]))
        labels = transform_labels(self._split, [(image_index, matrix)], content_wh, use_polygons=False)
        return self._apply_color_jitter_and_flip(canvas[: content_wh[1], : content_wh[0]], labels, rng)

    def _render_blended_mosaics(
        self, image_index: int, canvas: np.ndarray, scale: float, rng: np.random.Generator
    ) -> SampleLabels:
        mosaic_count = self._settings.mosaic_groups
        has_mixup_image = rng.random() < self._settings.mixup and len(self._labeled_image_indices) > 0
        weights = sample_blend_weights(mosaic_count + 1 if has_mixup_image else mosaic_count, rng)
        mixup_weight = weights[mosaic_count:].sum()
        labels = [self._render_mosaic(image_index, canvas, scale, rng)]
        layer = np.empty_like(canvas)
        # The first blend also adds the padding around the mixup image, which then needs only its own region blended.
        canvas_weight, offset = weights[0], mixup_weight * PAD_VALUE
        for weight in weights[1:mosaic_count]:
            labels.append(self._render_mosaic(int(rng.integers(len(self._split))), layer, scale, rng))
            cv2.addWeighted(canvas, canvas_weight, layer, weight, offset, dst=canvas)
            canvas_weight, offset = 1, 0
        if has_mixup_image:
            if mosaic_count == 1:
                cv2.convertScaleAbs(canvas, canvas, canvas_weight, offset)
            labels.append(
                self._add_mixup_image(int(rng.choice(self._labeled_image_indices)), canvas, mixup_weight, rng)
            )
        return concatenate_labels(labels)

    def _render_single_image(
        self, image_index: int, canvas: np.ndarray, scale: float, rng: np.random.Generator
    ) -> SampleLabels:
        centering = create_translation_matrix(*(-self._images.sizes_wh[image_index] / 2))
        matrix = self._sample_affine_matrix(canvas, scale, rng) @ centering
        return warp_tiles(canvas, self._images, [Tile(image_index, 0, 0)], matrix, self._settings.polygons)

    def _render_mosaic(
        self, image_index: int, canvas: np.ndarray, scale: float, rng: np.random.Generator
    ) -> SampleLabels:
        mosaic_matrix = self._sample_affine_matrix(canvas, scale, rng)
        center = rng.uniform(-0.5, 0.5, 2) * self._images.size_wh
        image_indices = rng.permutation([image_index, *rng.integers(len(self._split), size=3)])
        tiles = [
            Tile(index, *(-self._images.sizes_wh[index] * corner).tolist())
            for index, corner in zip(image_indices.tolist(), _MOSAIC_CORNERS)
        ]
        matrix = mosaic_matrix @ create_translation_matrix(*center)
        return warp_tiles(canvas, self._images, tiles, matrix, self._settings.polygons)

    def _add_mixup_image(
        self, image_index: int, canvas: np.ndarray, weight: float, rng: np.random.Generator
    ) -> SampleLabels:
        """Blend in the EdgeYOLO paper's last image, which is not cropped and so keeps all its objects.

        It replaces the padding that `canvas` already contains with the same `weight`.
        """
        canvas_wh = np.array(canvas.shape[1::-1])
        image_wh = self._images.sizes_wh[image_index]
        size_wh = np.maximum(image_wh * (canvas_wh / image_wh).min() * rng.uniform(0.5, 1), 1).astype(int)
        left, top = rng.integers(canvas_wh - size_wh + 1).tolist()
        width, height = size_wh.tolist()
        region = canvas[top : top + height, left : left + width]
        resized = cv2.resize(self._images[image_index], (width, height))
        cv2.addWeighted(region, 1, resized, weight, -weight * PAD_VALUE, dst=region)
        scaling = create_scale_matrix(*(size_wh / self._split.sizes_wh[image_index]))
        matrix = create_translation_matrix(left, top) @ scaling
        return transform_labels(self._split, [(image_index, matrix)], canvas_wh.tolist(), use_polygons=False)

    def _sample_affine_matrix(self, canvas: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
        """Return a random affine transform that maps the origin to a point near the center of `canvas`."""
        matrix = self._sample_linear_matrix(scale, rng)
        offset = rng.uniform(-self._settings.translate, self._settings.translate, 2) * self._images.size_wh * scale
        return create_translation_matrix(*(np.array(canvas.shape[1::-1]) / 2 + offset)) @ matrix

    def _sample_linear_matrix(self, scale: float, rng: np.random.Generator) -> np.ndarray:
        """Return a random scaling around the factor `scale`, followed by a random rotation and shear."""
        settings = self._settings
        total_scale = scale * rng.uniform(settings.scale_min, settings.scale_max)
        angle = math.radians(rng.uniform(-settings.rotate, settings.rotate))
        shear_x, shear_y = np.tan(np.radians(rng.uniform(-settings.shear, settings.shear, 2)))
        cos = total_scale * math.cos(angle)
        sin = total_scale * math.sin(angle)
        rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        shear = np.array([[1, shear_x, 0], [shear_y, 1, 0], [0, 0, 1]])
        return shear @ rotation

    def _apply_color_jitter_and_flip(
        self, canvas: np.ndarray, labels: SampleLabels, rng: np.random.Generator
    ) -> SampleLabels:
        settings = self._settings
        limits = (settings.hue, settings.saturation, settings.brightness)
        hue, saturation, brightness = rng.uniform(-1, 1, 3) * limits
        cv2.transform(canvas, create_color_matrix(hue, 1 + saturation, 1 + brightness), dst=canvas)
        if rng.random() >= settings.flip:
            return labels
        cv2.flip(canvas, 1, dst=canvas)
        xyxy = labels.xyxy.copy()
        xyxy[:, [0, 2]] = canvas.shape[1] - labels.xyxy[:, [2, 0]]
        return labels._replace(xyxy=xyxy)


def sample_blend_weights(layer_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return random weights from `rng` that sum to 1.

    Each is at least `0.5 / layer_count`, so labeled objects stay visible.
    """
    return 0.5 / layer_count + 0.5 * rng.dirichlet([2.0] * layer_count)


def create_color_matrix(hue_shift: float, saturation: float, brightness: float) -> np.ndarray:
    """Return a 3x3 BGR matrix for HSV jitter, which costs a seventh of a conversion to HSV and back.

    Args:
        hue_shift: The rotation around the gray axis, as a fraction of a full circle.
        saturation: The factor for the distance from the gray axis.
        brightness: The factor for all channels.
    """
    gray_projection = np.full((3, 3), 1 / 3)
    quarter_rotation = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]]) / math.sqrt(3)
    angle = 2 * math.pi * hue_shift
    chroma_rotation = math.cos(angle) * (np.eye(3) - gray_projection) + math.sin(angle) * quarter_rotation
    return brightness * (gray_projection + saturation * chroma_rotation)
