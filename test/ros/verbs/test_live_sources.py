import json
import os
import signal
import time
from itertools import count, cycle, islice

import cv2
import numpy as np
import pytest

from edgeyolo_ros.cli import main
from fixtures.spot_model import BLUE, RED, create_spot_image
from fixtures.stream_servers import HttpServer, reserve_port, send_mjpeg

IMAGES = [create_spot_image(spots=[(10, 10, BLUE)]), create_spot_image(spots=[(60, 30, RED)])]


@pytest.fixture
def interrupting_url(tmp_path, monkeypatch):
    """A stream with a password, whose server presses Ctrl-C after 20 frames."""
    monkeypatch.chdir(tmp_path)
    request_indices = count()

    def iterate_images():
        # The first request only tells a stream from a file.
        if next(request_indices) == 0:
            return
        yield from islice(cycle(IMAGES), 20)
        os.kill(os.getpid(), signal.SIGINT)
        yield from cycle(IMAGES)

    with HttpServer(lambda handler: send_mjpeg(handler, iterate_images(), 0.02), ("admin", "hunter2")) as server:
        yield server.url.replace("//", "//admin:hunter2@") + "/video?token=hunter2"


def assert_no_password(directory, capfd, caplog):
    assert "hunter2" not in "".join([*capfd.readouterr(), caplog.text, *map(str, directory.rglob("*"))])
    assert not any(b"hunter2" in path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("output_name", ["out.avi", "frames"])
def test_detect_finishes_outputs_on_interrupt(interrupting_url, spot_model, tmp_path, capfd, caplog, output_name):
    start_time_ns = time.time_ns()
    assert main(["detect", str(spot_model), interrupting_url, "--json", "out.jsonl", "--out", output_name]) == 0
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    for record in records:
        assert [detection["class"] for detection in record["detections"]] == [("blue", "red")[record["frame"] % 2]]
        assert start_time_ns < record["stamp_ns"] < time.time_ns()
    if output_name == "frames":
        expected_names = [f"stream_{record['frame']:06d}.jpg" for record in records]
        assert sorted(os.listdir(output_name)) == expected_names != []
    else:
        assert cv2.VideoCapture(output_name).get(cv2.CAP_PROP_FRAME_COUNT) == len(records) > 0
    assert_no_password(tmp_path, capfd, caplog)


@pytest.mark.parametrize("max_retained_bytes", [10**9, 0])
def test_label_writes_dataset_on_interrupt(interrupting_url, tmp_path, capfd, caplog, monkeypatch, max_retained_bytes):
    monkeypatch.setattr("edgeyolo_core.labeling.recordings._MAX_RETAINED_BYTES", max_retained_bytes)
    assert main(["label", "none", interrupting_url, "--out", "data", "--classes", "spot"]) == 0
    images = [cv2.imread(str(path)) for path in tmp_path.rglob("127_0_0_1_*_video_*.jpg")]
    assert sorted(np.argmin([cv2.norm(image, expected) for expected in IMAGES]) for image in images) == [0, 1]
    assert_no_password(tmp_path, capfd, caplog)


def test_bench_profiles_first_frame_of_stream(spot_model, capsys):
    with HttpServer(lambda handler: send_mjpeg(handler, cycle(IMAGES))) as server:
        assert main(["bench", str(spot_model), "--profile", "--source", server.url, "--seconds", "0.05"]) == 0
    assert "1280x720" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [
        "detect {model} {url}",
        "detect {url} {image}",
        "detect {model} {image} {url}",
        "detect {model} {url} --rate {url}",
        "detect {model} {url} --topic /image",
        "detect {model} rtspsrc user-pw=hunter2 ! decodebin",
        "survey {url} --model {model} --out map",
        "{url}",
    ],
)
def test_error_message_has_no_password(arguments, spot_model, tmp_path, capfd, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("a.png", IMAGES[0])
    url = f"rtsp://admin:hunter2@127.0.0.1:{reserve_port()}/stream"
    try:
        status = main(arguments.format(url=url, model=spot_model, image="a.png").split())
    except SystemExit as error:
        status = error.code
    assert status in (1, 2)
    assert_no_password(tmp_path, capfd, caplog)
