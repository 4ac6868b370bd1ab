import tracemalloc

import numpy as np
import onnx
import pytest

from edgeyolo_core import BadFrame, Detector
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.imaging.lazy_image import LazyImage
from fixtures.nvidia import ONLY_TENSORRT_8
from fixtures.spot_model import (
    CLASSES,
    RED,
    create_indexed_frame,
    create_spot_image,
    decode_frame_index,
    record_batch_sizes,
    write_spot_yolox,
)


def decode_frame_indices(results):
    return [decode_frame_index(detections.xyxy[0]) for detections in results]


@pytest.mark.parametrize("container", [list, tuple, np.stack])
def test_detector_batches_small_images_in_order(spot_model, container):
    detector = Detector(spot_model, backend="onnxruntime")
    batch_sizes = record_batch_sizes(detector)
    results = detector(container([create_indexed_frame(index) for index in range(18)]))
    assert isinstance(results, list)
    assert decode_frame_indices(results) == list(range(18))
    assert batch_sizes == [8, 8, 1, 1]


@pytest.mark.parametrize("settings", [{}, {"batch": 2}, {"tile": 640}])
def test_list_of_mixed_sizes_equals_single_calls(spot_model, cpu_backend, settings):
    sizes_and_cells = [((640, 64), 8), ((1280, 128), 16), ((320, 640), 8)] * 3
    images = [
        create_spot_image(size_wh, [(10 + index, 3, RED)], cell_size)
        for index, (size_wh, cell_size) in enumerate(sizes_and_cells)
    ]
    detector = Detector(spot_model, backend=cpu_backend, **settings)
    expected = [detector(image).to_records() for image in images]
    assert all(expected)
    assert [detections.to_records() for detections in detector(images)] == expected


@pytest.mark.parametrize("images", [[], (), np.zeros((0, 64, 64, 3), np.uint8)])
def test_empty_list_returns_empty_list(spot_model, images):
    assert Detector(spot_model, backend="onnxruntime")(images) == []


def test_list_fills_batches_of_fixed_batch_model(tmp_path):
    convert_model(write_spot_yolox(tmp_path / "s.onnx"), tmp_path / "m.onnx", "yolox", CLASSES)
    model = onnx.load(str(tmp_path / "m.onnx"))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    onnx.save(model, str(tmp_path / "m.onnx"))
    detector = Detector(tmp_path / "m.onnx", backend="onnxruntime")
    batch_sizes = record_batch_sizes(detector)
    assert decode_frame_indices(detector([create_indexed_frame(index) for index in range(8)])) == list(range(8))
    assert batch_sizes == [3, 3, 3]


@pytest.mark.parametrize("tile", [0, 640])
def test_invalid_element_is_reported_by_index_before_inference(spot_model, tile):
    detector = Detector(spot_model, backend="onnxruntime", tile=tile)
    batch_sizes = record_batch_sizes(detector)
    with pytest.raises(BadFrame, match=r"^images\[2\]: The image is NoneType"):
        detector([create_indexed_frame(0), create_indexed_frame(1), None])
    assert batch_sizes == []


def test_decoding_error_has_index_and_cancels_remaining_images(spot_model):
    def raise_corrupt(_):
        raise BadFrame("It is corrupt.")

    detector = Detector(spot_model, backend="onnxruntime", batch=1)
    batch_sizes = record_batch_sizes(detector)
    with pytest.raises(BadFrame, match=r"^images\[1\]: It is corrupt"):
        detector([create_indexed_frame(0), LazyImage((640, 64), raise_corrupt), *[create_indexed_frame(0)] * 20])
    assert batch_sizes == [1]


def test_memory_is_bounded_for_long_list(spot_model):
    detector = Detector(spot_model, backend="onnxruntime", input_size="320x64")
    images = [create_spot_image((320, 64), [(10, 3, RED)])] * 1000
    detector(images[:8])
    tracemalloc.start()
    results = detector(images)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [len(detections) for detections in results] == [1] * 1000
    # All inputs together have 61 MB, and all outputs 10 MB.
    assert peak_bytes < 5_000_000


@ONLY_TENSORRT_8
@pytest.mark.parametrize(("batch", "max_build_count"), [(0, 1), (8, 2)])
def test_tensorrt_builds_batch_engine_only_for_explicit_batch(fake_gpu, spot_model, batch, max_build_count):
    with Detector(spot_model, batch=batch) as detector:
        for count, expected_build_count in [(3, 1), (6, max_build_count), (19, max_build_count)]:
            results = detector([create_indexed_frame(index) for index in range(count)])
            assert decode_frame_indices(results) == list(range(count))
            assert len(fake_gpu.list_builds()) == expected_build_count
