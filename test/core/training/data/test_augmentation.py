import math

import cv2
import numpy as np
import pytest

from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_core.training.data.affine_warp import create_translation_matrix, transform_labels
from edgeyolo_core.training.data.augmentation import (
    AugmentationSettings,
    Augmenter,
    create_color_matrix,
    sample_blend_weights,
)
from fixtures.datasets import write_files

DIAMOND = np.array([[100, 20], [140, 60], [100, 100], [60, 60]])
NO_COLOR_JITTER = {"hue": 0, "saturation": 0, "brightness": 0}


@pytest.fixture
def split(tmp_path):
    """One 240x160 image of a red diamond on black, labeled with a polygon."""
    image = np.zeros((160, 240, 3), np.uint8)
    cv2.fillPoly(image, [DIAMOND * 2 - 1], (0, 0, 255), shift=1)
    write_image(tmp_path / "1.png", image)
    label = "0 " + " ".join(map(str, (DIAMOND / (240, 160)).ravel()))
    return read_dataset(write_files(tmp_path, {"classes.txt": "a", "1.txt": label})).splits["train"]


def compute_red_excess(canvas):
    return canvas[..., 2].astype(int) - canvas[..., 1]


def render_samples(split, canvas_wh, size_wh=(192, 128), scale=1.0, sample_count=30, **settings):
    augmenter = Augmenter(ResizedImageCache(split, size_wh, 1), AugmentationSettings(**NO_COLOR_JITTER, **settings))
    for seed in range(sample_count):
        canvas = np.empty((canvas_wh[1], canvas_wh[0], 3), np.uint8)
        yield canvas, augmenter.render_augmented_sample(0, canvas, scale, np.random.default_rng(seed))


@pytest.mark.parametrize(("canvas_wh", "size_wh", "scale"), [((192, 96), (192, 128), 1), ((96, 160), (128, 224), 1.4)])
def test_augmented_boxes_match_objects_after_mosaic_warp_and_flip(split, canvas_wh, size_wh, scale):
    checked_count = 0
    for canvas, labels in render_samples(split, canvas_wh, size_wh, scale, mosaic=0.7, rotate=45, shear=10):
        blobs = cv2.connectedComponentsWithStats((compute_red_excess(canvas) > 127).astype(np.uint8))[2][1:]
        blobs_xyxy = np.column_stack([blobs[:, :2], blobs[:, :2] + blobs[:, 2:4]])
        for xyxy in labels.xyxy[~labels.ignored]:
            assert np.abs(blobs_xyxy - xyxy).max(1).min() < 2.5
            checked_count += 1
        for blob_xyxy in blobs_xyxy[blobs[:, 4] > 20]:
            assert np.abs(labels.xyxy - blob_xyxy).max(1).min() < 4
    assert checked_count > 20


@pytest.mark.parametrize(("use_polygons", "expected_side"), [(True, 40 * math.sqrt(2)), (False, 80 * math.sqrt(2))])
def test_transform_labels_keeps_rotated_box_tight_with_polygon(split, use_polygons, expected_side):
    cos_45 = math.sqrt(0.5)
    rotation = np.array([[cos_45, cos_45, 0], [-cos_45, cos_45, 0], [0, 0, 1]])
    matrix = create_translation_matrix(100, 100) @ rotation @ create_translation_matrix(-100, -60)
    (xyxy,) = transform_labels(split, [(0, matrix)], (200, 200), use_polygons).xyxy
    assert xyxy == pytest.approx([100 - expected_side / 2] * 2 + [100 + expected_side / 2] * 2, abs=0.01)


@pytest.mark.parametrize(("width", "expected"), [(120, [False]), (70, [True]), (50, [])])
def test_transform_labels_ignores_heavily_cropped_object(split, width, expected):
    assert transform_labels(split, [(0, np.eye(3))], (width, 200), use_polygons=False).ignored.tolist() == expected


@pytest.mark.parametrize(("groups", "mixup"), [(1, 0), (2, 0), (2, 1), (4, 1)])
def test_each_mosaic_group_adds_four_visible_images(split, groups, mixup):
    settings = {"mosaic": 1, "mosaic_groups": groups, "mixup": mixup}
    no_cropping = {"scale_min": 0.25, "scale_max": 0.25, "translate": 0}
    for canvas, labels in render_samples(split, (192, 128), sample_count=10, **settings, **no_cropping):
        assert len(labels.xyxy) == 4 * groups + mixup
        x, y = ((labels.xyxy[:, :2] + labels.xyxy[:, 2:]) / 2).astype(int).T
        assert compute_red_excess(canvas)[y, x].min() >= 255 * 0.5 / (groups + mixup) - 2


@pytest.mark.parametrize(("groups", "mixup"), [(1, 1), (2, 0), (2, 1), (3, 1)])
def test_blend_of_equal_layers_preserves_intensity(split, groups, mixup):
    write_image(split.get_image_path(0), np.full((160, 240, 3), 114, np.uint8))
    for canvas, _ in render_samples(split, (192, 128), sample_count=5, mosaic=1, mosaic_groups=groups, mixup=mixup):
        assert 113 <= canvas.min() <= canvas.max() <= 115


def test_blend_weights_vary_and_sum_to_one():
    weights = np.array([sample_blend_weights(3, np.random.default_rng(seed)) for seed in range(200)])
    assert weights.sum(1) == pytest.approx(1)
    assert 1 / 6 <= weights.min() < 0.2
    assert weights.max() > 0.5


def test_letterboxed_sample_flips_content_but_not_padding(split):
    augmenter = Augmenter(ResizedImageCache(split, (120, 120)), AugmentationSettings(**NO_COLOR_JITTER, flip=1))
    canvas = np.empty((64, 120, 3), np.uint8)
    (xyxy,) = augmenter.render_letterboxed_sample(0, canvas, np.random.default_rng(0)).xyxy
    assert xyxy == pytest.approx([40, 8, 72, 40], abs=0.01)
    assert canvas[24, 56].tolist() == [0, 0, 255]
    assert (canvas[:, 96:] == 114).all()


@pytest.mark.parametrize(
    ("hsv_change", "expected_bgr"),
    [((0, 1, 1), (0, 0, 240)), ((1 / 3, 1, 1), (0, 240, 0)), ((0, 0, 1), (80, 80, 80)), ((0, 1, 0.5), (0, 0, 120))],
)
def test_color_matrix_changes_hue_saturation_and_brightness_of_red(hsv_change, expected_bgr):
    assert create_color_matrix(*hsv_change) @ (0, 0, 240) == pytest.approx(expected_bgr, abs=1e-9)


def test_cutmix_pastes_objects_with_their_labels(split):
    box_counts = []
    for canvas, labels in render_samples(split, (192, 128), mosaic=0, cutmix=1):
        is_unlabeled = compute_red_excess(canvas) > 127
        for left, top, right, bottom in labels.xyxy.astype(int):
            is_unlabeled[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2] = False
        assert not is_unlabeled.any()
        box_counts.append(len(labels.xyxy))
    assert box_counts.count(2) > 10
