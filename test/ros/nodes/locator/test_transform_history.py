from types import SimpleNamespace

import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import TransformStamped

from edgeyolo_core import BadFrame
from edgeyolo_ros.nodes.locator.transform_history import TransformHistory
from fixtures.ros import create_header


class FakeBuffer:
    """Replaces tf2_ros.Buffer, which is not on PyPI. A lookup returns its two frames and the buffer's contents."""

    def __init__(self):
        self._contents = []

    def set_transform(self, transform, authority):
        self._contents.append((transform.child_frame_id, transform.header.stamp.sec))

    def set_transform_static(self, transform, authority):
        self._contents.append((transform.child_frame_id, "static"))

    def lookup_transform(self, target_frame, source_frame, time):
        return SimpleNamespace(transform=((target_frame, source_frame), self._contents))


def create_transform(parent, child, sec, nanosec=0):
    transform = TransformStamped(header=create_header(sec, nanosec), child_frame_id=child)
    transform.header.frame_id = parent
    return transform


@pytest.fixture
def history():
    history = TransformHistory(FakeBuffer, "map", max_gap_s=0.3, max_skew_s=0.05)
    history.add_static_transforms([create_transform("base", "cam_optical", 0)])
    history.add_dynamic_transforms([create_transform("map", "base", 100, 900_000_000)])
    history.lookup_transform(create_header(100))
    return history


def test_backward_jump_keeps_only_static_transforms(history):
    history.add_dynamic_transforms([create_transform("map", "base", 3), create_transform("map", "base", 4)])
    assert history.lookup_transform(create_header(3))[1] == [("cam_optical", "static"), ("base", 3), ("base", 4)]


@pytest.mark.parametrize(
    "transforms",
    [
        [("map", "base", 100, 800_000_000)],
        [("map", "base", 100, 900_000_000)],
        [("base", "wheel", 100), ("base", "wheel", 0)],
        [("earth", "map", 100), ("earth", "map", 0)],
    ],
    ids=["reordered", "repeated", "frame below the chain", "frame above the chain"],
)
def test_history_is_kept_without_a_jump_between_camera_and_world(history, transforms):
    history.add_dynamic_transforms([create_transform(*arguments) for arguments in transforms])
    assert len(history.lookup_transform(create_header(100))[1]) == 2 + len(transforms)


def test_lookup_rejects_a_gap_unless_near_a_transform_or_constant(history):
    moved_transform = create_transform("map", "base", 104)
    moved_transform.transform.translation.x = 1.0
    history.add_dynamic_transforms([create_transform("map", "base", 102), moved_transform])
    with pytest.raises(BadFrame, match=r"gap of 2\.000 s in map -> base"):
        history.lookup_transform(create_header(103))
    for image_header in (create_header(101), create_header(103, 980_000_000)):
        assert history.lookup_transform(image_header)[0] == ("map", "cam_optical")


def test_lookup_removes_leading_slashes():
    image_header = create_header(1)
    image_header.frame_id = "/cam_optical"
    assert TransformHistory(FakeBuffer, "/map", 0.3, 0.05).lookup_transform(image_header)[0] == ("map", "cam_optical")
