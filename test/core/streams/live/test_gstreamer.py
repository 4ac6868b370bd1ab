import subprocess
import time
from itertools import islice

import pytest

from edgeyolo_core import UserError
from edgeyolo_core.streams.live import gstreamer_library
from edgeyolo_core.streams.sources import open_source
from fixtures.paths import ROOT
from fixtures.stream_servers import SYSTEM_PYTHON, has_gstreamer, has_rtsp_server

pytestmark = pytest.mark.skipif(not has_gstreamer(), reason="needs GStreamer; see .ci/run")


@pytest.mark.parametrize(
    "caps",
    ["BGR", "BGRx", "RGBA", "YUY2", "I420,colorimetry=bt601", "I420,colorimetry=bt709", "NV12,colorimetry=bt709"],
)
def test_pipeline_gives_source_color_in_each_format(caps):
    # The rows of this size are padded.
    source = f"videotestsrc num-buffers=1 pattern=solid-color foreground-color=0xffc86432 ! video/x-raw,format={caps}"
    (frame,) = open_source(f"{source},width=70,height=50")
    assert frame.image.shape == (50, 70, 3)
    assert abs(frame.image - (50.0, 100.0, 200.0)).max() <= 4


@pytest.mark.parametrize(
    "pipeline",
    [
        "gst-launch-1.0 -v videotestsrc is-live=true ! 'video/x-raw, width=(int)320' ! autovideosink",
        "videotestsrc ! tee name=t ! queue ! appsink drop=1 t. ! queue ! fakesink",
    ],
)
def test_pasted_pipeline_gives_stamped_frames(pipeline):
    start_time_s = time.time()
    frames = list(islice(open_source(pipeline), 3))
    assert start_time_s <= frames[1].capture_time_s < frames[2].capture_time_s <= time.time()


@pytest.mark.skipif(not has_rtsp_server(), reason="needs the system's OpenCV; see .ci/run")
def test_pipeline_runs_beside_system_opencv_that_uses_gstreamer():
    code = """
import cv2
from edgeyolo_core.streams.sources import open_source
pipeline = "videotestsrc pattern=red num-buffers=1 ! video/x-raw,format=BGR ! appsink"
capture = cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER)
print(next(iter(open_source(pipeline))).image[0, 0], capture.read()[1][0, 0])
"""
    output = subprocess.check_output([SYSTEM_PYTHON, "-EBsc", code], cwd=ROOT, text=True)
    assert output.split() == 2 * ["[", "0", "0", "255]"]


def test_stalled_pipeline_is_restarted(monkeypatch):
    monkeypatch.setattr("edgeyolo_core.streams.live.gstreamer_pipeline.TIMEOUT_S", 0.05)
    source = open_source("videotestsrc is-live=true ! video/x-raw,framerate=1/60")
    assert len(list(islice(source, 2))) == 2
    assert "no data arrived" in source.live.get_status().last_error


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        ("videotestsrc ! vidoeconvert ! appsink", 'no element "vidoeconvert"'),
        ("videotestsrc speed=2 ! appsink", 'no property "speed"'),
        ("videotestsrc ! jpegenc", "could not link jpegenc.* raw video"),
        ("filesrc location=missing.mp4 ! decodebin", 'No such file "missing.mp4"'),
        ("rtspsrc user-pw=correct hunter2 ! decodebin", "cannot parse"),
        ("csi://0", 'no element "nvarguscamerasrc". It needs a Jetson'),
    ],
)
def test_invalid_pipeline_names_cause(pipeline, expected, capfd):
    with pytest.raises(UserError, match=expected) as raised:
        next(iter(open_source(pipeline)))
    assert "hunter2" not in str(raised.value)
    assert capfd.readouterr() == ("", "")


def test_missing_gstreamer_gives_install_hint(monkeypatch):
    monkeypatch.setattr(gstreamer_library, "_LIBRARY_NAMES", ("libmissing.so", "libmissing.so"))
    gstreamer_library.load_gstreamer.cache_clear()
    with pytest.raises(UserError, match=r"GStreamer cannot be loaded.*apt install"):
        open_source("csi://0")
