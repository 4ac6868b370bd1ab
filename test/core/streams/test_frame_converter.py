from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import pytest

from edgeyolo_core.imaging.image_reader import orient_lazy_image
from edgeyolo_core.streams.video.frame_converter import FrameConverter

BT709, UNSPECIFIED, BT2020 = 1, 2, 9
LIMITED_RANGE, FULL_RANGE = 1, 2


def create_uniform_frame(yuv, pixel_format, colorspace, color_range):
    frame = av.VideoFrame(330, 182, pixel_format)
    frame.colorspace, frame.color_range = colorspace, color_range
    for plane, value in zip(frame.planes, yuv):
        plane.update(bytes([value]) * plane.buffer_size)
    return frame


def create_textured_frame(pixel_format="yuv420p", seed=0):
    generator = np.random.default_rng(seed)
    color = cv2.resize(generator.integers(60, 190, (6, 10, 3), np.uint8), (650, 362))
    texture = generator.integers(0, 50, (362, 650, 1), np.uint8)
    return av.VideoFrame.from_ndarray(color + texture, "bgr24").reformat(format=pixel_format)


def test_full_and_reduced_images_use_declared_color_matrix_and_range():
    converter = FrameConverter("camera")
    # The YUV values of RGB (200, 40, 90), from the equations of each standard.
    for yuv, *color_format in [
        ((96, 126, 195), "yuv420p", UNSPECIFIED, LIMITED_RANGE),
        ((83, 134, 196), "yuv420p", BT709, LIMITED_RANGE),
        ((78, 135, 206), "yuv420p", BT709, FULL_RANGE),
        ((89, 130, 197), "yuv444p", BT2020, LIMITED_RANGE),
        ((94, 126, 204), "yuvj422p", UNSPECIFIED, FULL_RANGE),
    ]:
        image = converter.create_lazy_image(create_uniform_frame(yuv, *color_format))
        for size_wh in [(64, 36), (330, 182)]:
            pixels = image.decode_at_least(size_wh)
            assert pixels.shape[1::-1] == size_wh
            assert np.abs(pixels.astype(int) - (90, 40, 200)).max() <= 3, (color_format, size_wh)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj422p", "yuv444p", "yuv420p10le", "nv12", "rgb24"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_reduced_image_matches_resized_full_image(pixel_format, orientation):
    image = FrameConverter("camera").create_lazy_image(create_textured_frame(pixel_format))
    image = orient_lazy_image(image, orientation)
    size_wh = (72, 128) if orientation == 6 else (128, 72)
    reduced = cv2.resize(image.decode_at_least(size_wh), size_wh)
    full = image.decode_full_size()
    assert full.shape[1::-1] == image.size_wh == ((362, 650) if orientation == 6 else (650, 362))
    difference = cv2.absdiff(reduced, cv2.resize(full, size_wh))
    assert difference.mean() < 1
    assert difference.max() <= 6


def test_images_of_one_stream_decode_concurrently():
    frames = [create_textured_frame(seed=seed) for seed in range(8)]
    expected = [FrameConverter("camera").create_lazy_image(frame).decode_full_size() for frame in frames]
    images = list(map(FrameConverter("camera").create_lazy_image, frames))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda image: image.decode_full_size(), images)), expected)
