import struct
from contextlib import suppress
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgeyolo_core import BadFrame
from edgeyolo_core.imaging.encodings import ImageLayout, decode_depth, decode_image_message
from edgeyolo_core.imaging.image_header import check_image_size, read_image_header
from edgeyolo_core.imaging.lazy_decoding import create_lazy_image
from fixtures.images import PHOTO, create_files_declaring_size, encode_image, encode_with_orientation

FORMAT_VARIANTS = [
    ("JPEG", {}),
    ("JPEG", {"progressive": True}),
    ("PNG", {}),
    ("BMP", {}),
    ("PPM", {}),
    ("TIFF", {}),
    ("TIFF", {"compression": "tiff_lzw"}),
    ("WEBP", {}),
    ("WEBP", {"lossless": True}),
]
SMALL_IMAGE = PHOTO.resize((16, 8))
ENCODED_IMAGES = [
    *(
        encode_image(image_format, SMALL_IMAGE.convert(mode), **options)
        for image_format, options in FORMAT_VARIANTS
        for mode in ("RGB", "L")
    ),
    *(encode_with_orientation(image_format, 6, SMALL_IMAGE) for image_format in ("JPEG", "PNG", "WEBP", "TIFF")),
    encode_image("TIFF", SMALL_IMAGE.convert("F")),
    cv2.imencode(".png", np.arange(512, dtype=np.uint16).reshape(8, 16, 4))[1].tobytes(),
]
FORMAT_FIELDS = st.text(max_size=9) | st.builds(
    "{}; {} compressed {}".format,
    st.sampled_from(["bgr8", "mono16", "bayer_rggb8", "bayer_gbrg16", "bayer", "yuv422", "16UC1"]),
    st.sampled_from(["jpeg", "png", "compressedDepth"]),
    st.sampled_from(["", "bgr8", "rgb8", "rgba16"]),
)


@given(st.sampled_from(FORMAT_VARIANTS), st.integers(1, 300), st.integers(1, 300))
def test_read_image_header_returns_encoded_size(variant, width, height):
    image_format, options = variant
    content = encode_image(image_format, Image.new("RGB", (width, height)), **options)
    assert read_image_header(content, "a").stored_wh == (width, height)


def test_read_image_header_parses_big_endian_tiff_and_bigtiff():
    big_endian = encode_image("TIFF", Image.new("I;16B", (7, 5)))
    entries = b"".join(bytes([tag, 1, 16, 0, 1, *[0] * 7, side, *[0] * 7]) for tag, side in ((0, 7), (1, 5)))
    bigtiff = b"II+\0\x08\0\0\0" + bytes([16, *[0] * 7, 2, *[0] * 7]) + entries
    assert big_endian.startswith(b"MM")
    assert read_image_header(big_endian, "a").stored_wh == read_image_header(bigtiff, "a").stored_wh == (7, 5)


def test_read_image_header_uses_first_of_duplicate_tiff_size_tags():
    tags = [(256, 16_000), (257, 16_000), (256, 80), (257, 48)]
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, side) for tag, side in tags)
    with pytest.raises(BadFrame, match="is 16000x16000"):
        read_image_header(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries, "a")


@pytest.mark.parametrize("size_wh", [(7680, 4320), (11648, 8736), (16320, 12240), (1, 60_000), (65_500, 1)])
def test_check_image_size_accepts_camera_sizes_and_rejects_oversized_side(size_wh):
    check_image_size(*size_wh, "a")
    with pytest.raises(BadFrame, match="65,500 per side"):
        check_image_size(min(size_wh), 131_000, "a")


@pytest.mark.parametrize("decode", [decode_image_message, create_lazy_image])
@pytest.mark.parametrize("name", create_files_declaring_size(9))
def test_oversized_compressed_image_is_rejected_before_decoding(monkeypatch, name, decode):
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(BadFrame, match="is 16000x16000, but the maximum is 250,000,000 pixels"):
        decode(SimpleNamespace(format="jpeg", data=create_files_declaring_size(16_000)[name]))


def test_depth_decoding_rejects_oversized_image():
    with pytest.raises(BadFrame, match="is 16000x16000, but the maximum"):
        decode_depth(b"", ImageLayout("32FC1", 16_000, 16_000, 64_000))


@pytest.mark.parametrize("encoding", ["bgr8", "mono8", "bayer_rggb16", "nv12", "nv24"])
def test_raw_decoding_rejects_oversized_image(encoding):
    message = SimpleNamespace(encoding=encoding, width=16_000, height=16_000, step=64_000, is_bigendian=0, data=b"")
    with pytest.raises(BadFrame, match="is 16000x16000, but the maximum"):
        create_lazy_image(message)


@st.composite
def generate_mutated_image(draw):
    content = bytearray(draw(st.sampled_from(ENCODED_IMAGES)))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, 40) | st.integers(0, len(content)))
        replacement = draw(st.binary(max_size=4))
        replaced_length = draw(st.sampled_from([*[len(replacement)] * 3, 0, 1, len(content)]))
        content[start : start + replaced_length] = replacement
    return bytes(content)


@given(generate_mutated_image(), FORMAT_FIELDS)
def test_mutated_image_decodes_to_header_size_or_raises_bad_frame(content, format_field):
    with suppress(BadFrame):
        header = read_image_header(content, "a")
        # Larger mutated sizes are not decoded, to limit the test's time and memory.
        if np.prod(header.stored_wh) > 1e6:
            return
        image = create_lazy_image(SimpleNamespace(format=format_field, data=content))
        assert image.size_wh == header.stored_wh or (
            header.is_oriented_by_opencv and image.size_wh == header.oriented_wh
        )
        assert image.decode_at_least((2, 1)).shape[2] == 3
        assert (image.decode_full_size().shape, image.decode_full_size().dtype) == ((*image.size_wh[::-1], 3), np.uint8)


@given(st.sampled_from(ENCODED_IMAGES), st.data())
def test_truncated_image_decodes_unchanged_or_raises_bad_frame(content, data):
    truncated = content[: data.draw(st.integers(0, len(content) - 1))]
    with suppress(BadFrame):
        image = decode_image_message(SimpleNamespace(format="", data=truncated))
        # Decoding may succeed only if the truncation removed nothing but trailing metadata.
        assert np.array_equal(image, decode_image_message(SimpleNamespace(format="", data=content)))
