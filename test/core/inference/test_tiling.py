import numpy as np
import pytest

from edgeyolo_core import BadFrame, Detector, Pipeline, UserError
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.tile_merging import merge_tile_detections
from edgeyolo_core.inference.tiling import compute_tile_layout
from fixtures.blob_detector import create_blob_detector
from fixtures.nvidia import ONLY_TENSORRT_8
from fixtures.spot_model import RED, create_spot_image, write_with_metadata


def detect_rectangles(detector, *boxes):
    """Draw `boxes` in white on a 1920x1080 frame, and return the sorted xyxy of the detections."""
    image = np.zeros((1080, 1920, 3), np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 255
    return np.array(sorted(detector(image).xyxy.tolist()))


@pytest.mark.parametrize(
    ("frame_wh", "input_wh", "tile_count", "tile_wh"),
    [
        ((1920, 1080), (640, 640), 8, (640, 640)),
        ((1920, 1080), (640, 384), 16, (640, 384)),
        ((1920, 300), (640, 640), 4, (640, 300)),
        ((641, 640), (640, 640), 2, (640, 640)),
    ],
)
def test_nominal_tile_layout_covers_frame_with_overlap(frame_wh, input_wh, tile_count, tile_wh):
    tiles = compute_tile_layout(frame_wh, input_wh, 640, 0.2).xyxy
    assert len(tiles) == tile_count
    assert {tuple(size) for size in tiles[:, 2:] - tiles[:, :2]} == {tile_wh}
    assert (*tiles.min(0)[:2], *tiles.max(0)[2:]) == (0, 0, *frame_wh)
    for axis in (0, 1):
        assert (np.diff(np.unique(tiles[:, axis])) <= 0.8 * tile_wh[axis] + 1).all()


@pytest.mark.parametrize(
    ("settings", "frame_wh", "expected_shapes"),
    [
        # Four columns need 1.03 x (1920 + 3 x 128) / 4 = 594 pixels each, and two rows 1.03 x (1080 + 128) / 2 = 623.
        ({}, (1920, 1080), [(384, 640)] + [(640, 608)] * 8),
        ({"tile": 1280}, (3840, 2160), [(384, 640)] + [(640, 608)] * 8),
        ({}, (1920, 300), [(128, 640)] + [(320, 608)] * 4),
        # Nominal tiles fit exactly, so magnified ones of 672x672 would have 10% more pixels.
        ({}, (1152, 1152), [(640, 640)] * 5),
        ({}, (640, 360), [(384, 640)]),
        ({"input_size": "640x640"}, (1920, 1080), [(640, 640)] * 9),
    ],
)
def test_detector_adapts_inputs_to_frame_unless_input_size_is_set(spot_model, settings, frame_wh, expected_shapes):
    detector = create_blob_detector(spot_model, **settings)
    detector(create_spot_image(frame_wh))
    assert detector.input_shapes == expected_shapes


def test_stretch_model_stretches_full_frame_but_not_tiles(spot_model, tmp_path):
    detector = create_blob_detector(write_with_metadata(spot_model, tmp_path / "stretch.onnx", fit="stretch"))
    box = [1000, 500, 1012, 512]
    assert detect_rectangles(detector, box) == pytest.approx(np.array([box]), abs=1)
    assert detector.input_shapes == [(640, 640)] + [(640, 608)] * 8


@ONLY_TENSORRT_8
def test_tensorrt_builds_tile_engines_for_cameras_but_not_for_each_image_size(fake_gpu, spot_model):
    with Detector(spot_model, tile=640, batch=1) as detector:
        for frame_wh in ((900, 64), (1000, 96)):
            detector(create_spot_image(frame_wh, []))
        assert (len(fake_gpu.list_builds()), detector.backend.input_wh) == (1, (640, 640))
        results = []
        with Pipeline(detector, results.append, skip_tiles=True) as pipeline:
            # The spot fills a cell of the second tile, but none of the full frame.
            pipeline.submit(create_spot_image((1280, 64), [(x, y, RED) for x in (149, 150) for y in (3, 4)]))
        assert (len(fake_gpu.list_builds()), detector.backend.input_wh) == (3, (736, 96))
        assert results[0].detections.names == ["red"]


# The tiles' edges are at x = 448, 576, 896, 1024, 1344 and 1472, and at y = 474 and 606.
@pytest.mark.parametrize(("x", "y"), [(566, 100), (438, 464), (566, 596), (573, 100), (558, 588), (450, 476)])
def test_tiling_gives_one_box_each_for_small_and_large_object_on_tile_edges(spot_model, x, y):
    boxes = [[x, y, x + 20, y + 20], [900, 90, 1800, 990]]
    assert detect_rectangles(create_blob_detector(spot_model), *boxes) == pytest.approx(np.array(boxes), abs=3)


def test_tiling_merges_fragments_if_full_frame_misses_object(spot_model):
    box = [340, 400, 640, 700]
    assert detect_rectangles(create_blob_detector(spot_model, min_size=150), box) == pytest.approx(
        np.array([box]), abs=1
    )


def test_tiling_keeps_adjacent_objects_on_tile_edge_separate(spot_model):
    boxes = [[536, 100, 564, 120], [566, 100, 594, 120], [566, 122, 594, 142], [596, 100, 624, 120]]
    assert detect_rectangles(create_blob_detector(spot_model), *boxes) == pytest.approx(np.array(boxes), abs=1)


def test_merge_tile_detections_discards_contained_box_only_if_truncated():
    letterboxes = [Letterbox((1000, 1000), (500, 500)), Letterbox((500, 500), (500, 500), (400, 0))]
    person = [50, 50, 400, 450, 0.6, 0]
    truncated_arm = [2, 200, 150, 260, 0.9, 0]
    child = [200, 300, 260, 450, 0.8, 0]
    candidates = np.float32([[person, [0] * 6], [truncated_arm, child]])
    detections = merge_tile_detections(candidates, letterboxes, PostprocessSettings(), ("person",))
    assert detections.xyxy.tolist() == [[600, 300, 660, 450], [100, 100, 800, 900]]


def test_merge_tile_detections_finds_duplicates_among_more_pairs_than_one_chunk():
    # A column of 500 boxes in two images has 499,500 pairs that overlap in x.
    xyxy = [[10, 4 * row, 20, 4 * row + 3] for row in range(500)]
    candidates = np.float32([[[*box, 0.9, 0] for box in xyxy]] * 2)
    letterboxes = [Letterbox((100, 2000), (100, 2000))] * 2
    settings = PostprocessSettings(max_detections=1000)
    assert merge_tile_detections(candidates, letterboxes, settings, ("person",)).xyxy.tolist() == xyxy


def test_merge_tile_detections_averages_duplicates_by_score_and_resolution():
    letterboxes = [Letterbox((1000, 1000), (500, 500)), Letterbox((500, 500), (500, 500))]
    candidates = np.float32([[[55, 50, 105, 100, 0.8, 0]], [[100, 100, 200, 200, 0.6, 0]]])
    detections = merge_tile_detections(candidates, letterboxes, PostprocessSettings(), ("person",))
    # The weights are 0.8 x 0.5 ** 2 = 0.2 and 0.6, and the boxes are 10 pixels apart.
    assert detections.xyxy == pytest.approx(np.array([[102.5, 100, 202.5, 200]]))
    assert detections.score == pytest.approx([0.8])


@pytest.mark.parametrize(
    ("settings", "expected_count", "expected_warning_count"),
    [
        ({}, 558, 0),
        ({"max_detections": 558}, 558, 0),
        ({"max_detections": 557}, 557, 0),
        ({"max_detections": 5}, 5, 0),
        ({"tile": 0, "min_size": 5}, 300, 1),
    ],
)
def test_max_detections_limits_frame_and_truncation_is_reported(
    spot_model, caplog, settings, expected_count, expected_warning_count
):
    image = np.zeros((1080, 1920, 3), np.uint8)
    # 31 columns of 18 squares.
    for left in range(30, 1890, 60):
        for top in range(21, 1080, 60):
            image[top : top + 21, left : left + 21] = 255
    detector = create_blob_detector(spot_model, **settings)
    for _ in range(2):
        detections = detector(image)
        assert (len(detections), detections.truncated) == (expected_count, expected_count < 558)
    assert caplog.text.count("more than 300 detections") == expected_warning_count


@pytest.mark.parametrize(("model_fixture", "side"), [("spot_model", 640), ("fixed_size_model", 416)])
def test_tiling_detects_object_that_full_frame_inference_misses(request, model_fixture, side, cpu_backend):
    model = request.getfixturevalue(model_fixture)
    # The spot is in the last tile only, and aligned to its grid.
    image = create_spot_image((3 * side, side), [(3 * side // 8 - 12, 20, RED)])
    assert not Detector(model, backend=cpu_backend)(image)
    detections = Detector(model, backend=cpu_backend, tile=side, input_size=f"{side}x{side}")(image)
    assert detections.names == ["red"]
    assert detections.xyxy == pytest.approx(np.array([[3 * side - 146, 139, 3 * side - 46, 189]]))


def test_detector_rejects_tile_size_below_minimum(spot_model):
    with pytest.raises(UserError, match="tile is 1, but must be -1, 0, or an integer from 32"):
        Detector(spot_model, tile=1)


def test_detector_rejects_frame_that_needs_too_many_tiles(spot_model):
    with pytest.raises(BadFrame, match=r"into \d{4} tiles, but the limit is 256"):
        detect_rectangles(create_blob_detector(spot_model, tile=32))
