import threading
import time
from functools import partial

import pytest

from edgeyolo_core import BadFrame, Detector, Pipeline
from fixtures.spot_model import create_indexed_frame, create_spot_image, decode_frame_index
from fixtures.waiting import wait_until


@pytest.fixture
def detector(spot_model):
    return Detector(spot_model, backend="onnxruntime", threads=1)


def get_detected_index(result):
    return decode_frame_index(result.detections.xyxy[0])


def discard_result(_):
    pass


def add_backend_hook(detector, hook, method_name="infer"):
    """Call `hook` before each call of the backend's method `method_name`."""
    method = getattr(detector.backend, method_name)

    def call_hook_and_method(argument):
        hook()
        return method(argument)

    setattr(detector.backend, method_name, call_hook_and_method)


def block_inference(detector):
    """Return a list that gains an item at each inference, and the event for which each inference then waits."""
    calls = []
    may_continue = threading.Event()

    def record_and_wait():
        calls.append(None)
        may_continue.wait()

    add_backend_hook(detector, record_and_wait)
    return calls, may_continue


def test_blocking_pipeline_drops_no_frame_with_slow_stages(detector):
    add_backend_hook(detector, lambda: time.sleep(0.003))
    results = []

    def deliver_slowly(result):
        time.sleep(0.005)
        results.append(result)

    with Pipeline(detector, deliver_slowly, decode=create_indexed_frame) as pipeline:
        for index in range(60):
            pipeline.submit(index)
    assert [(result.frame, get_detected_index(result)) for result in results] == [(index, index) for index in range(60)]
    assert (pipeline.statistics.processed, pipeline.statistics.dropped) == (60, 0)


def test_live_pipeline_keeps_newest_frame_without_blocking(detector):
    inference_calls, may_continue = block_inference(detector)
    results = []
    with Pipeline(detector, results.append, live=True, decode=create_indexed_frame) as pipeline:
        pipeline.submit(0)
        wait_until(lambda: inference_calls)
        for index in range(1, 30):
            pipeline.submit(index)
        wait_until(lambda: pipeline.statistics.dropped == 28)
        may_continue.set()
    assert [(result.frame, get_detected_index(result)) for result in results] == [(0, 0), (29, 29)]


def test_live_pipeline_drops_frame_that_became_stale_during_network_load(detector):
    may_load = threading.Event()
    add_backend_hook(detector, may_load.wait, "_load_network")
    results = []
    with Pipeline(detector, results.append, live=True, decode=create_indexed_frame) as pipeline:
        pipeline.submit(0)
        wait_until(lambda: detector.backend.activity)
        for index in (1, 2):
            pipeline.submit(index)
            time.sleep(0.2)
        wait_until(lambda: pipeline.statistics.dropped == 1)
        may_load.set()
    assert ([result.frame for result in results], pipeline.statistics.dropped) == ([2], 2)


def test_live_pipeline_pairs_results_with_frames_despite_buffer_reuse(detector):
    add_backend_hook(detector, lambda: time.sleep(0.004))
    results = []
    with Pipeline(
        detector, results.append, live=True, decode=lambda index: create_indexed_frame(index % 60)
    ) as pipeline:
        for index in range(600):
            pipeline.submit(index)
            time.sleep(0.001)
    frames = [result.frame for result in results]
    assert [get_detected_index(result) for result in results] == [frame % 60 for frame in frames]
    assert frames == sorted(set(frames))
    assert frames[-1] == 599
    statistics = pipeline.statistics
    assert statistics.dropped > 0
    assert statistics.processed + statistics.dropped == statistics.received == 600


def test_live_pipeline_skips_decoding_of_frames_that_would_be_replaced(detector):
    add_backend_hook(detector, lambda: time.sleep(0.2))
    decoded_frames = []

    def decode_frame(frame):
        decoded_frames.append(frame)
        return create_indexed_frame(0)

    with Pipeline(detector, discard_result, live=True, decode=decode_frame) as pipeline:
        while pipeline.statistics.processed < 9:
            pipeline.submit("warm-up")
            time.sleep(0.01)
        for _ in range(100):
            pipeline.submit("measured")
            time.sleep(0.01)
    assert 0 < decoded_frames.count("measured") < 70


def create_overestimating_pipeline(detector, deliver):
    """Return a live pipeline on an asynchronous backend, with a latency estimate of one hour."""
    detector.backend.is_asynchronous = True
    pipeline = Pipeline(detector, deliver, live=True, decode=create_indexed_frame)
    batch, _ = detector.preprocess(create_indexed_frame(0))
    for _ in range(20):
        pipeline._inference_stage.latency_estimator.record_duration(batch.shape, 3600, wait_s=3600)
    return pipeline


def test_live_pipeline_does_not_delay_result_for_next_frame_without_backlog(detector):
    results = []
    with create_overestimating_pipeline(detector, results.append) as pipeline:
        pipeline.submit(0)
        wait_until(lambda: results)
        assert get_detected_index(results[0]) == 0


def test_live_pipeline_defers_next_batch_until_due_and_stop_interrupts_wait(detector):
    inference_calls, may_continue = block_inference(detector)
    pipeline = create_overestimating_pipeline(detector, discard_result)
    stage = pipeline._inference_stage
    stage.latency_estimator.wait_until_preprocess_due = lambda _: None
    pipeline.submit(0)
    wait_until(lambda: inference_calls)
    pipeline.submit(1)
    wait_until(lambda: stage.inputs.has_item(0))
    may_continue.set()
    wait_until(lambda: len(inference_calls) == 2)
    pipeline.submit(2)
    wait_until(lambda: stage.inputs.has_item(0))
    time.sleep(0.1)
    assert len(inference_calls) == 2
    assert pipeline.stop(20)


@pytest.mark.parametrize(
    ("third_widths", "expected_events"),
    [
        ([640], "begin finish begin begin finish finish"),
        ([640, 640], "begin finish begin finish begin begin finish finish"),
        ([320], "begin finish begin finish load begin finish"),
    ],
    ids=["same shape", "two backend calls", "new shape"],
)
def test_live_pipeline_finishes_running_batch_before_load_or_multiple_backend_calls(
    spot_model, third_widths, expected_events
):
    """`third_widths` has the frame width of each camera in the third batch."""
    detector = Detector(spot_model, backend="onnxruntime", threads=1, batch=4)
    detector.warm_up([(640, 64)])
    events = []
    permits = threading.Semaphore(0)
    begin_inference = detector.backend.begin_inference

    def begin_and_wait_for_permit(images):
        get_output = begin_inference(images)
        events.append("begin")
        permits.acquire()

        def record_and_get_output():
            events.append("finish")
            return get_output()

        return record_and_get_output

    detector.backend.is_asynchronous = True
    detector.backend.begin_inference = begin_and_wait_for_permit
    add_backend_hook(detector, lambda: events.append("load"), "_load_network")
    with Pipeline(
        detector, discard_result, live=True, decode=lambda width: create_spot_image((width, 64), [])
    ) as pipeline:
        pipeline.submit(640)
        for begin_count, widths in enumerate(([640], third_widths), 1):
            wait_until(lambda begin_count=begin_count: events.count("begin") == begin_count)
            for camera, width in enumerate(widths):
                pipeline.submit(width, camera)
                wait_until(partial(pipeline._inference_stage.inputs.has_item, camera))
            permits.release()
        for _ in third_widths:
            permits.release()
    assert events == expected_events.split()


def test_pipeline_runs_three_stages_concurrently(detector):
    # The barrier opens only if the three stages are on frames 2, 1 and 0 at the same time.
    barrier = threading.Barrier(3, timeout=20)
    inference_indices = iter(range(3))

    def decode_frame(index):
        if index == 2:
            barrier.wait()
        return create_indexed_frame(index)

    def wait_in_second_inference():
        if next(inference_indices) == 1:
            barrier.wait()

    def deliver_result(result):
        if result.frame == 0:
            barrier.wait()

    add_backend_hook(detector, wait_in_second_inference)
    with Pipeline(detector, deliver_result, decode=decode_frame) as pipeline:
        for index in range(3):
            pipeline.submit(index)
    assert pipeline.statistics.processed == 3


def test_pipeline_reports_bad_frame_and_processes_next(detector):
    results = []
    errors = []

    def decode_frame(index):
        if index == 1:
            raise BadFrame("corrupt")
        return create_indexed_frame(index)

    def record_error(frame, error):
        errors.append((frame, str(error)))

    with Pipeline(detector, results.append, decode=decode_frame, on_bad_frame=record_error) as pipeline:
        for index in range(3):
            pipeline.submit(index)
    assert [result.frame for result in results] == [0, 2]
    assert errors == [(1, "corrupt")]
    assert pipeline.statistics.bad == 1


@pytest.mark.parametrize("stage", ["decode", "infer", "deliver"])
def test_submit_raises_stage_exception_instead_of_blocking(detector, stage):
    def raise_error(*_):
        raise ZeroDivisionError(stage)

    def submit_frames():
        for index in range(50):
            pipeline.submit(index)

    if stage == "infer":
        add_backend_hook(detector, raise_error)
    deliver = raise_error if stage == "deliver" else discard_result
    decode = raise_error if stage == "decode" else create_indexed_frame
    pipeline = Pipeline(detector, deliver, decode=decode)
    with pytest.raises(ZeroDivisionError, match=stage):
        submit_frames()
    assert pipeline.stop(20)
