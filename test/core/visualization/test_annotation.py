import numpy as np
import pytest

from edgeyolo_core import BadFrame, Detections
from edgeyolo_core.visualization.annotation import annotate, get_class_color


def draw_box(xyxy):
    image = np.full((200, 300, 3), 50, np.uint8)
    image.flags.writeable = False
    return annotate(image, Detections(np.float32([xyxy]), np.float32([0.9]), np.array([1]), ("cat", "dog")))


def draw_overlapping_boxes(box_count, track_id=None):
    xyxy = np.float32([[100 + 4 * index, 80, 200, 160] for index in range(box_count)])
    detections = Detections(xyxy, np.full(box_count, 0.9), np.arange(box_count), ("cat", "dog", "ox"), track_id)
    return annotate(np.full((200, 300, 3), 50, np.uint8), detections)


def test_annotate_draws_box_edges_and_leaves_interior_unchanged():
    canvas = draw_box([100, 80, 200, 160])
    assert {tuple(canvas[y, x]) for x, y in [(100, 120), (199, 120), (190, 80), (150, 159)]} == {get_class_color(1)}
    assert (canvas[85:155, 105:195] == 50).all()


def test_label_is_not_clipped_at_image_corner():
    def count_text_pixels(xyxy):
        return (draw_box(xyxy).max(2) < 40).sum()

    assert count_text_pixels([290, 0, 300, 60]) == count_text_pixels([100, 80, 200, 160]) > 20


def test_overlapping_label_moves_below_its_box():
    one_box = draw_overlapping_boxes(1)
    three_boxes = draw_overlapping_boxes(3)
    assert (three_boxes[:78] == one_box[:78]).all()
    assert tuple(one_box[163, 105]) == (50, 50, 50)
    assert tuple(three_boxes[163, 105]) == get_class_color(1)


def test_label_includes_track_id():
    assert (draw_overlapping_boxes(1, np.array([7])) != draw_overlapping_boxes(1)).any()


def test_label_shows_each_score_although_patches_are_cached():
    def draw_score(score, with_scores=True):
        detections = Detections(np.float32([[20, 40, 200, 90]]), np.float32([score]), np.array([0]), ("cat",))
        return annotate(np.zeros((100, 300, 3), np.uint8), detections, with_scores).tobytes()

    assert draw_score(0.91) == draw_score(0.912) != draw_score(0.92)
    assert draw_score(0.91, False) == draw_score(0.92, False) != draw_score(0.92)


@pytest.mark.parametrize("xyxy", [[-50, -50, 150, 100], [150, 100, 400, 400], [100, 80, 100, 80], [400, 0, 500, 50]])
def test_box_outside_image_or_without_area_does_not_wrap_around(xyxy):
    is_drawn = (draw_box(xyxy) != 50).any(2)
    left, top, right, bottom = xyxy
    # The margins are for the label.
    is_drawn[max(0, top - 25) : bottom + 25, max(0, min(left - 2, 200)) : right + 100] = False
    assert not is_drawn.any()


def test_annotate_accepts_channel_reversed_view():
    image = np.full((20, 30, 3), (1, 2, 3), np.uint8)[..., ::-1]
    detections = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), ())
    assert (annotate(image, detections) == (3, 2, 1)).all()


@pytest.mark.parametrize("offset_px", range(40, 80, 5))
def test_later_label_never_covers_text_of_earlier_one(offset_px):
    image = np.full((600, 3840, 3), 200, np.uint8)
    xyxy = np.float32([[100, 200, 900, 500], [100, 200 - offset_px, 900, 500]])
    detections = Detections(xyxy, np.float32([0.9, 0.8]), np.arange(2), ("jug", "Ball"))
    is_text = annotate(image, detections[:1]).max(2) < 40
    assert (annotate(image, detections)[is_text] < 40).all()


def test_image_of_another_size_than_detections_is_rejected():
    detections = Detections(np.float32([[1, 1, 9, 9]]), np.ones(1), np.zeros(1, int), ("cat",), image_wh=(60, 40))
    assert annotate(np.zeros((40, 60, 3), np.uint8), detections).any()
    with pytest.raises(BadFrame, match=r"image is 30x20, but detections\.image_wh is 60x40"):
        annotate(np.zeros((20, 30, 3), np.uint8), detections)
