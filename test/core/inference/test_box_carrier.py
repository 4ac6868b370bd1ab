import cv2
import numpy as np
import pytest

from edgeyolo_core import Detections
from edgeyolo_core.inference.box_carrier import BoxCarrier
from fixtures.moving_objects import create_texture

SIZE_WH = (320, 240)
SCENE = create_texture((640, 480))
BLANK = np.full(SIZE_WH[::-1], 90, np.uint8)


def create_carrier(boxes, gray, frame_wh=SIZE_WH):
    count = len(boxes)
    xyxy = np.array(boxes, np.float32).reshape(-1, 4)
    detections = Detections(xyxy, np.linspace(0.9, 0.5, count), np.zeros(count, int), ("car",), np.arange(count) + 1)
    return BoxCarrier(detections, gray, frame_wh)


def render_scene(shift_x=0, shift_y=0, scale=1.0):
    """Return the scene magnified by `scale` around the center of the frame, and then shifted."""
    transform = np.array([[scale, 0, 160 - 320 * scale + shift_x], [0, scale, 120 - 240 * scale + shift_y]])
    return cv2.warpAffine(SCENE, transform, SIZE_WH)


@pytest.mark.parametrize("factor", [1, 6])
def test_boxes_follow_camera_motion_in_frame_pixels(factor):
    carrier = create_carrier([np.array([100, 80, 160, 140]) * factor], render_scene(), (320 * factor, 240 * factor))
    carrier.advance_to(render_scene(7, -3))
    result = carrier.advance_to(render_scene(12, -9))
    assert result.xyxy[0] / factor == pytest.approx([112, 71, 172, 131], abs=0.3)
    assert (result.carried, result.track_id.tolist(), result.score.tolist()) == (True, [1], [0.9])


def test_box_grows_with_approaching_object():
    carrier = create_carrier([[110, 70, 210, 170]], render_scene())
    for step in range(1, 6):
        result = carrier.advance_to(render_scene(scale=1.03**step))
    assert result.xyxy[0] == pytest.approx([102, 62, 218, 178], abs=2)


def test_crowd_of_small_boxes_is_carried():
    boxes = np.array([[x, y, x + 8, y + 8] for x in range(20, 290, 12) for y in range(20, 210, 12)])
    result = create_carrier(boxes, render_scene()).advance_to(render_scene(4, 2))
    assert result.xyxy == pytest.approx(boxes + np.array([4, 2, 4, 2]), abs=0.5)


def test_leaving_object_is_clipped_and_then_removed():
    carrier = create_carrier([[270, 100, 310, 140], [100, 100, 140, 140]], render_scene())
    results = [carrier.advance_to(render_scene(9 * step)) for step in range(1, 7)]
    assert results[2].xyxy[0] == pytest.approx([297, 100, 320, 140], abs=1)
    assert [result.track_id.tolist() for result in results] == [[1, 2]] * 4 + [[2]] * 2


def test_entering_object_grows_from_border_to_twice_its_size():
    carrier = create_carrier([[0, 100, 20, 140]], render_scene())
    results = [carrier.advance_to(render_scene(8 * step)) for step in range(1, 5)]
    assert results[0].xyxy[0] == pytest.approx([0, 100, 28, 140], abs=1)
    assert results[3].xyxy[0] == pytest.approx([12, 100, 52, 140], abs=1)


def test_textureless_object_is_followed_by_its_outline():
    first, second = (cv2.rectangle(BLANK.copy(), (x, 60), (x + 120, 180), 200, -1) for x in (100, 106))
    result = create_carrier([[100, 60, 220, 180]], first).advance_to(second)
    assert result.xyxy[0] == pytest.approx([106, 60, 226, 180], abs=0.5)


def test_unmeasurable_box_keeps_its_velocity_with_larger_variance():
    carrier = create_carrier([[100, 80, 160, 140]], render_scene())
    measured = carrier.advance_to(render_scene(5))
    assert len(carrier.get_measured_detections()) == 1
    extrapolated = carrier.advance_to(BLANK)
    assert extrapolated.xyxy[0] == pytest.approx([110, 80, 170, 140], abs=0.3)
    assert extrapolated.flow_variance[0] > 10 * measured.flow_variance[0] > 0
    assert len(carrier.get_measured_detections()) == 0


def test_empty_keyframe_gives_empty_carried_result():
    result = create_carrier([], BLANK).advance_to(BLANK)
    assert (result.xyxy.shape, result.carried) == ((0, 4), True)
