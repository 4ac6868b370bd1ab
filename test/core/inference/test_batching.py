import threading

import numpy as np
import pytest

from edgeyolo_core import Detector, Pipeline
from edgeyolo_core.inference.batching import Batcher
from fixtures.nvidia import ONLY_TENSORRT_8
from fixtures.spot_model import create_indexed_frame, decode_frame_index, record_batch_sizes
from fixtures.waiting import wait_until


def detect_frame_indices(detector, frame_count):
    images = np.stack([create_indexed_frame(index) for index in range(frame_count)])
    candidates = detector.batcher.start_inference(images)()
    return [decode_frame_index(rows[rows[:, 4].argmax()]) for rows in candidates]


@pytest.mark.parametrize(("frame_count", "expected_sizes"), [(1, [1]), (3, [1, 1, 1]), (4, [4]), (9, [4, 4, 1])])
def test_batcher_runs_remainder_singly_on_cpu(spot_model, frame_count, expected_sizes):
    detector = Detector(spot_model, backend="onnxruntime", batch=4)
    batch_sizes = record_batch_sizes(detector)
    assert detect_frame_indices(detector, frame_count) == list(range(frame_count))
    assert batch_sizes == expected_sizes


def test_batcher_pads_remainder_once_for_fixed_batch(spot_model):
    detector = Detector(spot_model, backend="onnxruntime")
    detector.batcher = Batcher(detector.backend, 1, fixed_batch=4)
    batch_sizes = record_batch_sizes(detector)
    assert detect_frame_indices(detector, 6) == list(range(6))
    assert batch_sizes == [4, 4]


@ONLY_TENSORRT_8
def test_batcher_prebuilds_two_engines_and_pads_batch_on_gpu(fake_gpu, spot_model):
    with Detector(spot_model, batch=4) as detector:
        detector.warm_up([(640, 64)])
        assert len(fake_gpu.list_builds()) == 2
        batch_sizes = record_batch_sizes(detector)
        for frame_count in (2, 3, 13):
            assert detect_frame_indices(detector, frame_count) == list(range(frame_count))
    assert batch_sizes == [1, 1, 4, 4, 4, 4, 1]
    assert len(fake_gpu.list_builds()) == 2


def test_pipeline_batches_ready_frames_without_waiting_for_idle_camera(spot_model):
    detector = Detector(spot_model, backend="onnxruntime", batch=3)
    results = []
    may_continue = threading.Event()
    batch_sizes = record_batch_sizes(detector, may_continue.wait)
    with Pipeline(detector, results.append, live=True) as pipeline:
        pipeline.submit(create_indexed_frame(0), camera=0)
        wait_until(lambda: batch_sizes)
        pipeline.submit(create_indexed_frame(1), camera=0)
        pipeline.submit(create_indexed_frame(2), camera=1)
        pipeline.submit(create_indexed_frame(3, cell_size=16), camera=2)
        wait_until(lambda: all(map(pipeline._inference_stage.inputs.has_item, range(3))))
        may_continue.set()
    assert batch_sizes == [1, 3]
    left_edges = [(result.camera, round(result.detections.xyxy[0, 0])) for result in results]
    assert left_edges == [(0, 30), (0, 38), (1, 46), (2, 108)]


def test_pipeline_neither_starves_nor_mixes_cameras_when_one_is_overloaded(spot_model):
    detector = Detector(spot_model, backend="onnxruntime", threads=1, batch=2)
    results = []

    def decode_frame(frame):
        camera, index = frame
        image = create_indexed_frame(index)
        # Camera 2 has another shape, and therefore its own batch.
        return np.vstack([image, np.zeros_like(image)]) if camera == 2 else image

    with Pipeline(detector, results.append, live=True, decode=decode_frame) as pipeline:
        for index in range(40):
            for camera in (1, 2):
                pipeline.submit((camera, index), camera)
            while min(pipeline.get_camera_statistics(camera).processed for camera in (1, 2)) <= index:
                pipeline.submit((0, pipeline.statistics.received % 50), 0)
    assert [pipeline.get_camera_statistics(camera).dropped > 0 for camera in range(3)] == [True, False, False]
    for result in results:
        assert (result.camera, decode_frame_index(result.detections.xyxy[0])) == result.frame
