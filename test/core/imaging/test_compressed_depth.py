import struct
from contextlib import suppress
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.compressed_depth import decode_depth_message
from fixtures.compressed_depth import encode_compressed_depth, encode_rvl

CODECS = ["png", "rvl", ""]
RVL_FORMAT = "16UC1; compressedDepth rvl"


@given(
    arrays(np.uint16, array_shapes(min_dims=2, max_dims=2, max_side=20), elements=st.just(0) | st.integers(0, 65534)),
    st.sampled_from(CODECS),
)
def test_16_bit_depth_is_lossless(depth_mm, codec):
    values, meters_per_unit = decode_depth_message(SimpleNamespace(**encode_compressed_depth(depth_mm, codec)))
    assert np.array_equal(values, depth_mm)
    assert meters_per_unit == 0.001


@pytest.mark.parametrize("codec", CODECS)
def test_float_depth_is_recovered_from_inverse_depth(codec):
    depth_m = np.float32([[0.5, 2.0, 9.0], [np.nan, np.inf, 12.0]])
    values, meters_per_unit = decode_depth_message(SimpleNamespace(**encode_compressed_depth(depth_m, codec)))
    assert values[0] * meters_per_unit == pytest.approx([0.5, 2.0, 9.0], rel=1e-3)
    assert np.isnan(values[1]).all()


@pytest.mark.parametrize(
    ("format_field", "payload", "expected"),
    [
        ("rgb8; jpeg compressed bgr8", b"", "must be 16UC1 or 32FC1"),
        ("16UC1; compressedDepth zstd", b"", "compressedDepth zstd"),
        ("16UC1; compressedDepth png", b"", "compressedDepth image"),
        ("16UC1; compressedDepth png", cv2.imencode(".png", np.zeros((4, 4), np.uint8))[1].tobytes(), "corrupt"),
        (RVL_FORMAT, encode_rvl(np.arange(1000, 1400, dtype=np.uint16).reshape(20, 20))[:-4], "corrupt"),
        (RVL_FORMAT, struct.pack("<III", 60000, 60000, 0), "60000x60000"),
    ],
    ids=["jpeg", "unknown codec", "empty", "8-bit", "truncated", "too large"],
)
def test_invalid_message_names_cause(format_field, payload, expected):
    with pytest.raises(BadFrame, match=expected):
        decode_depth_message(SimpleNamespace(format=format_field, data=bytes(12) + payload))


@given(st.lists(st.sampled_from([0, 0x11, 0x12, 0x8F, 0xFF]) | st.integers(0, 255), max_size=24))
def test_arbitrary_rvl_gives_declared_shape_or_bad_frame(octets):
    message = SimpleNamespace(format=RVL_FORMAT, data=bytes(12) + struct.pack("<II", 3, 2) + bytes(octets))
    with suppress(BadFrame):
        assert decode_depth_message(message)[0].shape == (2, 3)
