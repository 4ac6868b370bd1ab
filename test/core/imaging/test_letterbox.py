import cv2
import numpy as np
import pytest

from edgeyolo_core.imaging.letterbox import apply_letterbox, compute_adaptive_input_wh, compute_resized_wh


@pytest.mark.parametrize(
    ("source_wh", "max_wh", "expected"),
    [
        ((1280, 720), (640, 640), (640, 384)),
        ((720, 1280), (640, 640), (384, 640)),
        ((640, 480), (416, 416), (416, 320)),
        ((100, 100), (416, 416), (416, 416)),
        ((1024, 64), (640, 640), (640, 64)),
        ((5000, 1), (640, 640), (640, 32)),
    ],
)
def test_compute_adaptive_input_wh_follows_aspect_ratio(source_wh, max_wh, expected):
    assert compute_adaptive_input_wh(source_wh, max_wh, 32) == expected


def test_compute_resized_wh_fills_long_side_exactly():
    assert {compute_resized_wh((width, 100), (416, 416))[0] for width in range(100, 3000)} == {416}


@pytest.mark.parametrize(
    ("source_wh", "content_wh"), [((300, 200), (96, 64)), ((200, 300), (64, 96)), ((7, 9), (74, 96))]
)
def test_apply_letterbox_aligns_top_left_and_pads_with_gray(source_wh, content_wh):
    image = np.random.RandomState(0).randint(0, 256, (source_wh[1], source_wh[0], 3), np.uint8)
    expected = np.full((96, 96, 3), 114, np.uint8)
    expected[: content_wh[1], : content_wh[0]] = cv2.resize(image, content_wh)
    canvas = np.full((96, 96, 3), 7, np.uint8)
    apply_letterbox(image, canvas)
    assert np.array_equal(canvas, expected)


def test_unscale_boxes_returns_clipped_source_coordinates():
    letterbox = apply_letterbox(np.zeros((720, 1280, 3), np.uint8), np.empty((384, 640, 3), np.uint8))
    boxes = np.array([[270, 155, 370, 205], [-5, 350, 700, 384]], np.float32)
    assert letterbox.unscale_boxes(boxes).tolist() == [[540, 310, 740, 410], [0, 700, 1280, 720]]


def test_stretch_mode_scales_axes_independently():
    canvas = np.zeros((100, 100, 3), np.uint8)
    letterbox = apply_letterbox(np.full((50, 400, 3), 9, np.uint8), canvas, "stretch")
    assert (canvas == 9).all()
    assert letterbox.unscale_boxes(np.array([[10, 10, 50, 50]], np.float32)).tolist() == [[40, 5, 200, 25]]
