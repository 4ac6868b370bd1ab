import pytest

pytest.importorskip("rclpy")

from edgeyolo_core import UserError
from edgeyolo_ros.nodes.common.source_arguments import replace_source_arguments
from edgeyolo_ros.nodes.common.source_settings import SourceSettings


def test_split_by_camera_assigns_entries_and_default_frames():
    settings = SourceSettings(source=[0, "", "b.mp4"], calibration=["", "", "b.yaml"])
    front, side, rear = settings.split_by_camera(["front", "side", "/rover/rear"])
    assert (front.source, front.frame_id, front.calibration) == ("0", "front_optical_frame", "")
    assert side is None
    assert (rear.source, rear.frame_id, rear.calibration) == ("b.mp4", "rover_rear_optical_frame", "b.yaml")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"source": "0"}, "source has 1 value.* 2 camera"),
        ({"source": ["0", "1"], "calibration": "a.yaml"}, "calibration has 1 value"),
        ({"source": 1.5}, "source is 1.5, but must be a string"),
    ],
)
def test_source_settings_reject_invalid_values(values, message):
    with pytest.raises(UserError, match=message):
        SourceSettings(**values).split_by_camera(["front", "rear"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rtsp://a:b #c: d@camera.local/", "rtsp://a:b #c: d@camera.local/"),
        ("007", "007"),
        ('"a: b"', "a: b"),
        ("[0, 'csi://1']", ["0", "csi://1"]),
        ("[old] clip.mp4", "[old] clip.mp4"),
    ],
)
def test_replace_source_arguments_keeps_value_out_of_arguments(text, expected):
    (flag, rule, *others), values = replace_source_arguments(["-p", f"detector:source:={text}", "-p", "a:=[b key=1]"])
    name, placeholder = rule.split(":=")
    assert (flag, name, others) == ("-p", "detector:source", ["-p", "a:=[b key=1]"])
    assert values == {placeholder: expected}
