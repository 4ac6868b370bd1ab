import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest

from edgeyolo_core import Detections, Tracker
from edgeyolo_core.imaging.camera_motion import CameraMotionEstimator

RED, BLUE = (0, 0, 200), (200, 0, 0)


def create_row(x, y, score=0.9, class_id=0):
    return x, y, score, class_id


def create_detections(*objects, size_wh=(40, 100)):
    """Return boxes of `size_wh`. Each of `objects` is a tuple of arguments for `create_row`."""
    rows = np.array([create_row(*arguments) for arguments in objects], np.float32).reshape(-1, 4)
    return Detections(np.hstack([rows[:, :2], rows[:, :2] + size_wh]), rows[:, 2], rows[:, 3].astype(int), ("a", "b"))


def track_frames(frames, times_s=None, **options):
    """Return the track ids that a new tracker reports for each of `frames`, by default at 25 Hz."""
    tracker = Tracker()
    times_s = np.arange(len(frames)) / 25 if times_s is None else times_s
    return [
        tracker(create_detections(*frame, **options), time_s).track_id.tolist()
        for frame, time_s in zip(frames, times_s)
    ]


def create_texture(seed=0):
    noise = np.random.default_rng(seed).integers(0, 255, (90, 120, 3), np.uint8)
    return cv2.resize(noise, (1200, 900), interpolation=cv2.INTER_CUBIC)


def test_tracker_keeps_ids_of_crossing_objects():
    assert track_frames([[(5 * step, 0), (300 - 5 * step, 6)] for step in range(60)]) == [[1, 2]] * 60


def test_tracker_keeps_id_when_object_reverses_direction():
    assert track_frames([[(200 - 4 * abs(step), 0)] for step in range(-50, 50)]) == [[1]] * 100


def test_low_confidence_detections_continue_but_do_not_start_or_report_tracks():
    low_confidence_frames = [[(0, 3 * step, 0.15), (300, 0, 0.15)] for step in range(50)]
    assert track_frames([[(0, 0)], *low_confidence_frames, [(0, 150)]]) == [[1], *[[]] * 50, [1]]
    assert track_frames([[(0, 0)], *[[]] * 51, [(0, 150)]])[-1] == [2]


def test_lower_score_threshold_reports_low_confidence_detections_of_existing_tracks():
    tracker = Tracker()
    tracker(create_detections((0, 0)), 0)
    detections = create_detections((1, 0, 0.15), (300, 0, 0.15))
    assert tracker(detections, 0.04, score_threshold=0.1).track_id.tolist() == [1]


def test_tracker_confirms_high_confidence_and_persistent_but_not_intermittent_detections():
    frames = [[(0, 0, 0.5), (200, 0, 0.35)] for _ in range(8)]
    for frame in frames[1::2]:
        frame.append((400, 0, 0.35))
    assert track_frames(frames) == [[1]] * 2 + [[1, 2]] * 6


def test_lower_start_score_confirms_persistent_low_confidence_object():
    tracker = Tracker(start_score=0.1)
    counts = [len(tracker(create_detections((0, 0, 0.25)), step / 25, score_threshold=0.1)) for step in range(4)]
    assert counts == [0, 0, 1, 1]


def test_tracker_keeps_ids_across_dropped_frames():
    # After the gap, object 2 is where a tracker that counts frames instead of seconds would predict object 1.
    steps = np.array([*range(10), 25, 26, 29, 45])
    frames = [[(200 + 8 * step, 0), (80 + 8 * step, 0)] for step in steps]
    assert track_frames(frames, steps / 25) == [[1, 2]] * len(steps)


@pytest.mark.parametrize(("occluded_count", "expected_id"), [(45, 1), (55, 2)])
def test_occluded_object_keeps_id_for_two_seconds(occluded_count, expected_id):
    frames = [[] if 10 <= step < 10 + occluded_count else [(4 * step, 0)] for step in range(11 + occluded_count)]
    assert track_frames(frames)[-1] == [expected_id]


def test_tracker_matches_small_objects_without_overlap_at_low_frame_rate():
    frames = [[(15 * step, 0), (15 * step, 100)] for step in range(6)]
    assert track_frames(frames, np.arange(6) / 2, size_wh=(10, 10)) == [[1, 2]] * 6


@pytest.mark.parametrize(("time_s", "expected_id"), [(100.0, 1), (102.0, 1), (99.9, 2), (0.0, 2), (106.0, 2)])
def test_time_jump_resets_tracks_without_reusing_ids(time_s, expected_id):
    assert track_frames([[(0, 0)]] * 2, [100.0, time_s]) == [[1], [expected_id]]


@pytest.mark.parametrize("stamp_s", [0.0, 100.0])
@pytest.mark.parametrize(("occluded_count", "expected_id"), [(45, 1), (55, 2)])
def test_tracks_expire_under_a_constant_stamp(stamp_s, occluded_count, expected_id):
    frames = [[(0, 0)], *[[]] * occluded_count, [(0, 0)]]
    assert track_frames(frames, [stamp_s] * len(frames))[-1] == [expected_id]


@pytest.mark.parametrize(("occluded_count", "expected_id"), [(15, 1), (18, 2)])
def test_constant_stamp_counts_the_frames_between_keyframes(occluded_count, expected_id):
    tracker = Tracker()
    results = [
        tracker(create_detections(*frame), 0, frame_count=3) for frame in [[(0, 0)], *[[]] * occluded_count, [(0, 0)]]
    ]
    assert results[-1].track_id.tolist() == [expected_id]


def test_tracker_keeps_ids_when_stamp_steps_back_one_millisecond():
    stamps_s = np.arange(20) / 25
    stamps_s[10] = stamps_s[9] - 0.001
    assert track_frames([[(8 * step, 0), (120 + 8 * step, 0)] for step in range(20)], stamps_s) == [[1, 2]] * 20


@pytest.mark.parametrize("rate_hz", [5, 30])
def test_tracker_keeps_ids_when_frames_are_reordered(rate_hz):
    steps = np.array([0, 1, 2, 3, 5, 4, 6, 7, 9, 8, 10])
    frames = [[(8 * step, 0), (120 + 8 * step, 0)] for step in steps]
    assert track_frames(frames, steps / rate_hz) == [[1, 2]] * len(steps)


def test_tracker_matches_across_classes_only_at_high_iou():
    assert track_frames([[(0, 0)], [(1, 0, 0.9, 1)], [(15, 0, 0.9, 0)]]) == [[1], [1], [2]]


@pytest.mark.parametrize(("camera_motion", "is_stable"), [(True, True), (False, False)])
def test_motion_compensation_keeps_ids_under_camera_shake(camera_motion, is_stable):
    tracker = Tracker(camera_motion=camera_motion)
    texture = create_texture()
    track_ids = []
    for step, (x, y) in enumerate(np.random.default_rng(0).integers(100, 150, (20, 2))):
        detections = create_detections((400 - x, 300 - y), (440 - x, 300 - y), size_wh=(12, 12))
        track_ids.append(tracker(detections, step / 25, texture[y : y + 480, x : x + 640]).track_id.tolist())
    assert (track_ids == [[1, 2]] * 20) == is_stable


def test_estimate_motion_returns_full_size_transform_or_none_without_texture():
    estimator = CameraMotionEstimator()
    no_boxes = np.empty((0, 4))
    expected = cv2.getRotationMatrix2D((500, 400), 3, 1.03)
    assert estimator.estimate_motion(create_texture(), no_boxes) is None
    actual = estimator.estimate_motion(cv2.warpAffine(create_texture(), expected, (1200, 900)), no_boxes)
    assert actual @ (900, 700, 1) == pytest.approx(expected @ (900, 700, 1), abs=1)
    blank_images = [np.zeros(shape, np.uint8) for shape in ((9, 9, 3), (9, 9, 3), (1, 1, 3))]
    assert [estimator.estimate_motion(image, no_boxes) for image in blank_images] == [None] * 3


def test_motion_compensation_ignores_large_moving_object():
    tracker = Tracker()
    static_box = [1050, 400, 1060, 410]
    for step, left in enumerate((50, 80)):
        image = create_texture()
        image[:, left : left + 850] = create_texture(1)[:, :850]
        xyxy = np.float32([[left, 0, left + 850, 900], static_box])
        tracked = tracker(Detections(xyxy, np.full(2, 0.9), np.zeros(2, int), ("a",)), step / 25, image)
    assert tracked.track_id.tolist() == [1, 2]


def test_flow_overrides_prediction_and_ignores_unknown_ids():
    tracker = Tracker()
    tracker(create_detections((0, 0), (100, 0)), 0)
    swapped = create_detections((100, 0), (0, 0))
    flow = replace(create_detections((0, 0), (50, 0), (100, 0)), track_id=np.array([2, 9, 1]))
    assert tracker(swapped, 0.5, flow=flow).track_id.tolist() == [1, 2]


@pytest.mark.parametrize("speed_px", [4, 12, 24])
@pytest.mark.parametrize("first_dropped_step", [-2, -1, 0, 1])
def test_tracker_keeps_id_when_object_reverses_during_dropped_frames(speed_px, first_dropped_step):
    steps = np.setdiff1d(np.arange(-20, 20), first_dropped_step + np.arange(3))
    frames = [[(600 - speed_px * abs(step), 0)] for step in steps]
    assert track_frames(frames, steps / 30, size_wh=(40, 40)) == [[1]] * len(steps)


def track_colored_objects(frames):
    """Return the track ids at 1 Hz. Each of `frames` is a list of (x, BGR color)."""
    tracker, track_ids = Tracker(), []
    for time_s, objects in enumerate(frames):
        image = np.full((100, 640, 3), 128, np.uint8)
        for x, color in objects:
            image[:, x : x + 40] = color
        track_ids.append(tracker(create_detections(*[(x, 0) for x, _ in objects]), time_s, image).track_id.tolist())
    return track_ids


def test_appearance_keeps_ids_of_objects_that_swap_positions_at_one_hertz():
    assert track_colored_objects([[(100, RED), (160, BLUE)], [(160, RED), (100, BLUE)]]) == [[1, 2]] * 2


@pytest.mark.parametrize(("color", "expected_id"), [(RED, 1), (BLUE, 2)])
def test_object_with_another_appearance_gets_a_new_id(color, expected_id):
    assert track_colored_objects([[(100, RED)], [(130, color)]]) == [[1], [expected_id]]


@pytest.mark.parametrize(("gap_s", "expected_id"), [(0.04, 2), (1.0, 1)])
def test_position_tolerance_grows_with_the_gap(gap_s, expected_id):
    assert track_frames([[(0, 0)], [(120, 0)]], [0, gap_s]) == [[1], [expected_id]]


def test_ambiguous_match_gets_a_new_id():
    assert track_frames([[(0, 100), (200, 100), (100, 0), (100, 200)], [(100, 100)]], [0, 1])[-1] == [5]


def test_stationary_low_confidence_object_is_confirmed_at_a_low_frame_rate():
    assert track_frames([[(0, 0, 0.4)]] * 4, 2.0 * np.arange(4)) == [[], [1], [1], [1]]


def test_track_reports_its_voted_class():
    tracker = Tracker()
    # The last vote ties the count, and newer votes weigh more.
    class_ids = [0, 0, 0, 1, 0, 1, 1, 1]
    results = [tracker(create_detections((0, 0, 0.9, index)), step / 25) for step, index in enumerate(class_ids)]
    assert "".join(result.names[0] for result in results) == "aaaaaaab"
    assert [result.track_id.tolist() for result in results] == [[1]] * 8


def test_detections_below_their_threshold_do_not_vote():
    tracker = Tracker()
    for step, row in enumerate([(0, 0, 0.6, 0), *[(0, 0, 0.7, 1)] * 5]):
        result = tracker(create_detections(row), step / 25, class_thresholds={"b": 0.8})
    assert result.names == ["a"]


def track_classes(frames, **options):
    """Return the reported (class name, track id) pairs of each of `frames`, at 25 Hz."""
    tracker = Tracker()
    results = [tracker(create_detections(*frame), step / 25, **options) for step, frame in enumerate(frames)]
    return [list(zip(result.names, result.track_id.tolist())) for result in results]


@pytest.mark.parametrize("x", [0, 2, 10])
def test_coincident_objects_of_two_classes_keep_separate_tracks(x):
    assert track_classes([[(0, 0, 0.9, 0), (x, 0, 0.6, 1)]] * 3) == [[("a", 1), ("b", 2)]] * 3


def test_confident_new_object_does_not_take_the_track_of_a_detected_object_of_another_class():
    frames = [*[[(0, 0, 0.6, 0)]] * 10, [(0, 0, 0.3, 0), (5, 0, 0.95, 1)]]
    assert track_classes(frames)[-1] == [("a", 1), ("b", 2)]


def test_object_keeps_its_class_while_it_occludes_a_tracked_object_of_another_class():
    # Object b moves onto object a and stops there, as a person who sits down on a chair.
    frames = [[(0, 0, 0.9, 0), (x, 0, 0.9, 1)] for x in range(100, 0, -10)] + [[(0, 0, 0.9, 1)]] * 10
    assert track_classes(frames)[10:] == [[("b", 2)]] * 10


def test_new_object_does_not_take_the_class_of_an_occluded_object_at_moderate_overlap():
    # The IoU is 0.6.
    assert track_classes([*[[(0, 0, 0.9, 0)]] * 10, [(10, 0, 0.9, 1)]])[-1] == [("b", 2)]


def test_threshold_of_voted_class_does_not_hide_a_detection_that_reaches_its_own():
    frames = [*[[(0, 0, 0.9, 0)]] * 5, [(0, 0, 0.6, 1)]]
    assert track_classes(frames, class_thresholds={"a": 0.8})[-1] == [("b", 1)]


def test_class_threshold_below_start_score_starts_tracks_of_that_class_only():
    tracker = Tracker()
    for step in range(6):
        detections = create_detections((0, 0, 0.2, 0), (200, 0, 0.2, 1))
        result = tracker(detections, step / 25, score_threshold=0.15, class_thresholds={"b": 0.1})
    assert result.names == ["b"]


def test_small_stationary_object_is_reported_beside_a_large_confident_one():
    tracker = Tracker()
    xyxy = np.float32([[0, 0, 100, 100], [200, 0, 220, 20]])
    detections = Detections(xyxy, np.float32([0.9, 0.35]), np.zeros(2, int), ("a",))
    assert [len(tracker(detections, step / 25)) for step in range(4)] == [1, 1, 2, 2]


def test_tracker_keeps_thousands_of_ids_in_linear_memory():
    grid = [(40 * (index % 60), 40 * (index // 60)) for index in range(3000)]
    frames = [[(x + step, y) for x, y in grid] for step in range(3)]
    tracemalloc.start()
    track_ids = track_frames(frames, size_wh=(20, 20))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert track_ids == [list(range(1, 3001))] * 3
    # One float32 matrix of all pairs would be this large.
    assert peak_bytes < 3000 * 3000 * 4


@pytest.mark.parametrize(("image_width", "expected_id"), [(200, 2), (640, 1)])
def test_track_ends_when_its_object_leaves_the_image(image_width, expected_id):
    tracker, image = Tracker(), np.zeros((100, image_width, 3), np.uint8)
    frames = [*[[(100 + 3 * step, 0)] for step in range(20)], *[[]] * 15, [(155, 0)]]
    results = [tracker(create_detections(*frame), step / 25, image) for step, frame in enumerate(frames)]
    assert results[-1].track_id.tolist() == [expected_id]


def test_track_survives_while_the_camera_looks_away():
    tracker, texture = Tracker(), create_texture()
    for step, x in enumerate([0, 30, 60, 90, 60, 30, 0]):
        detections = create_detections(*[(20, 200)] * (x == 0))
        result = tracker(detections, step / 25, texture[:480, x : x + 640])
    assert result.track_id.tolist() == [1]
