import cv2
import numpy as np
import pytest

from edgeyolo_core import BadFrame
from edgeyolo_core.imaging.bit_depth import BitDepthConverter
from edgeyolo_core.imaging.encodings import ImageLayout, decode_compressed_image, decode_raw_image, unpack_samples

BGR = np.random.RandomState(0).randint(0, 256, (6, 8, 3), np.uint8)
BGR[0, :2] = 255
OPAQUE = np.full((6, 8, 1), 255, np.uint8)
RED = (0, 0, 255)


def pack_and_decode(pixels, encoding, padding=0, big_endian=False, converter=None):
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">" if big_endian else "<"))
    rows = rows.reshape(len(rows), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=255)
    return decode_raw_image(
        rows.tobytes(), ImageLayout(encoding, pixels.shape[1], len(pixels), rows.shape[1], big_endian), converter
    )


def compute_max_error(actual, expected):
    return np.abs(actual.astype(int) - expected).max()


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(("bits", "big_endian"), [(8, False), (8, True), (16, False), (16, True)])
@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("bgr{}", BGR),
        ("rgb{}", BGR[..., ::-1]),
        ("bgra{}", np.dstack([BGR, OPAQUE])),
        ("rgba{}", np.dstack([BGR[..., ::-1], OPAQUE])),
        ("{}UC3", BGR),
        ("{}UC4", np.dstack([BGR, OPAQUE])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decode_raw_image_returns_same_bgr_for_every_color_encoding(name, pixels, bits, big_endian, padding):
    # The high and low bytes must differ, or a wrong byte order would go undetected.
    pixels = pixels if bits == 8 else np.maximum(pixels.astype(np.uint16) * 257, 60) - np.uint16(60)
    assert np.array_equal(pack_and_decode(pixels, name.format(bits), padding, big_endian), BGR)


def test_decode_raw_image_does_not_copy_bgr8():
    buffer = bytearray(BGR.tobytes())
    assert np.shares_memory(decode_raw_image(buffer, ImageLayout("bgr8", 8, 6, 24)), np.frombuffer(buffer, np.uint8))


@pytest.mark.parametrize(
    ("encoding", "size_wh", "step", "data"),
    [
        ("yuv422_yuy2", (2, 1), 4, [81, 90, 81, 240]),
        ("yuyv", (2, 1), 6, [81, 90, 81, 240, 0, 0]),
        ("yuv422", (2, 1), 4, [90, 81, 240, 81]),
        ("uyvy", (2, 1), 4, [90, 81, 240, 81]),
        ("nv12", (2, 2), 2, [81] * 4 + [90, 240]),
        ("NV12", (2, 2), 3, [81] * 4 + [90, 240]),
        ("nv12", (2, 2), 4, [81, 81, 0, 0] * 2 + [90, 240, 0, 0]),
        ("nv21", (2, 2), 2, [81] * 4 + [240, 90]),
        ("nv24", (2, 2), 2, [81] * 4 + [90, 240] * 4),
        ("nv24", (2, 2), 6, [81] * 4 + [90, 240] * 4),
        ("nv24", (2, 2), 3, [81, 81, 0] * 2 + [90, 240, 90, 240, 0, 0] * 2),
    ],
)
def test_decode_raw_image_converts_yuv_red(encoding, size_wh, step, data):
    image = decode_raw_image(bytes(data), ImageLayout(encoding, *size_wh, step))
    assert image.shape == (size_wh[1], size_wh[0], 3)
    assert compute_max_error(image, RED) <= 3


def test_nv24_conversion_matches_nv12():
    planes = np.random.RandomState(0).randint(16, 236, (9, 8), np.uint8)
    chroma = planes[6:].reshape(3, 4, 2).repeat(2, 0).repeat(2, 1)
    nv24_image = decode_raw_image(planes[:6].tobytes() + chroma.tobytes(), ImageLayout("nv24", 8, 6, 8))
    assert compute_max_error(nv24_image, decode_raw_image(planes.tobytes(), ImageLayout("nv12", 8, 6, 8))) <= 1


@pytest.mark.parametrize(("bits", "max_value"), [(8, 255), (16, 65535), (16, 4095)])
@pytest.mark.parametrize(("pattern", "row", "column"), [("rggb", 0, 0), ("grbg", 0, 1), ("gbrg", 1, 0), ("bggr", 1, 1)])
def test_decode_raw_image_demosaics_bayer_red(pattern, row, column, bits, max_value):
    mosaic = np.zeros((8, 8), f"u{bits // 8}")
    mosaic[row::2, column::2] = max_value
    assert compute_max_error(pack_and_decode(mosaic, f"bayer_{pattern}{bits}")[2:-2, 2:-2], RED) == 0


@pytest.mark.parametrize("encoding", ["mono8", "8UC1"])
def test_decode_raw_image_replicates_gray_to_three_channels(encoding):
    assert np.array_equal(pack_and_decode(np.full((2, 3), 77, np.uint8), encoding, padding=1), np.full((2, 3, 3), 77))


@pytest.mark.parametrize(("low", "high"), [(0, 4095), (29000, 30000), (0, 65535)])
def test_mono16_keeps_contrast_with_hot_pixel(low, high):
    ramp = np.tile(np.linspace(low, high, 1024).astype(np.uint16), (64, 1))
    ramp[0, 0] = 65535
    assert compute_max_error(pack_and_decode(ramp, "mono16")[1, :, 0], np.linspace(0, 255, 1024)) <= 1.5


def test_fixed_levels_clip_out_of_range_values():
    image = pack_and_decode(
        np.array([[0, 1000, 1400, 2000, 9000]], np.uint16), "mono16", converter=BitDepthConverter((1000, 2000))
    )
    assert image[0, :, 1].tolist() == [0, 0, 102, 255, 255]


def test_color_brightness_is_stable_near_bit_depth_boundary():
    converter = BitDepthConverter()
    frames = [np.full((1, 1, 3), value, np.uint16) for value in (1030, 1020, 1030)]
    assert [pack_and_decode(frame, "bgr16", converter=converter).max() for frame in frames] == [64, 64, 64]


def test_12_bit_color_white_level_ignores_alpha():
    pixels = np.array([[[4095, 0, 819, 65535]]], np.uint16)
    assert pack_and_decode(pixels, "bgra16").tolist() == [[[255, 0, 51]]]


@pytest.mark.parametrize(("big_endian", "value"), [(True, 1000), (False, 0xE803)])
def test_unpack_samples_respects_byte_order(big_endian, value):
    assert unpack_samples(b"\x03\xe8", ImageLayout("16UC1", 1, 1, 2, big_endian)).item() == value


@pytest.mark.parametrize(
    ("layout", "size", "message"),
    [
        (ImageLayout("bgr8", 640, 480, 1920), 100, "takes 921600 bytes, but has 100"),
        (ImageLayout("bgr8", 640, 480, 640), 921600, "one row takes 1920 bytes"),
        (ImageLayout("bgr8", 0, 0, 0), 0, "empty"),
        (ImageLayout("32FC1", 2, 2, 8), 16, "'32FC1' is not an 8-bit or 16-bit color"),
        (ImageLayout("yuyv", 3, 1, 6), 6, "even width"),
        (ImageLayout("nv12", 2, 3, 2), 9, "even width and height"),
        (ImageLayout("nv12", 4, 4, 4), 16, "takes 24 bytes, but has 16"),
    ],
)
def test_decode_raw_image_reports_malformed_layout(layout, size, message):
    with pytest.raises(BadFrame, match=message):
        decode_raw_image(bytes(size), layout)


def encode_png(image):
    return cv2.imencode(".png", image)[1].tobytes()


@pytest.mark.parametrize(
    ("format_field", "stored"),
    [
        ("png", BGR),
        ("rgb8; png compressed bgr8", BGR),
        ("rgb8; png compressed rgb8", np.ascontiguousarray(BGR[..., ::-1])),
        ("bgra8; png compressed bgra8", np.dstack([BGR, OPAQUE])),
        ("rgb16; png compressed bgr16", BGR.astype(np.uint16) * 257),
    ],
)
def test_decode_compressed_image_returns_bgr_for_color_formats(format_field, stored):
    assert np.array_equal(decode_compressed_image(encode_png(stored), format_field), BGR)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("order", "channels"), [("rgb", [2, 1, 0]), ("bgr", [0, 1, 2]), ("rgba", [2, 1, 0, 3])])
def test_compressed_tiff_uses_channel_order_of_original_encoding(order, channels, bits):
    original = np.dstack([BGR, OPAQUE])[..., channels].astype(f"u{bits // 8}") * (1 if bits == 8 else 256)
    tiff = cv2.imencode(".tiff", original)[1].tobytes()
    assert compute_max_error(decode_compressed_image(tiff, f"{order}{bits}; tiff compressed "), BGR) <= 1


def test_bayer_converted_to_mono8_is_not_demosaiced():
    gray = np.ascontiguousarray(BGR[..., 0])
    assert np.array_equal(
        decode_compressed_image(encode_png(gray), "bayer_rggb8; jpeg compressed mono8"), np.dstack([gray] * 3)
    )


def test_mono16_compressed_to_8_bits_is_stretched():
    gray = np.repeat(np.array([[112, 116, 120]], np.uint8), 8, axis=1).repeat(8, axis=0)
    assert (
        compute_max_error(
            decode_compressed_image(encode_png(gray), "mono16; jpeg compressed mono8")[0, ::8, 0], [0, 128, 255]
        )
        <= 1
    )


def test_compressed_bayer_is_demosaiced():
    mosaic = np.zeros((8, 8), np.uint8)
    mosaic[::2, ::2] = 255
    assert (
        compute_max_error(decode_compressed_image(encode_png(mosaic), "bayer_rggb8; png compressed ")[2:-2, 2:-2], RED)
        == 0
    )


@pytest.mark.parametrize(
    ("data", "format_field", "message"),
    [
        (b"", "jpeg", "jpeg image is truncated"),
        (b"junk", "h264", "h264"),
        (b"", "16UC1; compressedDepth png", "is depth"),
    ],
)
def test_decode_compressed_image_rejects_undecodable_data(data, format_field, message):
    with pytest.raises(BadFrame, match=message):
        decode_compressed_image(data, format_field)
