"""Videos that PyAV writes, in the containers and codecs that OpenCV cannot write."""

import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")

from edgeyolo_core import BadFrame, UserError
from edgeyolo_core.streams.sources import open_source

FRAME_COUNT = 30
CONTAINERS = {
    "faststart.mp4": {"movflags": "faststart"},
    "fragmented.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "a.mov": {"movflags": "faststart"},
    "a.mkv": {"cluster_time_limit": "200"},
    "live.mkv": {"live": "1"},
    "a.webm": {"cluster_time_limit": "200"},
    "a.avi": {},
    "a.ts": {},
}


def create_frames(count=FRAME_COUNT):
    images = np.random.RandomState(0).randint(0, 256, (count, 64, 64, 3), np.uint8)
    return [av.VideoFrame.from_ndarray(image, "bgr24") for image in images]


def write_video(path, frames, codec=None, ticks=None, **codec_attributes):
    """Encode `frames` to `path`. `ticks` are their timestamps, in units of 1/25 s."""
    with av.open(str(path), "w", container_options=CONTAINERS.get(path.name, {})) as container:
        stream = container.add_stream(codec or ("libvpx" if path.suffix == ".webm" else "libx264"), 25)
        for name, value in {"width": 64, "height": 64, "gop_size": 5, **codec_attributes}.items():
            setattr(stream.codec_context, name, value)
        for tick, frame in zip(ticks or range(len(frames)), frames):
            frame.pts = tick
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_video(path):
    """Return the readable frames' images, and the other frames' error messages."""
    images = []
    errors = []
    for frame in open_source(str(path)).iterate_frames():
        try:
            images.append(frame.read_image())
        except BadFrame as error:
            errors.append(str(error))
    return images, errors


@pytest.mark.parametrize("has_pyav", [True, False])
@pytest.mark.parametrize("name", CONTAINERS)
def test_only_the_truncated_copy_of_a_video_is_reported(tmp_path, monkeypatch, name, has_pyav):
    path = write_video(tmp_path / name, create_frames())
    if not has_pyav:
        monkeypatch.setitem(sys.modules, "av", None)
    images, errors = read_video(path)
    assert (len(images), errors) == (FRAME_COUNT, [])
    content = path.read_bytes()
    path.write_bytes(content[: int(0.96 * len(content)) | 1])
    images, errors = read_video(path)
    assert len(images) >= FRAME_COUNT - 5
    assert f"{name} is truncated" in errors[-1]


@pytest.mark.parametrize("name", [name for name in CONTAINERS if name != "fragmented.mp4"])
def test_frames_lost_in_the_middle_of_a_video_are_reported(tmp_path, name):
    content = bytearray(write_video(tmp_path / name, create_frames()).read_bytes())
    start = len(content) // 2
    length = len(content) // 8
    content[start : start + length] = bytes(length)
    (tmp_path / name).write_bytes(content)
    images, errors = read_video(tmp_path / name)
    assert FRAME_COUNT // 2 < len(images) < FRAME_COUNT
    assert "corrupt" in errors[0]


@pytest.mark.parametrize("name", ["faststart.mp4", "a.mkv"])
def test_variable_frame_rate_gives_each_frame_its_timestamp(tmp_path, name):
    path = write_video(tmp_path / name, create_frames(5), ticks=[0, 1, 2, 27, 52])
    assert [frame.time_s for frame in open_source(str(path)).iterate_frames()] == pytest.approx(
        [0, 0.04, 0.08, 1.08, 2.08]
    )


def test_av1_is_decoded_or_its_codec_is_named(tmp_path, monkeypatch):
    encoder = "libsvtav1" if "libsvtav1" in av.codecs_available else "libaom-av1"
    # As root, SVT-AV1 gives its calling thread real-time priority, which later tests' processes would inherit.
    with ThreadPoolExecutor(1) as pool:
        path = pool.submit(write_video, tmp_path / "a.mp4", create_frames(2), encoder).result()
    assert [len(items) for items in read_video(path)] == [2, 0]
    monkeypatch.setitem(sys.modules, "av", None)
    try:
        outcome = f"{len(read_video(path)[0])} frames"
    except UserError as error:
        outcome = str(error)
    assert outcome == "2 frames" or ("codec" in outcome and "`video` extra" in outcome)


# The YUV values of RGB (200, 50, 20), by each standard's equations.
# FFmpeg numbers BT.709 1 and BT.601 6; 3 is reserved.
@pytest.mark.parametrize(
    ("colorspace", "color_range", "yuv"),
    [(1, 1, (84, 100, 195)), (1, 2, (80, 96, 204)), (6, 2, (91, 88, 205)), (3, 2, (91, 88, 205))],
)
def test_decoding_applies_color_matrix_and_range(tmp_path, colorspace, color_range, yuv):
    planes = np.repeat(np.array(yuv, np.uint8), [4096, 1024, 1024]).reshape(96, 64)
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    frame.colorspace = colorspace
    frame.color_range = color_range
    path = write_video(tmp_path / "a.mkv", [frame], "ffv1", colorspace=colorspace, color_range=color_range)
    assert read_video(path)[0][0][32, 32].tolist() == pytest.approx([20, 50, 200], abs=4)


def test_16_bit_gray_video_is_stretched_like_a_topic(tmp_path):
    ramp = np.tile(np.linspace(29000, 29630, 64).astype(np.uint16), (64, 1))
    path = write_video(tmp_path / "a.mkv", [av.VideoFrame.from_ndarray(ramp, "gray16le")], "ffv1", pix_fmt="gray16le")
    assert read_video(path)[0][0][0, :, 0].tolist() == pytest.approx(np.linspace(0, 255, 64), abs=5)
