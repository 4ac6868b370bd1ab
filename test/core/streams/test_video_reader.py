import os
import re
import struct
import sys

import cv2
import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.streams.sources import open_source
from fixtures.images import (
    INVERSE_ORIENTATIONS,
    PHOTO_BGR,
    compute_mean_difference,
    create_files_declaring_size,
    encode_with_orientation,
)

# The matrices that FFmpeg writes for each EXIF orientation.
DISPLAY_MATRICES = {
    1: (1, 0, 0, 1),
    2: (-1, 0, 0, 1),
    3: (-1, 0, 0, -1),
    4: (1, 0, 0, -1),
    5: (0, 1, 1, 0),
    6: (0, 1, -1, 0),
    7: (0, -1, -1, 0),
    8: (0, -1, 1, 0),
}


@pytest.fixture(autouse=True, params=["pyav", "opencv"])
def decoder(request, monkeypatch):
    if request.param == "pyav":
        pytest.importorskip("av")
    else:
        monkeypatch.setitem(sys.modules, "av", None)
    return request.param


def write_video(path, image, codec="mp4v", frame_count=2):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 10, image.shape[1::-1])
    for _ in range(frame_count):
        writer.write(np.ascontiguousarray(image))
    writer.release()
    return bytearray(path.read_bytes())


def read_frames(path):
    return [frame.read_image() for frame in open_source(str(path)).iterate_frames()]


@pytest.mark.parametrize("orientation", DISPLAY_MATRICES)
def test_video_is_oriented_by_display_matrix(tmp_path, orientation):
    path = tmp_path / ("a.MOV" if orientation % 2 else "a.mp4")
    content = write_video(path, INVERSE_ORIENTATIONS[orientation](PHOTO_BGR))
    struct.pack_into(">2i4x2i", content, content.index(b"tkhd") + 44, *(n << 16 for n in DISPLAY_MATRICES[orientation]))
    path.write_bytes(content)
    assert [compute_mean_difference(frame, PHOTO_BGR) < 9 for frame in read_frames(path)] == [True, True]


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.mp4"), "café 10:30 %d.MP4"], ids=ascii)
def test_video_opens_with_special_characters_in_name(tmp_path, name):
    (tmp_path / name).write_bytes(write_video(tmp_path / "a.mp4", PHOTO_BGR))
    assert len(read_frames(tmp_path / name)) == 2


def test_exif_orientation_applies_to_jpeg_without_suffix(tmp_path):
    (tmp_path / "photo").write_bytes(encode_with_orientation("JPEG", 6))
    assert compute_mean_difference(read_frames(tmp_path / "photo")[0], PHOTO_BGR) < 9


def test_video_above_pixel_limit_is_rejected(tmp_path, monkeypatch):
    write_video(tmp_path / "a.avi", PHOTO_BGR, "MJPG")
    monkeypatch.setattr("edgeyolo_core.imaging.image_header.MAX_PIXELS", 80 * 48 - 1)
    with pytest.raises(UserError, match=r"a.avi is 80x48, but the maximum"):
        open_source(str(tmp_path / "a.avi"))


def test_oversized_video_is_rejected_from_its_header(tmp_path, monkeypatch, decoder):
    content = write_video(tmp_path / "a.mp4", PHOTO_BGR)
    struct.pack_into(">II", content, content.index(b"tkhd") + 80, 16_000 << 16, 16_000 << 16)
    monkeypatch.delattr(cv2, "VideoCapture")
    # PyAV limits the decoder itself, so it checks the actual frame size instead of the track header.
    for oversized in (create_files_declaring_size(16_000)["a.png"], *([content] if decoder == "opencv" else [])):
        (tmp_path / "a.mp4").write_bytes(oversized)
        with pytest.raises(UserError, match=r"a.mp4 is 16000x16000, but the maximum"):
            open_source(str(tmp_path / "a.mp4"))


def test_video_with_edit_list_is_not_reported_as_truncated(tmp_path):
    content = write_video(tmp_path / "a.mp4", PHOTO_BGR, frame_count=20)
    # As after `ffmpeg -ss 1 -c copy`: the edit list skips the first of two seconds.
    (ticks_per_second,) = struct.unpack_from(">I", content, content.index(b"mdhd") + 16)
    struct.pack_into(">II", content, content.index(b"elst") + 12, 1000, ticks_per_second)
    struct.pack_into(">I", content, content.index(b"tkhd") + 24, 1000)
    (tmp_path / "a.mp4").write_bytes(content)
    assert len(read_frames(tmp_path / "a.mp4")) == 10


def test_empty_avi_chunks_are_excluded_from_frame_count_and_rate(tmp_path):
    content = write_video(tmp_path / "a.avi", PHOTO_BGR, "MJPG", frame_count=20)
    entries = [match.start() for match in re.finditer(b"00dc", content) if match.start() > content.index(b"idx1")]
    for entry in entries[1::2]:
        offset, size = struct.unpack_from("<II", content, entry + 8)
        struct.pack_into("<I4sI", content, content.index(b"movi") + offset + 4, 0, b"JUNK", size - 8)
        struct.pack_into("<I", content, entry + 12, 0)
    (tmp_path / "a.avi").write_bytes(content)
    assert (len(read_frames(tmp_path / "a.avi")), open_source(str(tmp_path / "a.avi")).rate_hz) == (10, 5)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "MJPG"), ("a.mkv", "mp4v"), ("a.mp4", "mp4v")])
@pytest.mark.parametrize("missing_bytes", [20, 700])
def test_video_source_reports_truncated_file(tmp_path, name, codec, missing_bytes):
    path = tmp_path / name
    path.write_bytes(write_video(path, PHOTO_BGR, codec, frame_count=100)[:-missing_bytes])
    with pytest.raises(UserError, match=f"{name} is truncated"):
        read_frames(path)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile {}\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlist_does_not_open_another_file(tmp_path, name, template):
    write_video(tmp_path / "other.mp4", PHOTO_BGR)
    reference = "other.mp4" if name == "list.mp4" else tmp_path / "other.mp4"
    (tmp_path / name).write_text(template.format(reference))
    with pytest.raises(UserError, match="neither an image nor a video"):
        open_source(str(tmp_path / name))
    assert "OPENCV_FFMPEG_CAPTURE_OPTIONS" not in os.environ


def test_avi_that_lost_chunks_in_the_middle_is_reported(tmp_path):
    content = write_video(tmp_path / "a.avi", PHOTO_BGR, "MJPG", frame_count=40)
    start = len(content) // 2
    length = len(content) // 4
    content[start : start + length] = bytes(length)
    (tmp_path / "a.avi").write_bytes(content)
    with pytest.raises(UserError, match="corrupt"):
        read_frames(tmp_path / "a.avi")
