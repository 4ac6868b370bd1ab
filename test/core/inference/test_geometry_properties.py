"""Property-based tests of letterboxing, NMS and tiling against their definitions."""

import math
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from edgeyolo_core import BadFrame
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.imaging.letterbox import Letterbox, apply_letterbox, compute_adaptive_input_wh, compute_resized_wh
from edgeyolo_core.inference.nms import run_nms, select_detections
from edgeyolo_core.inference.tile_merging import merge_tile_detections
from edgeyolo_core.inference.tiling import compute_tile_layout

FRAME_SIZES = st.tuples(st.integers(1, 400), st.integers(1, 400)) | st.sampled_from(
    [(1, 60_000), (60_000, 1), (2, 9000)]
)
INPUT_SIZES = st.tuples(*[st.integers(1, 8).map(lambda multiple: 32 * multiple)] * 2)
FIT_MODES = st.sampled_from(["letterbox", "stretch"])
NMS_KINDS = st.sampled_from(["iou", "diou", "none"])


def compute_exact_scale(frame_wh, input_wh):
    return min(Fraction(input_side, frame_side) for input_side, frame_side in zip(input_wh, frame_wh))


@given(FRAME_SIZES, INPUT_SIZES, FIT_MODES)
def test_letterbox_fills_input_at_maximum_scale_and_pads_with_gray(frame_wh, input_wh, fit):
    scale = compute_exact_scale(frame_wh, input_wh)
    width, height = input_wh if fit == "stretch" else (max(1, math.floor(side * scale)) for side in frame_wh)
    canvas = np.zeros((*input_wh[::-1], 3), np.uint8)
    expected = np.full((*input_wh[::-1], 3), 114)
    expected[:height, :width] = 1, 2, 3
    letterbox = apply_letterbox(np.full((*frame_wh[::-1], 3), (1, 2, 3), np.uint8), canvas, fit)
    assert np.array_equal(canvas, expected)
    (source_box,) = letterbox.unscale_boxes(np.float32([[-9, 0, width, height + 9]]))
    assert source_box == pytest.approx([0, 0, *frame_wh], rel=1e-6)


@given(FRAME_SIZES, INPUT_SIZES, FIT_MODES, st.data())
def test_unscale_boxes_inverts_letterbox_within_half_an_input_pixel(frame_wh, input_wh, fit, data):
    left, right = sorted(data.draw(st.sets(st.integers(0, frame_wh[0]), min_size=2, max_size=2)))
    top, bottom = sorted(data.draw(st.sets(st.integers(0, frame_wh[1]), min_size=2, max_size=2)))
    image = np.zeros((*frame_wh[::-1], 3), np.uint8)
    image[top:bottom, left:right] = 255
    canvas = np.empty((*input_wh[::-1], 3), np.uint8)
    letterbox = apply_letterbox(image, canvas, fit)
    ys, xs = np.nonzero(canvas[..., 0] > 127)
    assume(len(xs))
    (actual,) = letterbox.unscale_boxes(np.float32([[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]))
    half_input_pixel = np.tile(np.divide(frame_wh, letterbox.content_wh), 2) / 2
    assert (np.abs(actual - (left, top, right, bottom)) <= half_input_pixel + 0.51).all()


@given(FRAME_SIZES, INPUT_SIZES)
def test_adaptive_input_size_is_smallest_that_preserves_scale(frame_wh, max_wh):
    scale = compute_exact_scale(frame_wh, max_wh)
    for frame_side, input_side, max_side in zip(frame_wh, compute_adaptive_input_wh(frame_wh, max_wh, 32), max_wh):
        assert input_side % 32 == 0
        assert input_side - 32 < max(1, math.floor(frame_side * scale)) <= input_side <= max_side


def compute_reference_overlap(box_a, box_b, nms_kind):
    width, height = (max(0, min(box_a[i + 2], box_b[i + 2]) - max(box_a[i], box_b[i])) for i in (0, 1))
    area_sum = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (box_a, box_b))
    iou = Fraction(width * height, area_sum - width * height)
    squared_distance = sum(((box_a[i] + box_a[i + 2] - box_b[i] - box_b[i + 2]) / 2) ** 2 for i in (0, 1))
    squared_diagonal = sum((max(box_a[i + 2], box_b[i + 2]) - min(box_a[i], box_b[i])) ** 2 for i in (0, 1))
    return {"iou": iou, "diou": iou - (squared_distance / squared_diagonal) ** 0.6, "none": -1}[nms_kind]


@given(
    st.integers(0, 40).flatmap(lambda count: st.binary(min_size=5 * count, max_size=5 * count)),
    st.integers(0, 16).map(lambda sixteenths: sixteenths / 16),
    st.integers(1, 50),
    NMS_KINDS,
    st.sampled_from([1 / 64, 1, 256]),
    st.sampled_from([3, 40, 20_000]),
    st.sampled_from([0, 96]),
)
def test_run_nms_matches_reference_on_any_boxes(
    content, threshold, max_boxes, nms_kind, scale, max_pairs, max_dense_boxes
):
    # Few distinct, exactly representable coordinates make ties and overlaps equal to the threshold common.
    rows = np.frombuffer(content, np.uint8).reshape(-1, 5).astype(int) % (12, 12, 12, 12, 3)
    boxes = np.hstack([rows[:, :2] - 4, rows[:, :2] + rows[:, 2:4] - 3]).tolist()
    group_ids = rows[:, 4] ** 2 * 16_000
    expected = []
    for index, box in enumerate(boxes):
        same_group = [other for other in expected if group_ids[other] == group_ids[index]]
        overlaps = [compute_reference_overlap(box, boxes[other], nms_kind) for other in same_group]
        assume(nms_kind != "diou" or not any(0 < abs(overlap - threshold) < 1e-5 for overlap in overlaps))
        if all(overlap <= threshold for overlap in overlaps):
            expected.append(index)
    with mock.patch.multiple("edgeyolo_core.inference.nms", _MAX_PAIRS=max_pairs, _MAX_DENSE_BOXES=max_dense_boxes):
        actual = run_nms(np.float32(boxes).reshape(-1, 4) * scale, group_ids, threshold, max_boxes, nms_kind)
    assert actual.tolist() == expected[:max_boxes]


COORDINATES = st.floats(-50, 300, width=32) | st.floats(width=32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    st.lists(st.tuples(*[COORDINATES] * 4, st.floats(0, 1, width=32), st.integers(0, 1)), min_size=1, max_size=12),
    FRAME_SIZES,
    NMS_KINDS,
)
def test_select_detections_returns_nonempty_boxes_inside_frame_for_any_candidates(rows, frame_wh, nms_kind):
    rows = np.float32(sorted(rows, key=lambda row: -row[4]))
    letterbox = Letterbox(frame_wh, compute_resized_wh(frame_wh, (256, 256)))
    settings = PostprocessSettings(score_threshold=0.25, nms_kind=nms_kind)
    detections = select_detections(rows, letterbox, settings, ("a", "b"))
    for left, top, right, bottom in detections.xyxy:
        assert 0 <= left < right <= frame_wh[0]
        assert 0 <= top < bottom <= frame_wh[1]
    assert detections.score.tolist() == sorted((score for score in detections.score if score >= 0.25), reverse=True)


@given(st.tuples(*[st.integers(1, 3000)] * 2) | FRAME_SIZES, INPUT_SIZES, st.integers(32, 1500), st.floats(0.05, 0.5))
def test_nominal_tile_layout_covers_frame_with_minimum_tile_count(frame_wh, input_wh, tile_size, overlap):
    tile_wh = [min(length, tile_size * side // max(input_wh)) for length, side in zip(frame_wh, input_wh)]
    min_counts = [1 + math.ceil((length - side) / (side * (1 - overlap))) for length, side in zip(frame_wh, tile_wh)]
    if np.prod(min_counts) > 256:
        with pytest.raises(BadFrame, match="but the limit is 256"):
            compute_tile_layout(frame_wh, input_wh, tile_size, overlap)
        return
    layout = compute_tile_layout(frame_wh, input_wh, tile_size, overlap)
    tiles = layout.xyxy if layout else np.array([[0, 0, *frame_wh]])
    assert (tiles[:, 2:] - tiles[:, :2] == tile_wh).all()
    assert (*tiles.min(0)[:2], *tiles.max(0)[2:]) == (0, 0, *frame_wh)
    assert len(np.unique(tiles, axis=0)) == len(tiles) == np.prod(min_counts)
    for axis, side in enumerate(tile_wh):
        assert (np.diff(np.unique(tiles[:, axis])) < side * (1 - overlap) + 1).all()


@given(st.tuples(*[st.integers(1, 3000)] * 2), INPUT_SIZES, st.integers(32, 1500), st.floats(0.05, 0.5))
def test_adapted_tile_layout_keeps_overlap_and_magnifies_within_pixel_limit(frame_wh, input_wh, tile_size, overlap):
    nominal_wh = [tile_size * side // max(input_wh) for side in input_wh]
    assume(np.prod(np.ceil(np.divide(frame_wh, nominal_wh) / (1 - overlap))) < 200)
    nominal, layout = (compute_tile_layout(frame_wh, input_wh, tile_size, overlap, stride) for stride in (None, 32))
    assume(nominal)
    assert layout.tile_count * np.prod(layout.input_wh) <= 1.05 * nominal.tile_count * np.prod(input_wh)
    min_magnification = 1 if layout == nominal else 1.03
    for axis, offsets in enumerate((layout.lefts, layout.tops)):
        side, length = layout.input_wh[axis], layout.tile_wh[axis]
        assert side % 32 == 0
        assert side <= 7 / 6 * input_wh[axis]
        assert side / length >= min_magnification * max(input_wh) / tile_size - 1e-9
        assert (offsets[0], offsets[-1] + length) == (0, frame_wh[axis])
        assert (length - np.diff(offsets) > overlap * nominal_wh[axis] - 1).all()


@st.composite
def generate_scene(draw):
    """Return a frame size and the xyxy of non-overlapping objects in it."""
    frame_wh = (draw(st.integers(330, 1200)), draw(st.integers(100, 900)))
    objects = []
    for _ in range(draw(st.integers(1, 6))):
        width, height = (draw(st.integers(4, 60) | st.integers(4, side)) for side in frame_wh)
        left = draw(st.integers(0, frame_wh[0] - width))
        top = draw(st.integers(0, frame_wh[1] - height))
        box = [left, top, left + width, top + height]
        if all(compute_reference_overlap(box, other, "iou") == 0 for other in objects):
            objects.append(box)
    return frame_wh, objects


@given(generate_scene(), st.floats(0.05, 0.5), st.booleans(), st.integers(0, 999).map(np.random.RandomState))
def test_merge_tile_detections_reconstructs_objects_from_fragments(scene, overlap, is_detected_in_full_frame, random):
    frame_wh, objects = scene
    regions = [[0, 0, *frame_wh], *compute_tile_layout(frame_wh, (320, 320), 320, overlap).xyxy.tolist()]
    letterboxes = []
    for left, top, right, bottom in regions:
        size_wh = (right - left, bottom - top)
        letterboxes.append(Letterbox(size_wh, compute_resized_wh(size_wh, (320, 320)), (left, top)))
    candidates = np.zeros((len(regions), len(objects), 6), np.float32)
    for rows, letterbox, region in zip(candidates, letterboxes, regions):
        fragments = np.clip(objects, region[:2] * 2, region[2:] * 2) - region[:2] * 2
        rows[:, :4] = random.permutation(fragments) * np.tile(np.divide(letterbox.content_wh, letterbox.source_wh), 2)
        rows[:, 4] = np.sort(random.uniform(0.5, 1, len(rows)))[::-1]
    if not is_detected_in_full_frame:
        candidates[0, :, 4] = 0
    detections = merge_tile_detections(candidates, letterboxes, PostprocessSettings(), ("object",))
    assert sorted(detections.xyxy.round().tolist()) == sorted(objects)
