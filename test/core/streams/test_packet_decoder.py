import re

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.streams.video.h265_headers import _parse_reference_set
from edgeyolo_core.streams.video.nal_units import BitReader
from edgeyolo_core.streams.video.packet_decoder import PacketDecoder
from edgeyolo_core.streams.video.video_messages import find_codec_name
from fixtures.video_packets import decode_intact_packets, encode_images, encode_panning_video

CODECS = ["h264", "hevc"]
PERIOD_NS = 40_000_000
STREAMS = [
    *((codec, parameters) for codec in CODECS for parameters in ("bframes=0", "bframes=3", "bframes=2:open-gop=1")),
    ("h264", "bframes=0:cqm=jvt:slices=2:ref=3"),
    ("h264", "bframes=1:interlaced=1"),
    ("hevc", "bframes=3:temporal-layers=2:scaling-list=default"),
]


def decode_packets(packets, video_format, decoder=None, has_stamps=False):
    """Return the index and the pixels or error message of each result."""
    decoder = decoder or PacketDecoder("/video", use_frame_threads=False)
    results = []
    for index, content, _ in packets:
        results += decoder.decode_packet(content, video_format, index, has_stamps * (index + 1) * PERIOD_NS)
    results += decoder.flush_frames()
    return [(index, str(item) if isinstance(item, BadFrame) else item.decode_full_size()) for index, item in results]


def get_intact_indices(results, expected_images):
    """Assert that each image in `results` is the expected one, and return their indices."""
    images = [(index, item) for index, item in results if not isinstance(item, str)]
    assert [index for index, image in images if not np.array_equal(image, expected_images[index])] == []
    return [index for index, _ in images]


def split_parameter_sets(packet, codec):
    """Return `packet` as one with its parameter sets, and one with the rest."""
    units = [b"\0\0\1" + unit for unit in packet.content.split(b"\0\0\1")[1:]]
    parameter_sets = [unit for unit in units if unit[3] in {"h264": (0x67, 0x68), "hevc": (0x40, 0x42, 0x44)}[codec]]
    rest = [unit for unit in units if unit not in parameter_sets]
    return packet._replace(content=b"".join(parameter_sets)), packet._replace(content=b"".join(rest))


@pytest.mark.parametrize(("codec", "parameters"), STREAMS)
def test_each_frame_has_tag_of_its_packet(codec, parameters):
    packets = encode_panning_video(codec, parameters)
    results = decode_packets(packets, codec, has_stamps=True)
    assert get_intact_indices(results, decode_intact_packets(packets, codec)) == list(range(32))


@pytest.mark.parametrize("codec", CODECS)
def test_stream_without_b_frames_has_no_delay(codec):
    decoder = PacketDecoder("/video", use_frame_threads=False)
    for index, content, _ in encode_panning_video(codec, size_wh=(1024, 512), frame_count=3):
        assert [tag for tag, _ in decoder.decode_packet(content, codec, index)] == [index]


@pytest.mark.parametrize(("codec", "parameters"), STREAMS)
@pytest.mark.parametrize("lost_count", [1, 3])
def test_lost_packets_give_no_corrupt_image_and_next_key_frame_recovers(codec, parameters, lost_count):
    packets = encode_panning_video(codec, parameters)
    expected_images = decode_intact_packets(packets, codec)
    for start in range(17):
        received = packets[:start] + packets[start + lost_count :]
        results = decode_packets(received, codec)
        assert sorted(index for index, _ in results) == sorted(packet.index for packet in received)
        next_key_index = next(packet.index for packet in received[start:] if packet.is_key_frame)
        expected_indices = {packet.index for packet in packets[:start]} | set(range(next_key_index, 32))
        assert set(get_intact_indices(results, expected_images)) >= expected_indices


@pytest.mark.parametrize(
    ("codec", "parameters", "interval", "start", "stop"),
    [
        ("hevc", "bframes=0", 8, 11, 19),
        ("h264", "bframes=0", 17, 34, 35),
        ("h264", "bframes=3", 5, 10, 13),
        pytest.param("h264", "bframes=0", 8, 3, 19, id="before the second key frame"),
    ],
)
def test_stamps_reveal_loss_that_leaves_frame_counter_continuous(codec, parameters, interval, start, stop):
    packets = encode_panning_video(codec, parameters, frame_count=4 * interval, key_frame_interval=interval)
    results = decode_packets(packets[:start] + packets[stop:], codec, has_stamps=True)
    intact_indices = get_intact_indices(results, decode_intact_packets(packets, codec))
    assert [index for index in intact_indices if index >= start] == list(range(3 * interval, 4 * interval))
    assert "/video has lost a video packet" in dict(results)[packets[stop].index]


def test_h265_reference_set_is_predicted_from_earlier_set():
    """x265 never writes this syntax. The set shifts by 4, keeps two pictures, and adds the earlier set's own."""
    fields = ["1", "0", "00100", "1", "01", "00", "00", "1", "0"]
    reader = BitReader(memoryview(int("".join(fields), 2).to_bytes(2, "big")))
    earlier_set = dict.fromkeys((-16, -8, -10, -12), True)
    assert _parse_reference_set(reader, [earlier_set], is_in_slice=False) == {-4: True, -6: False, 4: True}


def test_short_camera_pause_skips_no_frame():
    packets = [item._replace(index=item.index + 3 * (item.index > 22)) for item in encode_panning_video("h264")]
    assert not any(isinstance(item, str) for _, item in decode_packets(packets, "h264", has_stamps=True))


def test_stream_with_one_key_frame_recovers_from_camera_pause():
    packets = encode_panning_video("h264", size_wh=(32, 32), frame_count=130, key_frame_interval=1000)
    packets = [item._replace(index=item.index + 50 * (item.index > 5) + 50 * (item.index > 125)) for item in packets]
    assert not any(isinstance(item, str) for _, item in decode_packets(packets, "h264", has_stamps=True)[120:])


def test_frames_withheld_during_intra_refresh_are_not_another_loss():
    packets = encode_panning_video("h264", "bframes=0:intra-refresh=1:ref=1", (320, 64), 50, key_frame_interval=10)
    results = decode_packets(packets[:24] + packets[25:], "h264", has_stamps=True)
    assert set(get_intact_indices(results, decode_intact_packets(packets, "h264"))) >= set(range(40, 50))


@pytest.mark.parametrize("remaining_fraction", [0, 0.5])
def test_intra_refresh_stream_recovers_without_idr_frame(remaining_fraction):
    packets = list(encode_panning_video("h264", "bframes=0:intra-refresh=1:ref=1:qp=5"))
    expected_images = decode_intact_packets(packets, "h264")
    packets[3] = packets[3]._replace(content=packets[3].content[: int(remaining_fraction * len(packets[3].content))])
    assert set(get_intact_indices(decode_packets(packets, "h264"), expected_images)) >= set(range(17, 32))


@pytest.mark.parametrize("codec", CODECS)
def test_parameter_sets_in_separate_packet_are_kept(codec):
    packets = encode_panning_video(codec)
    parameter_sets = split_parameter_sets(packets[0], codec)[0]
    slices = [split_parameter_sets(packet, codec)[1] for packet in packets]
    assert all("repeat its SPS and PPS" in message for _, message in decode_packets(slices, codec))
    results = decode_packets([parameter_sets, *slices[3:]], codec)
    assert get_intact_indices(results, decode_intact_packets(packets, codec)) == list(range(8, 32))
    assert all("/video starts between key frames" in message for _, message in results[:5])


def test_restarted_encoder_can_change_resolution_and_codec():
    decoder = PacketDecoder("/video", use_frame_threads=False)
    results = []
    for codec, size_wh in [("h264", (96, 64)), ("h264", (160, 90)), ("hevc", (96, 64)), ("hevc", (160, 90))]:
        for _, content, _ in encode_panning_video(codec, "bframes=3", size_wh)[:13]:
            results += decoder.decode_packet(content, codec, size_wh)
    results += decoder.flush_frames()
    assert len(results) == 4 * 13
    assert all(image.size_wh == size_wh for size_wh, image in results)


def test_truncated_packet_gives_no_image_until_key_frame():
    packets = list(encode_panning_video("h264", "bframes=0:qp=5"))
    expected_images = decode_intact_packets(packets, "h264")
    packets[8] = packets[8]._replace(content=packets[8].content[: len(packets[8].content) // 2])
    results = decode_packets(packets, "h264")
    assert get_intact_indices(results, expected_images) == [*range(8), *range(16, 32)]
    assert "corrupt video packet" in dict(results)[9]


def test_bayer_mosaic_in_luma_plane_is_demosaiced():
    yuv = np.zeros((96, 64), np.uint8)
    yuv[:64] = np.tile([[200, 100], [100, 30]], (32, 32))
    packets = encode_images([yuv], "h264", "qp=1")
    ((_, image),) = decode_packets(packets, "h264;yuv420p;bayer_rggb8;bayer_rggb8")
    assert cv2.mean(image)[:3] == pytest.approx((30, 100, 200), abs=2)


@pytest.mark.parametrize(
    ("content", "video_format", "expected"),
    [
        (b"\x12\0", "av1;yuv420p;bgr8;bgr8", "codec 'av1;.*only H.264 and H.265"),
        (b"\0\0\0\x20\x65\x88", "h264", "without a start code"),
        (b"\0\0\1\x65\x40", "h264", "part of a frame"),
        (b"\0\0\1\x67\x42", "h264", "corrupt h264 packet"),
        # A baseline SPS of 1024x1024 macroblocks, a PPS, and the header of an IDR slice.
        (bytes.fromhex("0000016742001eda001000008018 00000168ce38 000001658884"), "h264", "16384x16384"),
    ],
)
def test_invalid_packet_names_cause(content, video_format, expected):
    ((_, message),) = decode_packets([(0, content, True)], video_format)
    assert re.search(expected, message), message


@settings(max_examples=60, deadline=None)
@given(st.sampled_from(CODECS), st.integers(0, 3), st.integers(4, 100), st.binary(min_size=1, max_size=4))
def test_corrupt_header_raises_nothing_and_later_key_frame_recovers(codec, packet_index, offset, replacement):
    packets = list(encode_panning_video(codec))
    content = packets[packet_index].content
    packets[packet_index] = (packet_index, content[:offset] + replacement + content[offset + 1 :], False)
    assert dict(decode_packets(packets, codec))[31].shape == (64, 96, 3)


@pytest.mark.parametrize(
    ("video_format", "expected"),
    [
        *((name, "h264") for name in ("h264", "H.264", "libx264", "libx264rgb", "h264_nvenc", "h264;nv12;bgr8;rgb8")),
        *((name, "hevc") for name in ("h265", "hevc", "libx265", "hevc_nvmpi", "hevc;yuv420p;bgr8;bgr8")),
        *((name, None) for name in ("", "jpeg", "rgb8; png compressed bgr8", "libvpx-vp9")),
    ],
)
def test_find_codec_name(video_format, expected):
    assert find_codec_name(video_format) == expected
