import numpy as np
import pytest

from edgeyolo_core import BadFrame, Detector, Pipeline, Tracker, UserError, annotate
from fixtures.blob_detector import create_blob_detector
from fixtures.moving_objects import create_moving_spot_frame
from fixtures.spot_model import BOX, RED, create_spot_image

MAGENTA = (255, 0, 255)
# It scores lower than RED.
DIM_RED = (0, 0, 235)


def run_pipeline(detector, frames, **options):
    results = []
    with Pipeline(detector, results.append, **options) as pipeline:
        for camera, image in frames:
            pipeline.submit(image, camera)
    return [result.detections for result in results]


@pytest.mark.parametrize(
    ("rectangle", "expected_count"),
    [
        (BOX, 0),
        ([0, 0, 345, 360], 0),
        ([0, 0, 335, 360], 1),
        # A smaller object behind the center of the box, and one that hides its bottom edge.
        ([295, 160, 345, 200], 1),
        ([0, 180, 640, 360], 1),
    ],
)
def test_box_is_discarded_above_70_percent_overlap(spot_model, rectangle, expected_count):
    detector = Detector(spot_model, backend="onnxruntime", mask=rectangle)
    assert len(detector(create_spot_image())) == expected_count
    assert list(map(len, detector([create_spot_image()] * 2))) == [expected_count] * 2


@pytest.mark.parametrize(("real_column", "settings"), [(43, {}), (70, {"max_detections": 1})])
def test_masked_box_neither_suppresses_nor_displaces_real_box(spot_model, real_column, settings):
    image = create_spot_image(spots=[(40, 22, RED), (real_column, 22, DIM_RED)])
    unmasked = Detector(spot_model, backend="onnxruntime", **settings)(image)
    masked = Detector(spot_model, backend="onnxruntime", mask="0,0,350,360", **settings)(image)
    assert unmasked.xyxy[:, 0] == pytest.approx([270], abs=0.01)
    assert masked.xyxy[:, 0] == pytest.approx([8 * real_column - 50], abs=0.01)
    assert not masked.truncated


def test_masked_box_starts_no_track(spot_model):
    image = create_spot_image(spots=[(40, 22, RED), (70, 22, DIM_RED)])
    frames = [(0, image)] * 4
    (*_, unmasked) = run_pipeline(Detector(spot_model, backend="onnxruntime"), frames, trackers=[Tracker()])
    (*_, masked) = run_pipeline(Detector(spot_model, backend="onnxruntime", mask=BOX), frames, trackers=[Tracker()])
    assert len(unmasked) == 2
    assert (masked.xyxy[:, 0].round().tolist(), masked.track_id.tolist()) == ([510], [unmasked.track_id.min()])


def test_carried_box_is_discarded_only_while_it_is_masked(spot_model):
    # The box spans 30 + 8 x index to 130 + 8 x index, so over 70% of it is masked for the indices 3 to 8.
    detector = Detector(spot_model, backend="onnxruntime", mask="80,0,168,96")
    frames = [(0, create_moving_spot_frame(index)) for index in range(12)]
    results = run_pipeline(detector, frames, detect_interval=12)
    assert [len(detections) for detections in results] == [1] * 3 + [0] * 6 + [1] * 3
    assert all(detections.carried and detections.excluded_regions for detections in results[1:])


def test_pipeline_applies_mask_of_each_camera(spot_model):
    detector = Detector(spot_model, backend="onnxruntime")
    image = create_spot_image(spots=[(10, 22, RED), (70, 22, RED)])
    results = {}
    masks = ["0,0,0.4,1", None, "0.6,0,1,1"]
    with Pipeline(detector, lambda result: results.update({result.camera: result}), masks=masks) as pipeline:
        for camera in range(3):
            pipeline.submit(image, camera)
        with pytest.raises(UserError, match="camera is 3, but masks has 3 item"):
            pipeline.submit(image, 3)
    assert [sorted(results[camera].detections.xyxy[:, 0].round()) for camera in range(3)] == [[510], [30, 510], [30]]


def test_other_aspect_ratio_fails_call_and_pipeline_but_not_warm_up(spot_model):
    detector = Detector(spot_model, backend="onnxruntime", mask="640x360: 0,0,100,100")
    detector.warm_up([(64, 64)])
    with pytest.raises(BadFrame, match=r"images\[1\]: mask .* is 640x360, but the frame is 64x64"):
        detector([create_spot_image(), create_spot_image((64, 64), [])])
    with pytest.raises(BadFrame, match="another aspect ratio"):
        run_pipeline(detector, [(0, create_spot_image((64, 64), []))])


@pytest.mark.parametrize("skip_tiles", [False, True])
def test_entirely_masked_tiles_do_not_run(spot_model, skip_tiles):
    image = np.zeros((640, 2176, 3), np.uint8)
    for left in (100, 1200, 2000):
        image[300:320, left : left + 20] = 255
    run_counts, left_edges = [], []
    for mask in (None, "0,0,1300,640"):
        detector = create_blob_detector(spot_model, input_size="640x640", mask=mask)
        (detections,) = run_pipeline(detector, [(0, image)], skip_tiles=skip_tiles)
        run_counts.append(len(detector.input_shapes))
        left_edges.append(sorted(detections.xyxy[:, 0].round()))
    # The full frame, and tiles at x = 0, 512, 1024 and 1536.
    assert run_counts == [5, 3]
    assert (detections.image_wh, detections.excluded_regions.frame_wh) == ((2176, 640), (2176, 640))
    assert left_edges == [[100, 1200, 2000], [2000]]


def test_masked_object_does_not_keep_its_tile_running(spot_model):
    image = np.zeros((640, 2176, 3), np.uint8)
    image[300:320, 100:120] = 255
    run_counts = []
    for mask in (None, "50,250,200,400"):
        detector = create_blob_detector(spot_model, input_size="640x640", mask=mask)
        run_pipeline(detector, [(0, image)] * 3, skip_tiles=True)
        run_counts.append(len(detector.input_shapes))
    assert run_counts == [5 + 2 + 2, 5 + 1 + 1]


def test_annotate_hatches_only_excluded_region(spot_model):
    image = create_spot_image(spots=[])
    is_drawn = (annotate(image, Detector(spot_model, mask="100,200,300,300")(image)) == MAGENTA).all(2)
    assert is_drawn[201, 100:300].all()
    assert 0.05 < is_drawn[210:290, 110:290].mean() < 0.3
    is_drawn[199:301, 99:301] = False
    assert not is_drawn.any()
