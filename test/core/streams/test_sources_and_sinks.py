import re
import struct
import sys
from contextlib import suppress

import cv2
import numpy as np
import pytest

from edgeyolo_core import BadFrame, UserError
from edgeyolo_core.imaging.encodings import decode_compressed_image
from edgeyolo_core.streams.sinks import open_sink, write_image
from edgeyolo_core.streams.sources import open_source


def create_gray_image(value, size_wh=(64, 48)):
    return np.full((size_wh[1], size_wh[0], 3), value, np.uint8)


@pytest.fixture
def directory_source(tmp_path):
    for name, value in {"f10.PNG": 200, "f2.png": 100, "f1 é.png": 50}.items():
        write_image(tmp_path / "in" / name, create_gray_image(value, (128, 96) if value == 200 else (64, 48)))
    (tmp_path / "in/._f2.png").write_text("from macOS")
    (tmp_path / "in/notes.txt").write_text("not an image")
    return open_source(str(tmp_path / "in"))


def test_directory_source_uses_natural_sort_order(directory_source):
    assert [(frame.source, frame.read_image()[0, 0, 0]) for frame in directory_source.iterate_frames()] == [
        ("f1 é.png", 50),
        ("f2.png", 100),
        ("f10.PNG", 200),
    ]


def test_directory_source_reads_first_image_of_mpo(tmp_path):
    left, right = (cv2.imencode(".jpg", create_gray_image(value))[1].tobytes() for value in (50, 200))
    (tmp_path / "a.MPO").write_bytes(left + right)
    assert [frame.read_image()[0, 0, 0] for frame in open_source(str(tmp_path)).iterate_frames()] == [50]


def test_open_source_does_not_mistake_rosbags_directory_for_library(tmp_path, monkeypatch):
    (tmp_path / "rosbags").mkdir()
    (tmp_path / "rosbags/drive.mcap").touch()
    # This makes monkeypatch remove the namespace package afterwards, even if rosbags was never imported.
    monkeypatch.setitem(sys.modules, "rosbags", None)
    for name in ("rosbags", "rosbags.rosbag2"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(UserError, match="rosbags is not installed"):
        open_source(str(tmp_path / "rosbags/drive.mcap"))


def test_exif_orientation_applies_to_files_but_not_messages(tmp_path):
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, 6, 0, 0)
    jpeg = cv2.imencode(".jpg", create_gray_image(9))[1].tobytes()
    rotated_jpeg = jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]
    (tmp_path / "a.jpg").write_bytes(rotated_jpeg)
    assert next(open_source(str(tmp_path / "a.jpg")).iterate_frames()).read_image().shape == (64, 48, 3)
    assert decode_compressed_image(rotated_jpeg, "jpeg").shape == (48, 64, 3)


@pytest.mark.parametrize("suffix", [".mp4", ".avi"])
def test_video_sink_keeps_frames_of_different_sizes(directory_source, tmp_path, suffix):
    with open_sink(tmp_path / f"out{suffix}", directory_source) as sink:
        for frame in directory_source.iterate_frames():
            sink(frame, frame.read_image())
    video = open_source(str(tmp_path / f"out{suffix}"))
    assert (video.source_type, video.rate_hz) == ("video", 25)
    assert [(frame.index, frame.read_image().mean()) for frame in video.iterate_frames()] == [
        (index, pytest.approx(value, abs=6)) for index, value in enumerate((50, 100, 200))
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("in", "would replace the source"),
        ("in/f2.png", "would replace the source"),
        ("one.jpg", "can hold one frame"),
        ("out.txt", "not an image"),
        pytest.param("caf\udce9/out.mp4", "is not UTF-8", id="Latin-1"),
    ],
)
def test_open_sink_rejects_unsafe_output_path(directory_source, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        open_sink(tmp_path / name, directory_source).__enter__()


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.jpg", "does not exist"), ("empty", "contains no images"), ("text.mp4", "neither an image nor a video")],
)
def test_open_source_error_names_invalid_source(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.mp4").write_text("hello")
    with pytest.raises(UserError, match=f"{name}.* {message}"):
        open_source(str(tmp_path / name))


@pytest.mark.parametrize(
    ("corruption", "expected"),
    [(0, [1, 2, 3, 4, 5]), (3, [0, 1, 2, 4, 5]), ("truncated", [0, 1, 2])],
)
def test_corrupt_video_yields_one_bad_frame_and_remaining_frames(tmp_path, corruption, expected):
    writer = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 48))
    for index in range(6):
        writer.write(create_gray_image(40 * index))
    writer.release()
    content = bytearray((tmp_path / "v.avi").read_bytes())
    starts = [match.start() for match in re.finditer(b"\xff\xd8", content)]
    if corruption == "truncated":
        del content[starts[3] - 8 :]
    else:
        end = content.index(b"\xff\xd9", starts[corruption])
        content[starts[corruption] : end] = bytes(end - starts[corruption])
    (tmp_path / "v.avi").write_bytes(content)

    def decode_frame_index(frame):
        with suppress(BadFrame):
            return round(frame.read_image().mean() / 40)

    indices = [decode_frame_index(frame) for frame in open_source(str(tmp_path / "v.avi")).iterate_frames()]
    # FFmpeg may skip a corrupt chunk without an error, and then the loss shows at the end.
    indices.remove(None)
    assert indices == expected


def test_open_source_rejects_text_file(tmp_path):
    (tmp_path / "list.txt").write_text("images/0001.jpg\n" * 500)
    with pytest.raises(UserError, match="neither an image nor a video"):
        open_source(str(tmp_path / "list.txt"))


def test_missing_webcam_raises_error_with_device_index():
    with pytest.raises(UserError, match="webcam 63 cannot be opened"):
        next(open_source("63").iterate_frames())
