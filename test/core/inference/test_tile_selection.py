"""Tile skipping through `Pipeline`, on 640x360 frames with 15 tiles, in which only a tile can detect an object."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from edgeyolo_core import Pipeline
from fixtures.blob_detector import create_blob_detector
from fixtures.waiting import wait_until

# Tiles of 160x160 start at x = 0, 120, 240, 360 and 480, and at y = 0, 100 and 200.
SETTINGS = {"tile": 160, "input_size": "160x160", "min_size": 8}
TILE_COUNT = 15
# A texture with features for the motion estimate, and no pixel that the detector takes for white.
GROUND = cv2.resize(np.random.default_rng(0).integers(0, 180, (45, 160, 3), np.uint8), None, fx=8, fy=8)


def create_frame(*objects_xy, camera_x=0, background=GROUND, brightness=255):
    """Return the view of `background` from `camera_x`, with a 12-pixel square at each of `objects_xy` on it."""
    image = background.copy()
    for x, y in objects_xy:
        image[y : y + 12, x : x + 12] = brightness
    return image[:, camera_x : camera_x + 640]


def run_frames(detector, frames, cameras=None, **options):
    """Return the top left corners of each frame's detections, and the number of tiles that ran in each."""
    results = []
    tile_counts = []
    with Pipeline(detector, results.append, **{"skip_tiles": True, **options}) as pipeline:
        for index, frame in enumerate(frames):
            detector.input_shapes.clear()
            pipeline.submit(frame, cameras[index] if cameras else 0)
            wait_until(lambda: len(results) > len(tile_counts))
            tile_counts.append(len(detector.input_shapes) - 1)
    statistics = pipeline.statistics
    assert statistics.tiles - statistics.skipped_tiles == sum(tile_counts)
    return [sorted(result.detections.xyxy[:, :2].round().tolist()) for result in results], tile_counts


@pytest.fixture
def detector(spot_model):
    return create_blob_detector(spot_model, **SETTINGS)


@pytest.mark.parametrize("live", [False, True])
def test_only_tile_with_object_runs_after_first_frame(detector, live):
    corners, tile_counts = run_frames(detector, [create_frame((50, 50))] * 3, live=live)
    assert (corners, tile_counts) == ([[[50, 50]]] * 3, [TILE_COUNT, 1, 1])


@pytest.mark.parametrize("live", [False, True])
def test_every_tile_runs_without_skip_tiles(detector, live):
    assert run_frames(detector, [create_frame()] * 2, live=live, skip_tiles=False)[1] == [TILE_COUNT] * 2


def test_detector_call_runs_every_tile_of_repeated_image(detector):
    for _ in range(2):
        detector(create_frame())
    assert len(detector.input_shapes) == 2 * (1 + TILE_COUNT)


def test_object_that_appears_in_skipped_tile_is_detected_immediately_despite_camera_motion(detector):
    frames = [create_frame(*[(330, 170)] * (index >= 3), camera_x=5 * index) for index in range(5)]
    corners, tile_counts = run_frames(detector, frames)
    assert corners == [[], [], [], [[315, 170]], [[310, 170]]]
    assert max(tile_counts[1:]) <= 3


def test_static_object_is_revealed_and_followed_across_tiles_by_fast_camera(detector):
    camera_xs = range(0, 400, 30)
    corners, tile_counts = run_frames(detector, [create_frame((680, 50), camera_x=x) for x in camera_xs])
    assert corners == [[[680 - x, 50]] if x >= 60 else [] for x in camera_xs]
    assert max(tile_counts[1:]) < TILE_COUNT / 2


def test_slow_change_accumulates_until_tile_runs(detector):
    background = np.full_like(GROUND, 100)
    # A standard deviation of 50 gives the largest margin, 16.
    background[180:] = 0
    frames = [create_frame((48, 48), background=background, brightness=value) for value in range(100, 130, 7)]
    assert run_frames(detector, frames)[1] == [TILE_COUNT, 0, 0, 1, 0]


def test_low_contrast_object_counts_as_change_in_dark_frame(detector):
    background = GROUND // 8
    frames = [create_frame(background=background)] * 2 + [create_frame((48, 48), background=background, brightness=25)]
    assert run_frames(detector, frames)[1] == [TILE_COUNT, 0, 1]


def test_refresh_finds_object_that_is_too_faint_to_count_as_change(detector):
    background = np.full_like(GROUND, 198)
    frames = [create_frame(background=background)] + [
        create_frame((600, 320), background=background, brightness=202)
    ] * 32
    corners, tile_counts = run_frames(detector, frames)
    assert corners[15] == []
    assert corners[-2:] == [[[600, 320]]] * 2
    assert max(tile_counts[1:]) <= 2


def test_scene_cut_and_size_change_run_every_tile(detector):
    frames = [create_frame(), create_frame(), create_frame(camera_x=640), create_frame(camera_x=640)[:350]]
    assert run_frames(detector, frames)[1] == [TILE_COUNT, 0, TILE_COUNT, TILE_COUNT]


def test_cameras_have_separate_state(detector):
    frames = [create_frame((50, 50)), create_frame(camera_x=640)] * 2
    corners, tile_counts = run_frames(detector, frames, cameras=[0, 1, 0, 1])
    assert (corners, tile_counts) == ([[[50, 50]], []] * 2, [TILE_COUNT, TILE_COUNT, 1, 0])


@pytest.mark.parametrize(
    ("score", "settings", "expected_count"),
    [(0.2, {}, 1), (0.1, {}, 0), (0.9, {"classes": ["red"]}, 0), (0.9, {"classes": ["blue"]}, 1)],
)
def test_candidate_near_threshold_keeps_tile_running_if_its_class_is_requested(
    spot_model, score, settings, expected_count
):
    detector = create_blob_detector(spot_model, get_score=lambda _: score, **SETTINGS, **settings)
    assert run_frames(detector, [create_frame((50, 50))] * 2)[1] == [TILE_COUNT, expected_count]


def test_low_score_candidate_of_full_frame_runs_its_tile(spot_model):
    # Only the full frame, in which the square is 3 pixels wide, has a candidate.
    detector = create_blob_detector(spot_model, get_score=lambda _: 0.2, **{**SETTINGS, "min_size": 2, "max_size": 4})
    assert run_frames(detector, [create_frame((48, 48))] * 2)[1] == [TILE_COUNT, 1]


def test_tile_stops_running_four_frames_after_its_last_candidate(detector):
    assert run_frames(detector, [create_frame((50, 50))] + [create_frame()] * 5)[1][1:] == [1] * 4 + [0]


def test_new_settings_apply_to_every_tile_immediately(spot_model):
    detector = create_blob_detector(spot_model, get_score=lambda _: 0.1, **SETTINGS)

    def generate_frames():
        yield from [create_frame((50, 50))] * 2
        detector.postprocess_settings = replace(detector.postprocess_settings, score_threshold=0.05)
        yield create_frame((50, 50))

    assert run_frames(detector, generate_frames())[0] == [[], [], [[50, 50]]]


def test_selection_does_not_depend_on_timing_of_stages(detector):
    frames = [create_frame((100 + 20 * index, 90), camera_x=7 * index) for index in range(10)]
    corners, tile_counts = run_frames(detector, frames)
    results = []
    with Pipeline(detector, results.append, skip_tiles=True) as pipeline:
        for frame in frames:
            pipeline.submit(frame)
    assert corners == [[[100 + 13 * index, 90]] for index in range(10)]
    assert [result.detections.xyxy[:, :2].round().tolist() for result in results] == corners
    assert pipeline.statistics.skipped_tiles == 10 * TILE_COUNT - sum(tile_counts)


@pytest.mark.parametrize("frame_wh", [(700, 1), (1, 700), (161, 3)])
def test_skipping_accepts_frame_that_is_thinner_than_thumbnail_pixel(spot_model, frame_wh):
    frames = [np.zeros((*frame_wh[::-1], 3), np.uint8)] * 2
    assert run_frames(create_blob_detector(spot_model, tile=160, input_size="64x64"), frames)[1][1] == 0
