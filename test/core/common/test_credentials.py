import pytest

from edgeyolo_core.common.credentials import redact_credentials, redact_message


@pytest.mark.parametrize(
    "template",
    [
        "rtsp://admin:{}@camera.local:554/main",
        "rtsp://me@example.org:{}@camera.local/main",
        "rtsp:/admin:{}@camera.local/main",
        "admin:{}@camera.local/main",
        "http://camera.local/video.cgi?user=admin&pwd={}&rate=5",
        "http://camera.local:81/videostream.cgi?loginuse=admin&loginpas={}",
        "http://camera.local/mjpeg?u=admin&p={}",
        "rtsp://camera.local/cam/realmonitor?channel=1&authbasic={}",
        'souphttpsrc location="http://camera.local/video?pwd={}" is-live=true ! jpegdec',
        "https://camera.local/live?access_token={}",
        "rtsp://camera.local/user=admin&password={}&channel=1",
        "rtspsrc location=rtsp://admin:{}@camera.local/main latency=0 ! decodebin",
        'rtspsrc location="rtsp://admin:{}@camera.local/main" ! decodebin',
        "rtspsrc location=rtsp://camera.local user-id=admin user-pw={} latency=0 ! decodebin",
        "souphttpsrc user-pw = {} ! jpegdec",
        "srtsrc passphrase={} ! tsdemux",
    ],
)
@pytest.mark.parametrize(
    "password", ["two words", "hunter2", "hun@ter#2/x", "12/34", "a:b?c", "x!y&z", "p%40ss", "pä$$'wort"]
)
def test_redact_credentials_replaces_only_password(template, password):
    assert redact_credentials(template.format(password)) == template.format("***")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://camera.local/?pwd=*** is a web page.", "http://camera.local/?pwd=*** is a web page."),
        ('rtspsrc user-pw="a ! b" ! decodebin', "rtspsrc user-pw=*** ! decodebin"),
        ("rtsp://admin:ab&pw=cd@camera.local/main", "rtsp://admin:***@camera.local/main"),
        ("http://camera.local:88/video?pwd=a@b", "http://camera.local:88/video?pwd=***"),
        ("https://token123@camera.local/", "https://***@camera.local/"),
        ("rtsp://a:x@one.local rtsp://b:y@two.local", "rtsp://a:***@one.local rtsp://b:***@two.local"),
        ("rtsp://camera.local/user=admin_password=x&y_channel=1", "rtsp://camera.local/user=admin_password=***"),
    ],
)
def test_redact_credentials_handles_irregular_forms(text, expected):
    assert redact_credentials(text) == expected


@pytest.mark.parametrize(
    "text", ["0", "photos/a@2x.png", "rtsp://camera.local:554/a?channel=1", "udp://@:5600", "x264enc key-int-max=5 ! a"]
)
def test_redact_credentials_keeps_text_without_credentials(text):
    assert redact_credentials(text) == text


def test_redact_message_removes_quoted_fragment_of_password():
    assert redact_message('no element "horse"', "rtspsrc user-pw=correct horse ! decodebin") == 'no element "***"'
