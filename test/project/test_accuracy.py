"""Accuracy on real data, measured with the benchmarks that the manual quotes."""

import cv2
import numpy as np
import pytest

import tiles
import tracks
from edgeyolo_core import Detector
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.depth import locate_boxes_in_depth
from fixtures.scenes import create_camera_info
from track_metrics import compute_id_transfer_rate, compute_idf1, remove_boxes_in_region
from track_sequences import add_camera_shake, read_mot_sequence


def test_tiling_reaches_minimum_ap_on_visdrone(shared_directory, yolox_nano):
    dataset_path = shared_directory / "data/visdrone"
    metrics = tiles.evaluate_model(yolox_nano, dataset_path, tile=416, backend="onnxruntime", threads=1)
    assert metrics["AP"] >= 22


def test_tracker_reaches_minimum_idf1_with_and_without_camera_shake(shared_directory, yolox_nano):
    static = read_mot_sequence(shared_directory / "data/tud-campus")
    # The ground truth omits the people who sit behind this window.
    window_xyxy = (0, 150, 640, 262)
    for sequence, ignored_xyxy, min_idf1 in ((static, window_xyxy, 75), (add_camera_shake(static, seed=0), None, 65)):
        detections = tracks.detect_objects(yolox_nano, sequence, backend="onnxruntime", threads=1)
        for step in (1, 5):
            idf1, transfer_rate = tracks.evaluate_tracker(tracks.run_tracker, sequence, detections, step, ignored_xyxy)
            assert idf1 >= min_idf1
            assert transfer_rate < 10


def test_remove_boxes_in_region_keeps_boxes_that_extend_beyond_it():
    boxes = {1: np.array([10, 20, 30, 40]), 2: np.array([9, 20, 30, 40]), 3: np.array([10, 20, 30, 41])}
    assert [list(frame) for frame in remove_boxes_in_region([boxes, {}], (10, 20, 30, 40))] == [[2, 3], []]


def test_compute_id_transfer_rate_counts_a_changed_object_but_not_a_new_id():
    box_a, box_b = np.array([0, 0, 10, 10]), np.array([50, 0, 60, 10])
    predictions = [{7: box_a}, {7: box_b}, {7: box_b, 8: box_a}]
    assert compute_id_transfer_rate([{"a": box_a, "b": box_b}] * 3, predictions) == 25


def test_compute_idf1_matches_tracks_to_identities_one_to_one():
    box_a = np.array([0, 0, 10, 10])
    box_b = np.array([50, 0, 60, 10])
    # Track 7 follows a for three frames and b for two, and 8 follows a for two. The best matching is a-8 and b-7.
    predictions = [{7: box_a}] * 3 + [{7: box_b, 8: box_a}] * 2
    assert compute_idf1([{"a": box_a, "b": box_b}] * 5, predictions) == pytest.approx(100 * 2 * 4 / (10 + 7))


def test_locate_in_depth_gives_plausible_positions_on_real_rgbd_frame(shared_directory, yolox_nano):
    directory = shared_directory / "data/rgbd"
    camera = CameraModel.from_camera_info(create_camera_info(k=np.loadtxt(directory / "intrinsics.txt")), False)
    detections = Detector(yolox_nano, backend="onnxruntime")(cv2.imread(str(directory / "color.png")))
    depth = cv2.imread(str(directory / "depth.png"), cv2.IMREAD_UNCHANGED)
    detections_3d = locate_boxes_in_depth(detections.xyxy, camera, depth, 0.001, camera)
    chair_index = detections.names.index("chair")
    # Only the top of the backrest is visible, near the camera at the lower right.
    assert detections_3d.position[chair_index] == pytest.approx([0.35, 0.3, 1.1], abs=0.15)
    assert 0.3 < detections_3d.size[chair_index, 0] < 0.55
    assert detections_3d.has_position.all()
