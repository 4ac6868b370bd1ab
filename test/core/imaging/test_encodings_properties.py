"""Compare raw image decoding with each encoding's definition, computed without OpenCV."""

from contextlib import suppress
from types import SimpleNamespace

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgeyolo_core import BadFrame
from edgeyolo_core.imaging.bit_depth import BitDepthConverter
from edgeyolo_core.imaging.encodings import ENCODINGS, ImageLayout, decode_depth, decode_image_message
from edgeyolo_core.imaging.lazy_decoding import create_lazy_image

SIDES = st.integers(1, 12)
PADDINGS = st.integers(0, 5)
RANDOM_STATES = st.integers(0, 999).map(np.random.RandomState)
# The indices of the blue, green and red channels, and the channel count.
CHANNELS = {
    **dict.fromkeys(("bgr{}", "{}UC3"), ([0, 1, 2], 3)),
    **dict.fromkeys(("bgra{}", "{}UC4"), ([0, 1, 2], 4)),
    **dict.fromkeys(("mono{}", "{}UC1"), ([0, 0, 0], 1)),
    "rgb{}": ([2, 1, 0], 3),
    "rgba{}": ([2, 1, 0], 4),
}


def pad_rows(values, padding, is_bigendian=False):
    rows = np.ascontiguousarray(values, values.dtype.newbyteorder(">" if is_bigendian else "<"))
    return np.pad(rows.reshape(len(rows), -1).view(np.uint8), ((0, 0), (0, padding)), constant_values=201)


def create_raw_message(encoding, size_wh, planes, is_bigendian=False):
    width, height = size_wh
    data = b"".join(plane.tobytes() for plane in planes)
    step = planes[0].shape[1]
    return SimpleNamespace(
        encoding=encoding, width=width, height=height, step=step, is_bigendian=is_bigendian, data=data
    )


def compute_decoding_error(message, expected):
    image = decode_image_message(message, BitDepthConverter((0, 65535)))
    assert np.array_equal(create_lazy_image(message, BitDepthConverter((0, 65535))).decode_full_size(), image)
    assert image.shape == expected.shape
    return np.abs(image - expected)


@given(st.sampled_from(list(CHANNELS)), st.sampled_from([8, 16]), SIDES, SIDES, PADDINGS, st.booleans(), RANDOM_STATES)
def test_color_and_mono_encodings_match_definition(name, bits, width, height, padding, is_bigendian, random_state):
    order, channel_count = CHANNELS[name]
    values = random_state.randint(0, 1 << bits, (height, width, channel_count)).astype(f"u{bits // 8}")
    message = create_raw_message(
        name.format(bits), (width, height), [pad_rows(values, padding, is_bigendian)], is_bigendian
    )
    assert compute_decoding_error(message, values[..., order] / (1 if bits == 8 else 257)).max() < 0.51


@given(st.sampled_from(["rggb", "bggr", "gbrg", "grbg"]), st.sampled_from([8, 16]), SIDES, SIDES, PADDINGS, st.data())
def test_uniform_bayer_mosaic_decodes_to_its_color(pattern, bits, width, height, padding, data):
    width += 2
    height += 2
    is_bigendian = data.draw(st.booleans())
    color = {name: data.draw(st.integers(0, (1 << bits) - 1)) for name in "bgr"}
    mosaic = np.array([[color[pattern[y % 2 * 2 + x % 2]] for x in range(width)] for y in range(height)])
    rows = pad_rows(mosaic.astype(f"u{bits // 8}"), padding, is_bigendian)
    expected = np.tile(list(color.values()), (height, width, 1)) / (1 if bits == 8 else 257)
    message = create_raw_message(f"bayer_{pattern}{bits}", (width, height), [rows], is_bigendian)
    assert compute_decoding_error(message, expected).max() < 0.51


@given(
    st.sampled_from(["yuv422", "uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21", "nv24"]),
    SIDES,
    SIDES,
    PADDINGS,
    RANDOM_STATES,
)
def test_yuv_encodings_match_bt601(encoding, width, height, padding, random_state):
    horizontal_subsampling = 1 if encoding == "nv24" else 2
    vertical_subsampling = 2 if encoding in ("nv12", "nv21") else 1
    y = random_state.randint(16, 236, (height * vertical_subsampling, width * horizontal_subsampling)).astype(np.uint8)
    u, v = random_state.randint(16, 241, (2, height, width)).astype(np.uint8)
    if encoding.startswith("nv"):
        chroma = np.dstack([v, u] if encoding == "nv21" else [u, v])
        planes = [pad_rows(y, padding), pad_rows(chroma, padding * 2 // horizontal_subsampling)]
    else:
        even = y[:, ::2]
        odd = y[:, 1::2]
        planes = [pad_rows(np.dstack([even, u, odd, v] if "yuy" in encoding else [u, even, v, odd]), padding)]
    luma = (y - 16.0) / 219
    cb, cr = ((c.repeat(vertical_subsampling, 0).repeat(horizontal_subsampling, 1) - 128.0) / 224 for c in (u, v))
    blue = luma + 1.772 * cb
    red = luma + 1.402 * cr
    expected = np.dstack([blue, (luma - 0.299 * red - 0.114 * blue) / 0.587, red]).clip(0, 1) * 255
    assert compute_decoding_error(create_raw_message(encoding, y.shape[::-1], planes), expected).max() < 1.5


@given(
    st.sampled_from([("16UC1", "u2", 0.001), ("32FC1", "f4", 1)]), SIDES, SIDES, PADDINGS, st.booleans(), RANDOM_STATES
)
def test_decode_depth_returns_values_and_unit(depth_format, width, height, padding, is_bigendian, random_state):
    encoding, dtype, expected_unit_m = depth_format
    depth = random_state.uniform(0, 65_000, (height, width)).astype(dtype)
    message = create_raw_message(encoding, (width, height), [pad_rows(depth, padding, is_bigendian)], is_bigendian)
    values, meters_per_unit = decode_depth(message.data, ImageLayout.from_message(message))
    assert (values.tolist(), meters_per_unit) == (depth.tolist(), expected_unit_m)


@given(st.integers(1, 96), st.integers(1, 96), st.sampled_from([1, 2, 4, 8]), SIDES, SIDES)
def test_reduced_jpeg_meets_minimum_size_without_cropping(width, height, factor, min_width, min_height):
    def create_ramp(width, height):
        return np.dstack([np.add.outer((np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width) * 120] * 3)

    width *= factor
    height *= factor
    jpeg = cv2.imencode(".jpg", create_ramp(width, height).round().astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 100])[1]
    image = create_lazy_image(SimpleNamespace(format="jpeg", data=jpeg.tobytes())).decode_at_least(
        (min_width, min_height)
    )
    assert image.shape[0] >= min(height, min_height)
    assert image.shape[1] >= min(width, min_width)
    assert np.abs(image - create_ramp(*image.shape[1::-1])).max() < 3


UINT32_VALUES = st.integers(0, 6) | st.integers(0, 2**32 - 1)


@given(
    st.sampled_from([*ENCODINGS, "32FC1", "RGB8"]) | st.text(max_size=5),
    SIDES | UINT32_VALUES,
    SIDES | UINT32_VALUES,
    st.data(),
)
def test_arbitrary_raw_message_decodes_to_its_size_or_raises_bad_frame(encoding, width, height, data):
    step = data.draw(st.integers(1, 9).map(lambda size: size * width) | st.integers(0, 99) | UINT32_VALUES)
    length = data.draw(st.sampled_from([1, 1.5, 3]).map(lambda planes: int(planes * step * height)) | UINT32_VALUES)
    content = data.draw(RANDOM_STATES).bytes(min(length, 4000))
    message = SimpleNamespace(encoding=encoding, width=width, height=height, step=step, data=content)
    message.is_bigendian = data.draw(st.integers(0, 255))
    with suppress(BadFrame):
        assert decode_depth(content, ImageLayout.from_message(message))[0].shape == (height, width)
    for decode in (decode_image_message, lambda message: create_lazy_image(message).decode_full_size()):
        with suppress(BadFrame):
            image = decode(message)
            assert (image.shape, image.dtype) == ((height, width, 3), np.uint8)
