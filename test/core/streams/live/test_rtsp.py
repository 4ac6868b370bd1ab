import os
import socket
import threading
import time
import traceback
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.streams.sources import open_source
from fixtures.stream_servers import RtspServer, has_rtsp_server, read_send_time, reserve_port
from fixtures.waiting import wait_until

pytestmark = pytest.mark.skipif(not has_rtsp_server(), reason="needs gst-rtsp-server; see .ci/run")

PASSWORD = "hun@ter#2/x"
CLIENTS = {"url": "{}", "pipeline": "rtspsrc location={} protocols=tcp latency=0 ! decodebin"}


@pytest.fixture(scope="module")
def server():
    with RtspServer(key_interval=5, credentials=("admin", PASSWORD)) as server:
        yield server


def add_password(url, password=PASSWORD):
    return url.replace("//", f"//admin:{password}@")


@pytest.mark.parametrize("template", CLIENTS.values(), ids=CLIENTS)
def test_frames_have_increasing_capture_times(server, template):
    frames = list(islice(open_source(template.format(add_password(server.url))), 10))
    assert frames[0].source == template.format(add_password(server.url, "***"))
    assert frames[-1].has_stream_time
    assert (np.diff([frame.capture_time_s for frame in frames]) > 0).all()
    assert frames[-1].capture_time_s == pytest.approx(read_send_time(frames[-1].image), abs=2)


@pytest.mark.parametrize("template", CLIENTS.values(), ids=CLIENTS)
@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:hunter3@127.0.0.1:{port}/stream", "rejected the user name or password"),
        ("rtsp://admin:{password}@127.0.0.1:{port}/other", "(?i)not found"),
        ("rtsp://admin:{password}@127.0.0.1:{closed_port}/stream", "Connection refused|Failed to connect"),
    ],
    ids=["password", "path", "port"],
)
def test_failed_connection_names_cause_without_password(server, template, url, expected, capfd, caplog):
    name = template.format(url.format(port=server.port, closed_port=reserve_port(), password=PASSWORD))
    with pytest.raises(UserError, match=expected) as raised:
        next(iter(open_source(name)))
    output = [*traceback.format_exception(raised.type, raised.value, raised.tb), *capfd.readouterr(), caplog.text]
    assert "hun" not in "".join(output)


def test_silent_server_times_out(monkeypatch):
    monkeypatch.setattr("edgeyolo_core.streams.live.ffmpeg_stream.TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UserError, match="no data arrived"):
        next(iter(open_source(f"rtsp://127.0.0.1:{listener.getsockname()[1]}/")))


def test_stream_resumes_after_stall_and_after_restart_with_other_size(monkeypatch):
    monkeypatch.setattr("edgeyolo_core.streams.live.ffmpeg_stream.TIMEOUT_S", 0.7)
    threads = set(threading.enumerate())
    with RtspServer(key_interval=5) as server:
        descriptor_count = len(os.listdir("/proc/self/fd"))
        capture = open_source(server.url).live
        with closing(capture.iterate_frames(retry_first_connection=True)) as frames:
            assert next(frames).image.shape == (240, 320, 3)
            server.suspend()
            time.sleep(0.5)
            received_count = capture.get_status().received_count
            wait_until(lambda: not capture.get_status().connected)
            assert capture.get_status().received_count == received_count
            assert "no data arrived" in capture.get_status().last_error
            server.kill()
            server.size_wh = (640, 360)
            server.start()
            restart_time_s = time.time()
            frame = next(frame for frame in frames if read_send_time(frame.image) > restart_time_s - 0.01)
            assert frame.image.shape == (360, 640, 3)
            assert capture.get_status().reconnect_count >= 1
        wait_until(lambda: set(threading.enumerate()) <= threads)
        assert len(os.listdir("/proc/self/fd")) <= descriptor_count
