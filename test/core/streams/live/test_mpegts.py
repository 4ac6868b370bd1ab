"""MPEG-TS over UDP and HTTP, and the decoder's behavior after a late start, a loss or a backlog."""

import io
import socket
import threading
from collections import deque
from functools import lru_cache
from itertools import cycle, islice
from types import SimpleNamespace
from unittest.mock import Mock, call

import av
import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.streams.live.stream_decoder import ReceivedPacket, StreamDecoder
from edgeyolo_core.streams.sources import open_source
from fixtures.stream_servers import HttpServer, reserve_port

FRAME_COUNT = 30
KEY_INTERVAL = 10
TS_PACKET_BYTES = 188


@lru_cache(maxsize=None)
def encode_mpegts():
    """Frame N has the gray level 8 N on the left, and noise on the right."""
    file = io.BytesIO()
    with av.open(file, "w", "mpegts") as container:
        stream = container.add_stream("libx264", 30, options={"x264-params": f"keyint={KEY_INTERVAL}:scenecut=0"})
        stream.codec_context.width, stream.codec_context.height = 96, 64
        for index in range(FRAME_COUNT):
            image = np.random.default_rng(index).integers(0, 256, (64, 96, 3), np.uint8)
            image[:, :48] = 8 * index
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
    return file.getvalue()


@pytest.fixture(autouse=True)
def _no_catch_up(monkeypatch):
    monkeypatch.setattr("edgeyolo_core.streams.live.stream_decoder._CATCH_UP_DURATION_S", 0)


def read_frame_number(image):
    return round(image[:, :32].mean() / 8)


def demux_packets(content):
    with av.open(io.BytesIO(content)) as container:
        return [packet for packet in container.demux() if packet.size]


def decode_packets(*batches, period_s=0.0):
    """Return the numbers of the frames that the `batches` of queued packets give, and the problems reported."""
    numbers, problems = [], []
    receiver = SimpleNamespace(
        put_image=lambda read_image, *_: numbers.append(read_frame_number(read_image().decode_full_size())),
        count_dropped_frames=lambda _: None,
        report_problem=problems.append,
    )
    decoder = StreamDecoder("camera", "h264", None, receiver)
    for packets in batches:
        queue = deque(ReceivedPacket(packet, None, 0, index * period_s) for index, packet in enumerate(packets))
        while queue:
            decoder.decode_next_packet(queue)
    return numbers, problems


def test_decoder_reports_start_between_key_frames(monkeypatch):
    monkeypatch.setattr("edgeyolo_core.streams.live.stream_decoder._KEY_FRAME_WARNING_DELAY_S", 0)
    numbers, problems = decode_packets(demux_packets(encode_mpegts())[3:])
    assert numbers[:15] == list(range(10, 25))
    assert problems[0].startswith("camera starts between key frames")


def test_decoder_gives_only_newest_frame_of_probed_packets(monkeypatch):
    monkeypatch.setattr("edgeyolo_core.streams.live.stream_decoder._CATCH_UP_DURATION_S", 60)
    (number,), _ = decode_packets(demux_packets(encode_mpegts())[:8])
    assert number >= 5


def test_decoder_drops_first_frame_if_successor_arrives_during_decoding(monkeypatch):
    monkeypatch.setattr("edgeyolo_core.streams.live.stream_decoder._CATCH_UP_DURATION_S", 60)
    first, second = (ReceivedPacket(packet, None, 0, 0) for packet in demux_packets(encode_mpegts())[:2])
    queue = deque([first])

    def decode(_):
        queue.append(second)
        return [av.VideoFrame(96, 64, "yuv420p")]

    monkeypatch.setattr(StreamDecoder, "_create_context", lambda _: SimpleNamespace(decode=decode))
    receiver = Mock()
    StreamDecoder("camera", "h264", None, receiver).decode_next_packet(queue)
    assert receiver.mock_calls == [call.count_dropped_frames(1)]


def test_decoder_gives_no_frame_between_loss_and_next_key_frame():
    content = encode_mpegts()
    offset = demux_packets(content)[13].pos + TS_PACKET_BYTES
    numbers, _ = decode_packets(demux_packets(content[:offset] + content[offset + TS_PACKET_BYTES :]))
    assert {5, 20, 25} <= set(numbers)
    assert not set(range(14, 20)) & set(numbers)


def test_decoder_skips_each_backlog_to_newest_key_frame():
    # From the second on, it uses frame threads.
    numbers, _ = decode_packets(*(demux_packets(encode_mpegts()) for _ in range(3)), period_s=1 / 30)
    assert [number for number in numbers if number < 25] == 3 * [20, 21, 22, 23, 24]


def send_repeatedly(send, stop):
    """Send from the middle of the first key frame interval."""
    content = encode_mpegts()
    chunk_bytes = 7 * TS_PACKET_BYTES
    for offset in islice(cycle(range(0, len(content), chunk_bytes)), 8, None):
        send(content[offset : offset + chunk_bytes])
        if stop.wait(0.003):
            return


def assert_gives_intact_frames(name):
    for frame in islice(open_source(name), 5):
        assert frame.image.shape == (64, 96, 3)
        assert frame.image[:, :32].std() < 3


def test_udp_stream_gives_frames():
    port, stop = reserve_port(socket.SOCK_DGRAM), threading.Event()
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.bind(("127.0.0.1", 0))
        thread = threading.Thread(
            target=send_repeatedly, args=(lambda chunk: sender.sendto(chunk, ("127.0.0.1", port)), stop)
        )
        thread.start()
        try:
            assert_gives_intact_frames(f"udp://127.0.0.1:{port}?localaddr=127.0.0.1")
        finally:
            stop.set()
            thread.join()


def test_silent_udp_port_names_cause(monkeypatch):
    monkeypatch.setattr("edgeyolo_core.streams.live.ffmpeg_stream.TIMEOUT_S", 0.1)
    with pytest.raises(UserError, match="No MPEG-TS stream arrived"):
        next(iter(open_source(f"udp://127.0.0.1:{reserve_port(socket.SOCK_DGRAM)}?localaddr=127.0.0.1")))


def test_endless_http_stream_gives_frames():
    def respond(handler):
        handler.send_headers({"Content-Type": "video/mp2t"})
        send_repeatedly(handler.wfile.write, threading.Event())

    with HttpServer(respond) as server:
        assert_gives_intact_frames(server.url)


def test_stream_cannot_open_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(encode_mpegts())

    def respond(handler):
        handler.send_headers({"Content-Type": "video/mp2t"})
        handler.wfile.write(b"ffconcat version 1.0\nfile private.ts\n")

    with HttpServer(respond) as server, pytest.raises(UserError):
        next(iter(open_source(server.url)))
