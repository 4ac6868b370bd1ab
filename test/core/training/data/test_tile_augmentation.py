"""Samples for tiles, from a black 640x360 image with red squares."""

import cv2
import numpy as np
import pytest

from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_core.training.data.augmentation import AugmentationSettings
from edgeyolo_core.training.data.tile_augmentation import create_augmenter
from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.tile_size import format_tile_suggestion, resolve_size_and_tile
from fixtures.datasets import write_files

NO_JITTER = {"hue": 0, "saturation": 0, "brightness": 0, "scale_min": 1, "scale_max": 1}
SAMPLE_COUNT = 60


def create_split(directory, side, corners=((20, 20), (500, 220))):
    image = np.zeros((360, 640, 3), np.uint8)
    rows = []
    for left, top in corners:
        image[top : top + side, left : left + side, 2] = 255
        rows.append(f"0 {(left + side / 2) / 640} {(top + side / 2) / 360} {side / 640} {side / 360}\n")
    write_image(directory / "1.png", image)
    return read_dataset(write_files(directory, {"classes.txt": "a", "1.txt": "".join(rows)})).splits["train"]


def render_samples(split, tile=128, is_closing=False, **settings):
    """Yield the pixels and the boxes that are not ignored of samples for a 128x128 input."""
    images = ResizedImageCache(split, (128, 128), 1, tile)
    augmenter = create_augmenter(images, AugmentationSettings(**{**NO_JITTER, **settings}))
    for seed in range(SAMPLE_COUNT):
        canvas = np.empty((128, 128, 3), np.uint8)
        rng = np.random.default_rng(seed)
        if is_closing:
            labels = augmenter.render_letterboxed_sample(0, canvas, rng)
        else:
            labels = augmenter.render_augmented_sample(0, canvas, 1.0, rng)
        yield canvas, labels.xyxy[~labels.ignored]


def list_long_sides(samples):
    return np.concatenate([(xyxy[:, 2:] - xyxy[:, :2]).max(1) for _, xyxy in samples])


@pytest.mark.parametrize(
    ("tile", "expected_wh"), [(0, [128, 72]), (64, [640, 360]), (256, [320, 180]), (800, [128, 72])]
)
def test_cache_reduces_image_only_as_much_as_its_tiles(tmp_path, tile, expected_wh):
    images = ResizedImageCache(create_split(tmp_path, 20), (128, 128), 1, tile)
    assert list(images[0].shape[1::-1]) == expected_wh


@pytest.mark.parametrize(
    "options",
    [{"mosaic": 0, "scale_min": 0.5}, {"mosaic": 1}, {"mosaic": 1, "mixup": 1}, {"tile": 256}, {"is_closing": True}],
)
def test_boxes_cover_exactly_the_objects(tmp_path, options):
    box_count = 0
    for canvas, xyxy in render_samples(create_split(tmp_path, 20), **options):
        is_red = canvas[..., 2].astype(int) - canvas[..., 1] > 20
        is_labeled = np.zeros((128, 128), np.uint8)
        for left, top, right, bottom in xyxy.round().astype(int):
            assert is_red[top + 1 : bottom - 1, left + 1 : right - 1].all()
            is_labeled[top:bottom, left:right] = 1
            box_count += 1
        # Only fragments of under a quarter of an object are ignored.
        unlabeled = (is_red & ~cv2.dilate(is_labeled, np.ones((3, 3))).astype(bool)).astype(np.uint8)
        assert (cv2.connectedComponentsWithStats(unlabeled)[2][1:, 4] < 220).all()
    assert box_count > SAMPLE_COUNT / 2


@pytest.mark.parametrize("is_closing", [False, True])
@pytest.mark.parametrize(("tile", "expected_side"), [(128, 20), (64, 40), (256, 10)])
def test_small_objects_have_scale_of_tile(tmp_path, tile, expected_side, is_closing):
    sides = list_long_sides(render_samples(create_split(tmp_path, 20), tile, is_closing, mosaic=0))
    # Inference magnifies adapted tiles slightly. In the full frame, a side is 4 pixels.
    assert expected_side <= np.median(sides[sides > 5]) < 1.25 * expected_side


def test_large_objects_are_often_seen_in_full_frame(tmp_path):
    sides = list_long_sides(render_samples(create_split(tmp_path, 300, [(20, 20)]), mosaic=0))
    assert np.isclose(sides, 60).sum() > SAMPLE_COUNT / 4


def test_image_without_objects_gives_background_crops(tmp_path):
    split = create_split(tmp_path, 20, [])
    assert not any(len(xyxy) for _, xyxy in render_samples(split))


@pytest.mark.parametrize(
    ("overrides", "model_tile", "expected"),
    [
        ({}, 0, ((416, 416), 0)),
        ({"tile": 500}, 0, ((512, 512), 500)),
        ({"tile": 320, "size": "640x384"}, 0, ((640, 384), 320)),
        ({}, 208, ((416, 416), 208)),
        ({"tile": 208}, 208, ((416, 416), 208)),
        ({"tile": 0}, 208, ((416, 416), 0)),
    ],
)
def test_resolve_size_and_tile_defaults_to_model_and_native_resolution(overrides, model_tile, expected):
    assert resolve_size_and_tile(Recipe(**overrides), (416, 416), model_tile) == expected


@pytest.mark.parametrize(("side", "input_side", "is_expected"), [(20, 320, True), (40, 320, False), (10, 640, False)])
def test_tile_is_suggested_only_if_input_size_makes_objects_tiny(tmp_path, side, input_side, is_expected):
    suggestion = format_tile_suggestion(create_split(tmp_path, side), (input_side, input_side))
    assert (
        "100% of the objects are under 16 px in an input of 320x320. Set tile=320" in str(suggestion)
    ) == is_expected
    assert bool(suggestion) == is_expected
