import threading
import time

import numpy as np
import pytest

from edgeyolo_core import BadFrame, Detector, Pipeline, Tracker, UserError
from edgeyolo_core.imaging.lazy_image import LazyImage
from fixtures.moving_objects import create_moving_spot_frame, get_moving_spot_box
from fixtures.spot_model import create_spot_image
from fixtures.waiting import wait_until


class GatedDetector(Detector):
    """Counts the inferences, each of which waits until `gate` is set."""

    def __init__(self, model, **settings):
        super().__init__(model, backend="onnxruntime", threads=1, **settings)
        self.gate = threading.Event()
        self.gate.set()
        self.inference_count = 0
        infer = self.backend.infer

        def count_and_infer(images):
            self.inference_count += 1
            self.gate.wait()
            return infer(images)

        self.backend.infer = count_and_infer


@pytest.fixture
def detector(spot_model):
    detector = GatedDetector(spot_model)
    yield detector
    detector.gate.set()


def run_frames(detector, frames, times_s=None, deliver=None, **options):
    results = []
    with Pipeline(detector, deliver or results.append, **{"detect_interval": 3, **options}) as pipeline:
        for frame, time_s in zip(frames, times_s or [None] * len(frames)):
            pipeline.submit(frame, time_s=time_s)
    return results


def format_frame_types(results):
    """Return K for each keyframe, and c for each carried frame."""
    return "".join("c" if result.detections.carried else "K" for result in results)


def assert_boxes_follow_spot(results):
    for result in results:
        assert result.detections.xyxy.tolist() == [pytest.approx(get_moving_spot_box(result.frame), abs=1.5)]


def run_with_blocked_network(detector, frame_count, interval, period_s=0.01):
    """Submit live frames while the inference of the first is blocked. Return the results and the statistics."""
    results = []
    detector.gate.clear()
    options = {"live": True, "detect_interval": interval, "decode": create_moving_spot_frame}
    with Pipeline(detector, results.append, **options) as pipeline:
        submit_job = pipeline._inference_stage.submit_job
        has_submitted = threading.Semaphore(0)

        def submit_evenly_spaced_job(job):
            # Submission times select the frames to drop, so a stall of this thread would change the result.
            job.submit_time = job.time_s
            submit_job(job)
            has_submitted.release()

        pipeline._inference_stage.submit_job = submit_evenly_spaced_job
        for index in range(frame_count):
            pipeline.submit(index, time_s=index * period_s)
            assert has_submitted.acquire(timeout=30)
            wait_until(lambda: detector.inference_count)
        assert results == []
        detector.gate.set()
    return results, pipeline.statistics


@pytest.mark.parametrize("is_tracked", [False, True])
def test_every_frame_gets_its_box_in_order_with_one_inference_per_interval(detector, is_tracked):
    trackers = [Tracker()] if is_tracked else []
    results = run_frames(detector, range(20), decode=create_moving_spot_frame, trackers=trackers)
    assert [result.frame for result in results] == list(range(20))
    assert (format_frame_types(results), detector.inference_count) == (("Kcc" * 7)[:20], 7)
    assert_boxes_follow_spot(results)
    assert {row[3] for result in results for row in result.detections.iter_rows()} == {"1" if is_tracked else ""}


def test_flow_keeps_track_id_when_keyframe_boxes_are_far_apart(detector):
    # The object moves back and forth by 2.4 times its width, which no motion model predicts.
    frames = [*range(30), *range(30, -1, -1)]
    options = {"decode": create_moving_spot_frame, "trackers": [Tracker()], "detect_interval": 30}
    results = run_frames(detector, frames, [index / 40 for index in range(61)], **options)
    assert [result.detections.track_id.tolist() for result in results[::30]] == [[1]] * 3


def test_interval_of_one_computes_no_flow_image(detector, monkeypatch):
    monkeypatch.delattr("edgeyolo_core.inference.pipeline.pipeline.create_flow_image")
    assert format_frame_types(run_frames(detector, [create_spot_image()] * 3, detect_interval=1)) == "KKK"


@pytest.mark.parametrize(
    ("times_s", "expected"),
    [
        ([0, 0.1, 0.2, 0.3, 0.4], "KccKc"),
        ([5, 5, 5, 5, 5], "KccKc"),
        ([5, 5.1, 2, 2.1, 2.2], "KcKcc"),
        ([0, 60, 60.1, 60.2, 60.3], "KKccK"),
        ([0, 0.6, 1.2, 1.8, 2.4], "KcKcK"),
    ],
)
def test_stamp_jump_or_old_keyframe_forces_keyframe(detector, times_s, expected):
    assert format_frame_types(run_frames(detector, [create_moving_spot_frame(0)] * 5, times_s)) == expected


@pytest.mark.parametrize("image", [create_moving_spot_frame(0)[:80], 255 - create_moving_spot_frame(0)])
def test_new_frame_size_or_scene_cut_forces_keyframe(detector, image):
    assert format_frame_types(run_frames(detector, [create_moving_spot_frame(0), *[image] * 4])) == "KKccK"


def test_bad_frames_are_skipped_without_losing_keyframe(detector):
    def raise_corrupt_data(_):
        raise BadFrame("corrupt")

    def decode_frame(index):
        return {1: LazyImage((640, 96), raise_corrupt_data), 4: None}.get(index, create_moving_spot_frame(index))

    results = run_frames(detector, range(7), decode=decode_frame)
    assert ([result.frame for result in results], format_frame_types(results)) == ([0, 2, 3, 5, 6], "KccKc")
    assert_boxes_follow_spot(results)


def test_cameras_have_separate_intervals_and_tracks(detector):
    results = []
    options = {"detect_interval": 3, "trackers": [Tracker(), Tracker()], "decode": create_moving_spot_frame}
    with Pipeline(detector, results.append, **options) as pipeline:
        for index in range(8):
            pipeline.submit(index, 0)
            if index:
                pipeline.submit(40 - index, 1)
    by_camera = [[result for result in results if result.camera == camera] for camera in range(2)]
    assert list(map(format_frame_types, by_camera)) == ["KccKccKc", "KccKccK"]
    assert_boxes_follow_spot(results)
    assert pipeline.get_camera_statistics(1).carried == 4


def test_tiles_run_only_on_keyframes(spot_model):
    detector = GatedDetector(spot_model, tile=640)
    images = [create_spot_image((1920, 640), [(column, 10, (0, 0, 255))], cell_size=16) for column in (100, 101)]
    keyframe, carried = run_frames(detector, images)
    assert carried.detections.xyxy - keyframe.detections.xyxy == pytest.approx(np.array([[16, 0, 16, 0]]), abs=1)
    assert carried.detections.carried


def test_live_frames_wait_for_busy_network_which_then_takes_the_newest(detector):
    results, statistics = run_with_blocked_network(detector, frame_count=6, interval=3)
    assert ([result.frame for result in results], format_frame_types(results)) == (list(range(6)), "KccccK")
    assert_boxes_follow_spot(results)
    assert (statistics.carried, statistics.dropped) == (4, 0)


def test_live_overload_drops_carried_frames_evenly(detector):
    results, statistics = run_with_blocked_network(detector, frame_count=13, interval=3)
    indices = [result.frame for result in results]
    assert (format_frame_types(results), indices[-1], statistics.dropped) == ("KcccccK", 12, 6)
    assert 0 < min(np.diff(indices)) <= max(np.diff(indices)) <= 4


def test_live_frames_long_after_their_keyframe_are_dropped(detector):
    results, statistics = run_with_blocked_network(detector, frame_count=6, interval=3, period_s=0.4)
    assert ([result.frame for result in results], statistics.dropped) == ([0, 1, 2, 5], 2)


def test_live_carried_frame_is_delivered_without_waiting_for_next_keyframe(detector):
    results = []
    with Pipeline(detector, results.append, live=True, detect_interval=3, decode=create_moving_spot_frame) as pipeline:
        for index in range(5):
            pipeline.submit(index, time_s=0)
            wait_until(lambda index=index: len(results) > index)
    assert format_frame_types(results) == "KccKc"


def test_callback_error_unblocks_submit(detector):
    def raise_after_delay(_):
        time.sleep(0.05)
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        run_frames(detector, range(50), decode=create_moving_spot_frame, deliver=raise_after_delay)
    assert detector.inference_count <= 3


def test_pipeline_gives_low_confidence_boxes_only_to_tracker(detector):
    inputs = []

    def record_scores(detections, *_):
        inputs.append(detections.score.tolist())
        return detections

    # The spot model's logit is 32 x 211 / 255 - 28, which is a score of 0.18.
    image = create_spot_image(spots=[(40, 22, (0, 0, 211))])
    run_frames(detector, [image], trackers=[record_scores])
    assert (inputs, len(detector(image))) == ([[pytest.approx(0.18, abs=0.01)]], 0)


@pytest.mark.parametrize(("interval", "expected_index"), [(1, 3), (2, 4)])
def test_keyframe_counts_twice_toward_track_confirmation(detector, interval, expected_index):
    # The score is 0.315, so four excesses over the start score of 0.25 add up to 0.25.
    images = [create_spot_image(spots=[(40, 22, (0, 0, 217))])] * 7
    results = run_frames(detector, images, trackers=[Tracker()], detect_interval=interval)
    assert [len(result.detections) for result in results].index(1) == expected_index


@pytest.mark.parametrize("interval", [0, 31, 2.5])
def test_pipeline_rejects_invalid_interval(detector, interval):
    with pytest.raises(UserError, match=f"detect_interval is {interval}, but must be an integer from 1 to 30"):
        Pipeline(detector, print, detect_interval=interval)


def test_pipeline_rejects_camera_without_tracker(detector):
    with Pipeline(detector, print, trackers=[Tracker()]) as pipeline, pytest.raises(UserError, match="camera is 1"):
        pipeline.submit(create_spot_image(), 1)
