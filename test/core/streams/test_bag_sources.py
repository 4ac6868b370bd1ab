"""Video topics in bags, and ROS 1 bags."""

import numpy as np
import pytest
from rosbags import rosbag1
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.streams.rosbag import video_frames
from edgeyolo_core.streams.sources import open_source
from fixtures.bags import PERIOD_NS, START_NS, create_video_message, write_bag, write_camera_bag, write_ros1_copy
from fixtures.video_packets import decode_intact_packets, encode_panning_video

IMAGES = np.random.default_rng(0).integers(0, 255, (4, 24, 32, 3), np.uint8)


def write_video_bag(path, packets, video_format="h264", type_name="CompressedImage"):
    return write_bag(path, ({"/video": create_video_message(packet, video_format, type_name)} for packet in packets))


def read_frames(path):
    return list(open_source(str(path)).iterate_frames())


@pytest.mark.parametrize(
    ("type_name", "codec", "video_format"),
    [
        ("CompressedImage", "h264", "h264"),
        ("FFMPEGPacket", "h264", "libx264"),
        ("FFMPEGPacket", "hevc", "hevc;yuv420p;bgr8;rgb8"),
        ("CompressedVideo", "hevc", "h265"),
    ],
)
def test_video_topic_gives_every_frame_with_its_header(tmp_path, type_name, codec, video_format):
    packets = encode_panning_video(codec, "bframes=3")
    frames = read_frames(write_video_bag(tmp_path / "bag", packets, video_format, type_name))
    assert np.array_equal([frame.read_image() for frame in frames], decode_intact_packets(packets, codec))
    assert [frame.bag_info.stamp_ns for frame in frames] == [START_NS + index * PERIOD_NS for index in range(32)]
    assert {frame.bag_info.frame_id for frame in frames} == {"cam_optical"}
    assert (np.diff([frame.bag_info.recorded_ns for frame in frames]) >= 0).all()


def test_frames_before_first_key_frame_are_skipped_with_one_warning(tmp_path, caplog):
    source = open_source(str(write_video_bag(tmp_path / "bag", encode_panning_video("h264")[3:])))
    for _ in range(2):
        assert next(source.iterate_frames()).bag_info.stamp_ns == START_NS + 8 * PERIOD_NS
    assert caplog.messages == [f"/video in {tmp_path}/bag starts between key frames. Its first 5 frame(s) are skipped."]


def test_frames_after_lost_message_are_unreadable_until_key_frame(tmp_path):
    packets = encode_panning_video("h264")
    frames = read_frames(write_video_bag(tmp_path / "bag", packets[:13] + packets[14:]))
    assert [frame.index for frame in frames if not frame.bag_info] == [13, 14]
    with pytest.raises(BadFrame, match=r"/video in .* has lost a video packet"):
        frames[13].read_image()


@pytest.mark.parametrize(("codec", "parameters"), [("h264", "bframes=0"), ("hevc", "bframes=3")])
def test_intact_bag_with_pauses_and_variable_rate_gives_every_frame(tmp_path, caplog, codec, parameters):
    packets = encode_panning_video(codec, parameters)
    ticks = np.cumsum([{3: 100, 12: 17, 21: 4, 22: 3, 24: 50, 27: 9}.get(index, 1) for index in range(32)]).tolist()
    path = write_video_bag(tmp_path / "bag", [item._replace(index=ticks[item.index]) for item in packets], codec)
    assert np.array_equal([frame.read_image() for frame in read_frames(path)], decode_intact_packets(packets, codec))
    assert "gap(s) in its stamps" in caplog.text


def test_lost_key_frame_is_detected_although_frame_num_wraps(tmp_path):
    packets = encode_panning_video("h264", frame_count=72, key_frame_interval=17)
    frames = read_frames(write_video_bag(tmp_path / "bag", packets[:51] + packets[52:]))
    assert [frame.index for frame in frames if not frame.bag_info] == list(range(51, 67))


@pytest.mark.parametrize(
    ("start", "video_format", "expected"), [(1, "libx264", "has no key frame"), (0, "libvpx-vp9", "codec 'libvpx-vp9'")]
)
def test_undecodable_video_topic_names_cause(tmp_path, start, video_format, expected):
    path = write_video_bag(tmp_path / "bag", encode_panning_video("h264")[start:8], video_format, "FFMPEGPacket")
    with pytest.raises(UserError, match=expected):
        read_frames(path)


def test_video_topic_without_pyav_names_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(video_frames, "is_installed", lambda module: module != "av")
    with pytest.raises(UserError, match=r"PyAV is not installed\. Add the `video` extra"):
        read_frames(write_video_bag(tmp_path / "bag", encode_panning_video("h264")))


@pytest.mark.parametrize("compression", [None, "BZ2", "LZ4"])
def test_ros1_bag_gives_images_with_headers(tmp_path, compression):
    path = write_ros1_copy(write_camera_bag(tmp_path / "bag", IMAGES), tmp_path / "run.bag", compression)
    source = open_source(str(path))
    frames = list(source.iterate_frames())
    assert (source.source_type, source.rate_hz) == ("bag", pytest.approx(25))
    assert np.array_equal([frame.read_image() for frame in frames], IMAGES)
    assert [frame.bag_info.stamp_ns for frame in frames] == [START_NS + index * PERIOD_NS for index in range(4)]


def test_ros1_ffmpeg_packets_are_decoded(tmp_path):
    type_name = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
    fields = "Header header|uint8[] data|int32 img_width|int32 img_height|string encoding|uint64 pts|uint8 flags"
    typestore = get_typestore(Stores.ROS1_NOETIC)
    typestore.register(get_types_from_msg(fields.replace("|", "\n"), type_name))
    types = typestore.types
    packets = encode_panning_video("hevc")
    with rosbag1.Writer(tmp_path / "run.bag") as writer:
        connection = writer.add_connection("/image/ffmpeg", type_name, typestore=typestore)
        for index, content, is_key_frame in packets:
            header = types["std_msgs/msg/Header"](index, types["builtin_interfaces/msg/Time"](index + 1, 0), "cam")
            message = types[type_name](header, np.frombuffer(content, "u1"), 96, 64, "hevc_nvenc", index, is_key_frame)
            writer.write(connection, START_NS + index, typestore.serialize_ros1(message, type_name))
    images = [frame.read_image() for frame in read_frames(tmp_path / "run.bag")]
    assert np.array_equal(images, decode_intact_packets(packets, "hevc"))


@pytest.mark.parametrize(
    ("name", "edit", "expected"),
    [
        (
            "run.bag.active",
            lambda content: content.replace(content.partition(b"index_pos=")[2][:8], bytes(8), 1),
            "interrupted.*rosbag reindex",
        ),
        ("run.bag", lambda content: content[: len(content) // 2], "truncated.*rosbag reindex"),
        ("run.bag", lambda _: b"text\n", "not a ROS 1 bag"),
    ],
    ids=["unindexed", "truncated", "other format"],
)
def test_unreadable_ros1_bag_names_fix(tmp_path, name, edit, expected):
    content = write_ros1_copy(write_camera_bag(tmp_path / "bag", IMAGES), tmp_path / "intact.bag").read_bytes()
    (tmp_path / name).write_bytes(edit(content))
    with pytest.raises(UserError, match=expected):
        read_frames(tmp_path / name)
