import threading
from types import SimpleNamespace

import pytest

pytest.importorskip("rclpy")

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_ros.nodes.common import video_receiver
from fixtures.ros import create_header
from fixtures.video_packets import encode_panning_video
from fixtures.waiting import wait_until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(video_receiver, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


def submit_packet(receiver, packet):
    # The stamps are constant, so only the sequence numbers reveal a loss.
    message = SimpleNamespace(format="h264", data=packet.content)
    receiver.submit_message(message, create_header(0), sequence_number=packet.index + 1)


def list_decoded_indices(frames):
    return [index for index, frame in enumerate(frames) if not isinstance(frame.image, BadFrame)]


def test_sequence_numbers_reveal_loss_of_whole_key_frame_interval(clock):
    frames = []
    receiver = video_receiver.VideoReceiver("/video", frames.append)
    packets = encode_panning_video("h264")
    for packet in packets[:3] + packets[11:18]:
        submit_packet(receiver, packet)
    wait_until(lambda: len(frames) == 10)
    receiver.close()
    assert list_decoded_indices(frames) == [0, 1, 2, 8, 9]
    assert "/video has lost a video packet" in str(frames[3].image)


def test_single_backlog_is_skipped_to_recent_key_frame_and_adds_no_delay(clock):
    frames = []
    may_continue = threading.Event()
    receiver = video_receiver.VideoReceiver("/video", lambda frame: (frames.append(frame), may_continue.wait()))
    for packet in encode_panning_video("h264", size_wh=(1024, 512)):
        clock.now_s = 0.04 * packet.index
        submit_packet(receiver, packet)
        wait_until(lambda: frames)
    may_continue.set()
    wait_until(lambda: len(frames) == 32)
    receiver.close()
    assert list_decoded_indices(frames) == [0, *range(24, 32)]
    assert "Decoding /video is too slow" in str(frames[20].image)


def test_resumed_stream_waits_for_key_frame_without_sequence_numbers(clock):
    frames = []
    receiver = video_receiver.VideoReceiver("/video", frames.append)
    packets = encode_panning_video("h264")
    for run in (packets[:3], packets[11:18]):
        for packet in run:
            receiver.submit_message(SimpleNamespace(format="h264", data=packet.content), create_header(0), None)
        receiver.skip_to_key_frame()
    wait_until(lambda: len(frames) == 10)
    receiver.close()
    assert list_decoded_indices(frames) == [0, 1, 2, 8, 9]


def test_error_on_decoding_thread_is_raised_to_owner():
    receiver = video_receiver.VideoReceiver("/video", lambda _: 1 / 0)
    submit_packet(receiver, encode_panning_video("h264")[0])
    with pytest.raises(ZeroDivisionError):
        wait_until(receiver.raise_if_failed, 10)
    receiver.close()
