import pytest

from edgeyolo_core import UserError
from edgeyolo_core.streams.live.pipeline_description import complete_pipeline, create_csi_pipeline, is_pipeline
from edgeyolo_core.streams.live.urls import StreamUrl
from edgeyolo_core.streams.sources import open_source

SINK = "videoconvert ! video/x-raw,format={BGR} ! appsink name=edgeyolo_sink max-buffers=1 drop=true"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("RTSP://camera.local/a b", "rtsp://camera.local/a%20b"),
        ("rtsp://admin:p@s#s/w@camera.local:554/a", "rtsp://admin:p%40s%23s%2Fw@camera.local:554/a"),
        ("rtsp://admin:12/34@camera/a", "rtsp://admin:12%2F34@camera/a"),
        ("rtsp://admin:p%40ss@[::1]:554/a", "rtsp://admin:p%40ss@[::1]:554/a"),
        ("http://a:b@camera.local/v?pwd=x@y#z", "http://a:b@camera.local/v?pwd=x@y%23z"),
        ("http://camera.local:80/a@2x.png", "http://camera.local:80/a@2x.png"),
        ("http://camera:88/v.cgi?pwd=x@y", "http://camera:88/v.cgi?pwd=x@y"),
        ("udp://@:5600", "udp://:5600"),
    ],
)
def test_stream_url_escapes_password(text, expected):
    assert StreamUrl.parse(text).format_url() == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("videotestsrc", True),
        ("v4l2src!appsink", True),
        ("v4l2src device=/dev/video0 ! jpegdec", True),
        ("uridecodebin uri=file:///a.mp4", True),
        ("gst-launch-1.0 -e videotestsrc", True),
        ("v4l2src device /dev/video0 ! jpegdec", True),
        ("videotestsrc !", True),
        ("clip.mp4", False),
        ("wow!.mp4", False),
        ("my clips/wow!.mp4", False),
        ("src", False),
    ],
)
def test_is_pipeline_distinguishes_paths(name, expected):
    assert is_pipeline(name) == expected


@pytest.mark.parametrize(
    ("pipeline", "expected_start"),
    [
        ("v4l2src", "v4l2src"),
        ("v4l2src ! appsink drop=1", "v4l2src"),
        ("gst-launch-1.0 -v v4l2src ! \\\n video/x-raw ! xvimagesink sync=false -e", "v4l2src ! video/x-raw"),
        ("rtspsrc user-pw=a!b ! decodebin", 'rtspsrc user-pw="a!b" ! decodebin'),
        ("rtspsrc location='rtsp://a:b#!@cam.local/x'", 'rtspsrc location="rtsp://a:b%23%21@cam.local/x"'),
        ('rtspsrc location="rtsp://a:b c\'@cam.local/x"', 'rtspsrc location="rtsp://a:b%20c%27@cam.local/x"'),
        (
            "nvarguscamerasrc ! 'video/x-raw(memory:NVMM), width=640' ! nvegltransform ! nveglglessink",
            "nvarguscamerasrc ! video/x-raw(memory:NVMM), width=640 ! nvvidconv",
        ),
        ("nvv4l2camerasrc ! nvvidconv ! video/x-raw", "nvv4l2camerasrc ! nvvidconv ! video/x-raw"),
    ],
)
def test_complete_pipeline_ends_in_own_appsink(pipeline, expected_start):
    assert complete_pipeline(pipeline, ("BGR",)).startswith(f"{expected_start} ! {SINK}")


def test_create_csi_pipeline_applies_options():
    assert create_csi_pipeline("csi://1?size=1920x1080&rate=29.97&flip=2") == (
        "nvarguscamerasrc sensor-id=1 ! video/x-raw(memory:NVMM),width=1920,height=1080,format=NV12,framerate=2997/100"
        " ! nvvidconv flip-method=2 ! video/x-raw,format=I420"
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("csi://front", "has no sensor number"),
        ("csi://0?flop=2", "Did you mean 'flip'"),
        ("csi://0?size=4k", "invalid size '4k'"),
        ("rtsp://admin:hunter2@127.0.0.1:port/", "no valid host and port"),
        ("rstp://admin:hunter2@127.0.0.1/", "unsupported scheme rstp"),
        ("rtsp:/admin:hunter2@127.0.0.1/", "does not exist"),
    ],
)
def test_open_source_rejects_invalid_address(name, expected):
    with pytest.raises(UserError, match=expected) as raised:
        open_source(name)
    assert "hunter2" not in str(raised.value)
