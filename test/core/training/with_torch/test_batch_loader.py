import numpy as np
import pytest

pytest.importorskip("torch")

from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.training.data.batch_loader import BatchLoader
from edgeyolo_core.training.recipe import Recipe
from fixtures.datasets import write_shapes_dataset


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return read_dataset(write_shapes_dataset(tmp_path_factory.mktemp("shapes"), train=6)).splits["train"]


def test_multi_scale_preserves_aspect_ratio(split):
    loader = BatchLoader(ResizedImageCache(split, (320, 160), 1), Recipe(batch=1, window=1, multi_scale=2))
    sizes_hw = {loader.create_batch(step, is_closing=False).pixels.shape[1:3] for step in range(40)}
    assert sorted(width for _, width in sizes_hw) == [256, 288, 320, 352, 384]
    assert all(abs(width / 2 - height) <= 16 for height, width in sizes_hw)


def test_random_shapes_changes_size_every_ten_steps_within_factor(split):
    recipe = Recipe(batch=1, window=1, mosaic=0, random_shapes=1.4)
    loader = BatchLoader(ResizedImageCache(split, (320, 320), 1), recipe)
    heights = [loader.create_batch(step, is_closing=False).pixels.shape[1] for step in range(400)]
    intervals = np.array(heights).reshape(-1, 10)
    assert (intervals == intervals[:, :1]).all()
    assert {256, 320, 416} <= set(heights) <= set(range(224, 449, 32))


@pytest.mark.parametrize("is_closing", [False, True])
def test_batch_sides_are_multiples_of_network_stride(split, is_closing):
    loader = BatchLoader(ResizedImageCache(split, (576, 320), 1), Recipe(batch=1, multi_scale=3), stride=64)
    assert {side % 64 for step in range(12) for side in loader.create_batch(step, is_closing).pixels.shape[1:3]} == {0}


def test_worker_epoch_contains_every_image_and_equals_main_process_batches(split):
    images = ResizedImageCache(split, (64, 64), 1)
    loader = BatchLoader(images, Recipe(batch=4, flip=0, hue=0, saturation=0, brightness=0))
    batches = loader.iterate_batches(2, is_closing=True, worker_count=1)
    samples = np.concatenate([next(batches).pixels for _ in range(loader.steps_per_epoch)])
    batches.close()
    assert {sample.tobytes() for sample in samples} == {images[index].tobytes() for index in range(6)}
    assert np.array_equal(samples[:4], loader.create_batch(2, is_closing=True).pixels)
    assert not np.array_equal(samples[:4], loader.create_batch(0, is_closing=True).pixels)
