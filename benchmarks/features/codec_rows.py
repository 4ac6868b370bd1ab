"""Video topics, ROS 1 bags and compressedDepth, in this process and without a network."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Iterator

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from rosbags.highlevel import AnyReader

from comparison import Comparison, Inputs
from edgeyolo_core.imaging.compressed_depth import decode_depth_message
from edgeyolo_core.streams.sources import open_source
from edgeyolo_core.streams.video.frame_converter import FrameConverter
from edgeyolo_core.streams.video.packet_decoder import PacketDecoder
from stream_inputs import create_bag, generate_frames

sys.path.append(str(Path(__file__).parents[2] / "test"))
from fixtures.bags import create_video_message, write_bag, write_ros1_copy
from fixtures.compressed_depth import encode_compressed_depth
from fixtures.video_packets import VideoPacket, encode_images

INPUT_WH = (640, 360)
SIZES_WH = {"360p": (640, 360), "1080p": (1920, 1080), "4K": (3840, 2160)}


def generate_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    for name in ("1080p", "4K"):
        yield compare_conversion(inputs, name)
    for codec, name, frame_count in [("h264", "360p", 90), ("hevc", "360p", 60), ("h264", "4K", 15)]:
        packets = encode_images(generate_frames(inputs, SIZES_WH[name], frame_count), codec, key_frame_interval=30)
        label = f"{frame_count} {'H.264' if codec == 'h264' else 'H.265'} packets of {name}"
        run_floor = partial(decode_with_pyav, codec, [packet.content for packet in packets], "SLICE")
        yield Comparison(f"Decode {label}", partial(decode_packets, codec, packets), "PyAV", run_floor, "floor")
        path = inputs.work_directory / f"bag_{codec}_{name}"
        if not path.exists():
            write_bag(path, ({"/video": create_video_message(packet, codec)} for packet in packets), "mcap")
        run_floor = partial(decode_with_pyav_from_bag, codec, path)
        yield Comparison(f"Read a bag of {label}", partial(read_frames, path), "rosbags, PyAV", run_floor, "floor")
    for name, frame_count, is_jpeg, compression in [("360p", 300, True, None), ("1080p", 30, False, "LZ4")]:
        path = inputs.work_directory / f"ros1_{name}.bag"
        if not path.exists():
            write_ros1_copy(create_bag(inputs, SIZES_WH[name], frame_count, is_jpeg), path, compression)
        label = f"Read a ROS 1 bag of {frame_count} {'JPEG' if is_jpeg else 'lz4'} frames of {name}"
        yield Comparison(label, partial(read_frames, path), "rosbags", partial(read_messages, path), "floor")
    yield from generate_depth_comparisons()


def compare_conversion(inputs: Inputs, size_name: str) -> Comparison:
    (image,) = generate_frames(inputs, SIZES_WH[size_name], 1)
    frame = av.VideoFrame.from_ndarray(image, "bgr24").reformat(format="yuv420p")
    converter, reformatter = FrameConverter("video"), VideoReformatter()
    return Comparison(
        f"A {size_name} YUV frame to 640x360 BGR",
        lambda: converter.create_lazy_image(frame).decode_at_least(INPUT_WH),
        "PyAV's conversion, then `cv2.resize`",
        lambda: cv2.resize(reformatter.reformat(frame, format="bgr24").to_ndarray(), INPUT_WH),
        "peer",
    )


def generate_depth_comparisons() -> Iterator[Comparison]:
    """Yield the rows for a sloping floor with 1 cm of noise, of which a tenth is holes."""
    generator = np.random.default_rng(0)
    depth_m = np.linspace(6, 1, 480)[:, None] + generator.normal(0, 0.01, (480, 848))
    depth_m[cv2.resize(generator.random((60, 106)), (848, 480)) < 0.25] = np.nan
    depth_mm = np.nan_to_num(depth_m * 1000).astype(np.uint16)
    for depth, codec in [(depth_mm, "png"), (depth_m.astype(np.float32), "png"), (depth_mm, "rvl")]:
        message = SimpleNamespace(**encode_compressed_depth(depth, codec))
        png = np.frombuffer(encode_compressed_depth(depth)["data"], np.uint8, offset=12)
        run_floor = partial(cv2.imdecode, png, cv2.IMREAD_UNCHANGED)
        label = f"Decode 848x480 `{message.format}`"
        yield Comparison(label, partial(decode_depth_message, message), "`cv2.imdecode` of a PNG", run_floor, "floor")


def decode_packets(codec: str, packets: list[VideoPacket]) -> None:
    decoder = PacketDecoder("video", use_frame_threads=False)
    for index, content, _ in packets:
        decoder.decode_packet(content, codec, index)


def decode_with_pyav(codec: str, contents: list[bytes], thread_type: str) -> None:
    context = av.CodecContext.create(codec, "r")
    context.thread_type = thread_type
    for content in contents:
        context.decode(av.Packet(content))
    context.decode(None)


def decode_with_pyav_from_bag(codec: str, path: Path) -> None:
    with AnyReader([path]) as reader:
        messages = [reader.deserialize(content, connection.msgtype) for connection, _, content in reader.messages()]
    decode_with_pyav(codec, [bytes(message.data) for message in messages], "AUTO")


def read_frames(path: Path) -> None:
    for _ in open_source(str(path)).iterate_frames():
        pass


def read_messages(path: Path) -> None:
    with AnyReader([path]) as reader:
        for connection, _, content in reader.messages():
            reader.deserialize(content, connection.msgtype)
