import gc
import hashlib
import io
import time
from itertools import islice, repeat
from urllib.request import parse_http_list, parse_keqv_list

import cv2
import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.streams.live.multipart import iterate_parts
from edgeyolo_core.streams.sources import open_source
from fixtures.stream_servers import HttpServer, reserve_port, send_mjpeg

IMAGE = np.full((48, 64, 3), 100, np.uint8)
JPEG = cv2.imencode(".jpg", IMAGE)[1].tobytes()


def serve_file(content, content_type, length=None):
    def respond(handler):
        handler.send_headers({"Content-Type": content_type, "Content-Length": length or len(content)})
        handler.wfile.write(content)

    return HttpServer(respond)


def test_mjpeg_stream_with_password_is_stamped_by_synchronized_camera():
    def respond(handler):
        send_mjpeg(handler, repeat(IMAGE), get_timestamp=lambda: time.time() - 0.3)

    with HttpServer(respond, ("admin", "p@s#s/w")) as server:
        frame = list(islice(open_source(server.url.replace("//", "//admin:p@s#s/w@") + "/video"), 5))[-1]
        assert time.time() - frame.capture_time_s >= 0.3
        assert (frame.image == 100).all()
        with pytest.raises(UserError, match=r"admin:\*\*\*@.* rejected the user name or password"):
            next(iter(open_source(server.url.replace("//", "//admin:wrong@"))))


def test_digest_authentication_sends_wrong_password_once():
    answers = []

    def compute_hash(*fields):
        return hashlib.md5(":".join(fields).encode()).hexdigest()

    def respond(handler):
        if header := handler.headers["Authorization"]:
            answer = parse_keqv_list(parse_http_list(header[len("Digest ") :]))
            answers.append(answer)
            if answer["response"] == compute_hash(compute_hash("admin:cam:hunter2"), "n", compute_hash("GET:/v")):
                return send_mjpeg(handler, repeat(IMAGE))
        return handler.send_headers({"WWW-Authenticate": 'Digest realm="cam", nonce="n"'}, 401)

    with HttpServer(respond) as server:
        url = f"{server.url}/v"
        for rejected_url in (url, url.replace("//", "//admin:wrong@")):
            with pytest.raises(UserError, match="rejected the user name or password"):
                next(iter(open_source(rejected_url)))
        assert len(answers) == 1
        assert next(iter(open_source(url.replace("//", "//admin:hunter2@")))).image.shape == IMAGE.shape


def test_mjpeg_stream_reconnects_and_changes_size():
    with HttpServer(lambda handler: send_mjpeg(handler, [IMAGE, IMAGE[:32]])) as server:
        source = open_source(server.url)
        shapes = set()
        for frame in source:
            shapes.add(frame.image.shape)
            if len(shapes) == 2 and source.live.get_status().reconnect_count:
                break
    assert shapes == {(48, 64, 3), (32, 64, 3)}


def test_local_camera_is_not_requested_through_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{reserve_port()}")
    with serve_file(JPEG, "image/jpeg") as server:
        assert open_source(server.url).is_single_image


def test_password_does_not_follow_redirect_to_other_origin():
    def redirect(handler):
        handler.send_headers({"Location": other.url}, 302)

    credentials = ("admin", "hunter2")
    other = HttpServer(lambda handler: send_mjpeg(handler, repeat(IMAGE)), credentials)
    with other, HttpServer(redirect, credentials) as server, pytest.raises(UserError, match="rejected"):
        next(iter(open_source(server.url.replace("//", "//admin:hunter2@"))))


@pytest.mark.parametrize(
    "part",
    [
        b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(JPEG), JPEG),
        b"--b\ncontent-length:%d\n\n%b" % (len(JPEG), JPEG),
        b"--b\r\nContent-Type: image/jpeg\r\n\r\n%b\r\n\r\n" % JPEG,
        b"--b\r\nContent-Type: image/jpeg\r\n\r\n%b" % JPEG,
    ],
    ids=["length", "bare line feeds", "no length", "no line break"],
)
def test_iterate_parts_reads_camera_variants(part):
    assert [content for _, content in iterate_parts(io.BytesIO(3 * part + part[:-100]))] == 3 * [JPEG]


def test_iterate_parts_rejects_oversized_part():
    with pytest.raises(ValueError, match="Content-Length"):
        next(iterate_parts(io.BytesIO(b"--b\r\nContent-Length: 99999999999\r\n\r\n")))


def test_image_url_is_single_image_whose_download_is_removed():
    with serve_file(JPEG, "image/jpeg") as server:
        source = open_source(f"{server.url}/snapshot.cgi?pwd=hunter2")
    assert source.is_single_image
    assert [(frame.source, frame.image.shape) for frame in source] == [("snapshot.jpg", (48, 64, 3))]
    directory = source.files[0].parent
    del source
    gc.collect()
    assert not directory.exists()


def test_no_temporary_directory_exists_while_connecting(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    listings = []

    def respond(handler):
        listings.append(list(tmp_path.iterdir()))
        send_mjpeg(handler, [])

    with HttpServer(respond) as server:
        open_source(server.url)
    assert listings == [[]]


def test_video_url_gives_every_frame(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 48))
    for _ in range(7):
        writer.write(IMAGE)
    writer.release()
    with serve_file((tmp_path / "clip.avi").read_bytes(), "application/octet-stream") as server:
        source = open_source(f"{server.url}/clip.avi")
    assert (source.is_live, source.rate_hz, [frame.index for frame in source]) == (False, 10, list(range(7)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((b"<html>", "text/html"), "is a web page"),
        ((b"#EXTM3U", "application/vnd.apple.mpegurl"), "is a playlist"),
        ((JPEG, "image/jpeg", 10_000), "bytes missing"),
        ((JPEG, "video/mp4", 10**17), "do not fit"),
        ((b"{}", "application/json"), "/api is neither an image nor a video"),
    ],
)
def test_unusable_response_names_cause(arguments, expected):
    with serve_file(*arguments) as server, pytest.raises(UserError, match=f"^(The download of )?http.*{expected}"):
        next(iter(open_source(f"{server.url}/api")))


def test_unreachable_url_opens_as_live_source():
    source = open_source(f"http://127.0.0.1:{reserve_port()}/")
    assert source.is_live
    with pytest.raises(UserError, match="Connection refused"):
        next(iter(source))
