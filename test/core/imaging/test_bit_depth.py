import numpy as np
import pytest

from edgeyolo_core.imaging import tone_curve
from edgeyolo_core.imaging.bit_depth import BitDepthConverter


@pytest.fixture(autouse=True, params=["default", "remap"])
def _lookup_implementation(request, monkeypatch):
    if request.param == "remap":
        monkeypatch.setattr(tone_curve, "_has_16_bit_lut", lambda: False)


def create_noise(seed=0):
    return np.random.RandomState(seed).normal(0, 4, (240, 320))


def create_scene(seed=0):
    """Return a thermal image in centikelvin, rising from 15 C on the left to 35 C on the right."""
    return np.linspace(28815, 30815, 320) + create_noise(seed)


def convert_mono(image, converter=None):
    return (converter or BitDepthConverter()).convert_to_8_bits(image.astype(np.uint16), is_mono=True).astype(float)


def convert_colors(values):
    converter = BitDepthConverter()
    return [converter.convert_to_8_bits(np.full((4, 4, 3), value, np.uint16), is_mono=False).max() for value in values]


@pytest.mark.parametrize(
    ("row_count", "low", "high", "min_contrast"),
    [
        (1, 57315, 57315, 200),
        (1, 0, 0, 200),
        (150, 0, 0, 200),
        (100, 16383, 16383, 200),
        (100, 65535, 65535, 200),
        (8, 35000, 39000, 140),
        (36, 40000, 65000, 90),
    ],
)
def test_outlier_region_preserves_scene_contrast(row_count, low, high, min_contrast):
    image = create_scene()
    image[:row_count] = np.linspace(low, high, 320)
    columns = convert_mono(image)[row_count:].mean(axis=0)
    assert columns[-1] - columns[0] > min_contrast
    assert np.abs(columns - np.linspace(columns[0], columns[-1], 320)).max() < 20


def test_warm_object_on_uniform_background_keeps_its_detail():
    image = 27000 + create_noise()
    image[100:140, 100:120] = np.linspace(30000, 30700, 40)[:, None]
    gray = convert_mono(image)
    assert gray[:100].mean() < 40
    assert gray[:100].std() < 15
    assert gray[100, 110] > gray[:100].mean() + 30
    assert gray[139, 110] > gray[100, 110] + 80


def test_warm_object_keeps_its_detail_between_cold_background_and_fire():
    image = 27000 + create_noise()
    image[100:160, 100:130] += np.linspace(3000, 3700, 60)[:, None]
    image[:48, :48] = np.linspace(45000, 65000, 48)
    gray = convert_mono(image)
    # A linear stretch would give the object 700 / 38000 of 255 levels, which is 5.
    assert gray[159, 110] - gray[100, 110] > 50


def test_object_below_clipped_fraction_stays_brighter_than_noise():
    image = 27000 + create_noise()
    image[101:105, 101:104] = 30500
    gray = convert_mono(image)
    assert gray[102, 102] == 255
    assert gray[:100].max() < 100


def test_blinking_warm_region_does_not_make_the_scene_flicker():
    converter = BitDepthConverter()
    means = []
    for index in range(12):
        image = create_scene(index)
        image[:3] = 30815 + 200 * (index % 2)
        means.append(convert_mono(image, converter)[3:].mean())
    # A stretch of each frame on its own would alternate between 127 and 116.
    assert np.abs(np.diff(means)).max() < 3


def test_corrupt_mono_frame_does_not_affect_next_frame():
    converter = BitDepthConverter()
    convert_mono(np.random.RandomState(0).randint(0, 65536, (240, 320)), converter)
    assert np.abs(convert_mono(create_scene(), converter).mean(axis=0) - np.linspace(0, 255, 320)).max() < 3


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([4095, 60000, 4095], 255),
        ([60000, 4095], 255),
        ([4095, *[60000] * 50, 2048], 128),
        ([16383, 16383, 60000, 16383], 255),
        ([60000, 60000, *[16383] * 100], 255),
        ([4095, 4095, *[1000] * 50], 62),
    ],
)
def test_color_white_level_follows_the_bit_depth_and_ignores_corrupt_frames(values, expected):
    assert convert_colors(values)[-1] == expected


def test_invalid_region_does_not_darken_a_12_bit_color_frame():
    image = np.full((40, 40, 3), 2048, np.uint16)
    image[:10] = 65535
    assert BitDepthConverter().convert_to_8_bits(image, is_mono=False)[[0, -1], 0, 0].tolist() == [255, 128]


def test_textured_scene_gets_over_half_of_gray_levels_beside_smooth_sky():
    image = 29815 + 1000 * np.sin(np.arange(320) / 10) + create_noise()
    image[:120] = np.linspace(23000, 26000, 120)[:, None] + create_noise()[:120]
    # A linear stretch would give the scene 2000 / 7815 of 255 levels, which is 65.
    assert np.ptp(convert_mono(image)[120:]) > 128


@pytest.mark.parametrize("shape", [(4, 1), (1, 4), (1, 1, 3), (4, 1, 3), (5, 4, 3)])
def test_fixed_levels_apply_to_every_channel_of_a_tiny_image(shape):
    image = np.full(shape, 1400, np.uint16)
    assert np.array_equal(
        BitDepthConverter((1000, 2000)).convert_to_8_bits(image, is_mono=len(shape) == 2), np.full(shape, 102)
    )
