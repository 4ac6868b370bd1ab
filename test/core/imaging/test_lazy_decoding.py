from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from edgeyolo_core import BadFrame, Detector
from edgeyolo_core.imaging.encodings import decode_image_message
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.imaging.lazy_decoding import create_lazy_image
from edgeyolo_core.imaging.letterbox import apply_letterbox

PHOTO = cv2.imread(str(SAMPLE_IMAGE_PATH))
# OpenCV 4.2 supports reduced decoding only for files, and decodes a buffer at full size.
CAN_REDUCE = not cv2.__version__.startswith("4.2.")


def create_jpeg_message(size_wh, format_field="bgr8; jpeg compressed bgr8", is_gray=False, options=()):
    image = cv2.resize(PHOTO[..., 0] if is_gray else PHOTO, size_wh)
    return SimpleNamespace(format=format_field, data=cv2.imencode(".jpg", image, list(options))[1].tobytes())


def letterbox_to_canvas(image):
    canvas = np.empty((96, 160, 3), np.uint8)
    return apply_letterbox(image, canvas), canvas.astype(int)


@pytest.mark.parametrize("size_wh", [(333, 201), (160, 96), (50, 40)])
@pytest.mark.parametrize(
    ("encoding", "pixel_bytes"), [("bgr8", 3), ("rgb8", 3), ("bgra8", 4), ("rgba8", 4), ("mono8", 1), ("mono16", 2)]
)
def test_lazy_image_matches_eager_decoding_for_raw_encodings(encoding, pixel_bytes, size_wh):
    width, height = size_wh
    step = size_wh[0] * pixel_bytes + 3
    data = np.random.RandomState(0).bytes(step * height)
    message = SimpleNamespace(encoding=encoding, width=width, height=height, step=step, is_bigendian=0, data=data)
    image = create_lazy_image(message)
    letterbox, canvas = letterbox_to_canvas(image)
    eager_letterbox, eager_canvas = letterbox_to_canvas(decode_image_message(message))
    assert letterbox == eager_letterbox
    assert np.array_equal(canvas, eager_canvas)
    assert np.array_equal(image.decode_full_size(), decode_image_message(message))


@pytest.mark.parametrize(
    ("size_wh", "decoded_wh"),
    [((1280, 720), (160, 90)), ((1272, 720), (318, 180)), ((642, 360), (321, 180)), ((641, 360), (641, 360))],
)
def test_lazy_jpeg_uses_largest_reduction_that_divides_both_sides(size_wh, decoded_wh):
    image = create_lazy_image(create_jpeg_message(size_wh))
    assert image.decode_at_least((160, 90)).shape[1::-1] == (decoded_wh if CAN_REDUCE else size_wh)
    assert image.size_wh == image.decode_full_size().shape[1::-1] == size_wh


@pytest.mark.parametrize(
    "jpeg_options",
    [
        {},
        {"format_field": "jpeg"},
        {"format_field": "rgb8; jpeg compressed rgb8"},
        {"format_field": "mono8; jpeg compressed mono8", "is_gray": True},
        {"options": (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)},
    ],
)
def test_reduced_jpeg_matches_downscaled_full_image(jpeg_options):
    message = create_jpeg_message((640, 360), **jpeg_options)
    full_image = decode_image_message(message)
    letterbox, canvas = letterbox_to_canvas(create_lazy_image(message))
    assert letterbox == letterbox_to_canvas(full_image)[0]
    interpolation = cv2.INTER_AREA if CAN_REDUCE else cv2.INTER_LINEAR
    error, shifted_error = (
        np.abs(canvas[:90] - cv2.resize(np.roll(full_image, shift, 1), (160, 90), interpolation=interpolation)).mean()
        for shift in (0, 1)
    )
    assert error < min(2, shifted_error)


def test_lazy_bayer_jpeg_is_decoded_at_full_size():
    message = create_jpeg_message((640, 360), "bayer_rggb8; jpeg compressed bayer_rggb8", is_gray=True)
    assert np.array_equal(create_lazy_image(message).decode_at_least((160, 90)), decode_image_message(message))


def test_lazy_jpeg_size_ignores_thumbnail_and_exif_orientation():
    message = create_jpeg_message((640, 360))
    thumbnail = create_jpeg_message((32, 32)).data
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\1\x01\x12\0\3\0\0\0\1\0\6\0\0\0\0\0\0" + thumbnail
    message.data = message.data[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2, "big") + exif + message.data[2:]
    image = create_lazy_image(message)
    assert image.size_wh == (640, 360)
    assert image.decode_at_least((160, 90)).shape == ((90, 160, 3) if CAN_REDUCE else (360, 640, 3))


@pytest.mark.parametrize("length", [0, 1, 2, 10, 170, 200, 20_000, -2])
def test_truncated_jpeg_raises_bad_frame(spot_model, length, cpu_backend):
    message = create_jpeg_message((1280, 720))
    message.data = message.data[:length]
    with pytest.raises(BadFrame, match="is truncated"):
        Detector(spot_model, backend=cpu_backend).preprocess(create_lazy_image(message))


def test_zero_padded_jpeg_without_end_marker_is_decoded():
    jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), 200, np.uint8))[1].tobytes()
    image = create_lazy_image(SimpleNamespace(format="jpeg", data=jpeg[:-2] + bytes(64))).decode_full_size()
    assert (image.shape, image.min(), image.max()) == ((48, 64, 3), 200, 200)
