"""Accuracy of the object map on simulated flights: survey.py MODEL VISDRONE_DIRECTORY [--seeds 20] [--out DIR].

Each scene is a near-nadir VisDrone image, flown as survey_flight.py describes. Its bag is detected once, then mapped
with the telemetry of each seed. A mapped vehicle is identified by the label under its best view, at the true pose.
Labels that touch the image's border, tricycles and ignored regions count neither way. --out keeps the bags (seed 0).

The MODEL `labels` replaces the detector with the labels, 10% of them missing per frame and with 3% noise on each edge.
"""

import argparse
import tempfile
import threading
from pathlib import Path

import cv2
import numpy as np

from edgeyolo_core import Detections, Detector
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.streams.frames import BagMessageInfo
from edgeyolo_core.streams.rosbag.image_source import open_bag_source
from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes
from edgeyolo_core.survey.bag_inputs import InputMessage
from edgeyolo_core.survey.bag_survey import BagSurvey, DetectedFrame, detect_in_frames
from edgeyolo_core.survey.features import create_properties, get_coordinates
from survey_flight import (
    ALTITUDE_M,
    GPS_NOISE,
    ORIGIN,
    RTK_NOISE,
    SIZE_WH,
    START_NS,
    TOPICS,
    Flight,
    Noise,
    compute_degrees_per_meter,
    compute_total_std,
    write_bag,
)

# The image and its meters per pixel, from cars of 4.6 m. The map's constants were chosen on "parking" alone.
SCENES = {
    "parking": ("0000026_01000_d_0000026", 0.029),
    "junction": ("9999942_00000_d_0000148", 0.043),
    "bridge": ("9999951_00000_d_0000219", 0.050),
}
VEHICLE_CLASSES = ("car", "van", "truck", "bus")
VEHICLE_CATEGORIES = (4, 5, 6, 9)
IGNORED_CATEGORIES = (0, 7, 8, 11)
BORDER_MARGIN_PX = 3
TRUE_ERROR_MODEL = {
    "position_std_m": compute_total_std(GPS_NOISE.estimator_m),
    "tilt_std_deg": compute_total_std(GPS_NOISE.tilt_deg),
    "heading_std_deg": compute_total_std(GPS_NOISE.heading_deg),
    "height_std_fraction": compute_total_std(GPS_NOISE.altitude_m) / ALTITUDE_M,
}
CONDITIONS = {
    "exact": (Noise(), {}),
    "rtk": (RTK_NOISE, {}),
    "gps": (GPS_NOISE, {}),
    # The others run with the default error model.
    "gps-calibrated": (GPS_NOISE, TRUE_ERROR_MODEL),
}


def load_scene(directory, scene):
    """Return the flight, the label boxes in image pixels, and the mask of the vehicles that must be mapped."""
    stem, meters_per_pixel = SCENES[scene]
    image = cv2.imread(str(next(directory.rglob(f"{stem}.jpg"))))
    labels = np.loadtxt(next(directory.rglob(f"{stem}.txt")), delimiter=",", usecols=range(6))
    labels = labels[np.isin(labels[:, 5], VEHICLE_CATEGORIES + IGNORED_CATEGORIES)]
    xyxy = np.hstack([labels[:, :2], labels[:, :2] + labels[:, 2:4]])
    margins_px = np.hstack([xyxy[:, :2], image.shape[1::-1] - xyxy[:, 2:]])
    is_required = np.isin(labels[:, 5], VEHICLE_CATEGORIES) & (margins_px > BORDER_MARGIN_PX).all(1)
    return Flight(image, meters_per_pixel), xyxy, is_required


def detect_in_flight(flight, scene, arguments):
    detector = Detector(arguments.model, tile=arguments.tile, fallback_tile=640, threads=arguments.threads)
    with detector, tempfile.TemporaryDirectory() as temporary_directory:
        bag_path = Path(arguments.out or temporary_directory, scene)
        write_bag(bag_path, [*flight.iterate_images(arguments.rate), *flight.iterate_telemetry(GPS_NOISE, 0)])
        return list(detect_in_frames(open_bag_source(bag_path, None).iterate_frames(), detector, threading.Event()))


def project_labels(flight, xyxy, rate_hz):
    """Return the frames of a simulated detector, for the vehicle boxes `xyxy` in the texture."""
    generator = np.random.default_rng(0)
    corners = xyxy[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    frames = []
    for time_s in flight.list_image_times(rate_hz):
        pixels = cv2.perspectiveTransform(corners, flight.compute_homography(time_s) @ flight.texture_to_ground)
        boxes = np.hstack([pixels.min(1), pixels.max(1)])
        boxes += generator.normal(0, 0.03, boxes.shape) * np.tile(compute_box_sizes(boxes), 2)
        boxes = boxes.clip(0, SIZE_WH * 2)
        boxes = boxes[(compute_box_sizes(boxes) > 10).all(1) & (generator.random(len(boxes)) < 0.9)]
        detections = Detections(boxes, np.full(len(boxes), 0.8), np.zeros(len(boxes), int), ("car",))
        stamp_ns = START_NS + round(time_s * 1e9)
        frames.append(DetectedFrame(BagMessageInfo(stamp_ns, "camera_optical", stamp_ns, ""), SIZE_WH, detections))
    return frames


def map_flight(flight, frames, noise, error_model, seed):
    messages = (
        InputMessage(name, START_NS + round(time_s * 1e9), message)
        for name, time_s, message in flight.iterate_telemetry(noise, seed)
    )
    survey = BagSurvey(GroundSettings(pose_source="pose", mount_pitch_deg=90, **error_model), TOPICS, messages, 1000)
    for frame in frames:
        survey.add_frame(frame)
    survey.object_map.end_tracklets()
    objects = survey.object_map.objects
    return objects[[name in VEHICLE_CLASSES for name in objects["class_name"]]]


def transform_point(homography, xy):
    return cv2.perspectiveTransform(np.reshape(xy, (1, 1, 2)), homography).ravel()


def evaluate_map(objects, flight, xyxy, is_required):
    """Return each required vehicle's object count, the false object count, and rows of error and ellipse inclusion."""
    centers = compute_box_centers(xyxy)
    counts = np.zeros(len(xyxy), int)
    errors = []
    for record in objects:
        texture_to_camera = flight.compute_homography(record["view_s"] - START_NS / 1e9) @ flight.texture_to_ground
        pixel = transform_point(np.linalg.inv(texture_to_camera), compute_box_centers(record["view_xyxy"][None]))
        rows = np.flatnonzero(((xyxy[:, :2] <= pixel) & (pixel <= xyxy[:, 2:])).all(1))
        if not len(rows):
            continue
        row = rows[np.linalg.norm(centers[rows] - pixel, axis=1).argmin()]
        counts[row] += 1
        if is_required[row]:
            north_east = (np.array(get_coordinates(record)[1::-1]) - ORIGIN[:2]) / compute_degrees_per_meter()
            east, north = north_east[::-1] - transform_point(flight.texture_to_ground, centers[row])
            properties = create_properties(record)
            angle = np.arctan2(east, north) - np.radians(properties["error_azimuth_deg"])
            radius = np.hypot(np.cos(angle) / properties["error_major_m"], np.sin(angle) / properties["error_minor_m"])
            errors.append((np.hypot(east, north), np.hypot(east, north) * radius <= 1))
    return counts[is_required], len(objects) - counts.sum(), np.reshape(errors, (-1, 2))


def print_row(scene, condition, results):
    counts, false_counts, errors = zip(*results)
    counts = np.array(counts)
    distances_m, is_inside = np.concatenate(errors).T
    cells = (
        *(scene, condition, counts.shape[1]),
        *(f"{mask.sum(1).mean():.2f}" for mask in (counts == 1, counts > 1, counts == 0)),
        f"{np.mean(false_counts):.2f}",
        *(f"{value:.2f}" for value in np.percentile(distances_m if len(distances_m) else np.nan, [50, 100])),
        *(f"{mask.mean():.1%}" for mask in (distances_m <= 2, is_inside)),
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--rate", type=float, default=3.0, help="The camera's frame rate.")
    parser.add_argument("--tile", type=int, default=-1)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    print("| Scene | Poses | Vehicles | Once | Twice | Missed | False | Median m | Max m | Within 2 m | In ellipse |")
    for scene in arguments.scenes:
        flight, xyxy, is_required = load_scene(arguments.directory, scene)
        if arguments.model == "labels":
            frames = project_labels(flight, xyxy[is_required], arguments.rate)
        else:
            frames = detect_in_flight(flight, scene, arguments)
        for condition in arguments.conditions:
            noise, error_model = CONDITIONS[condition]
            seeds = 1000 * list(SCENES).index(scene) + np.arange(arguments.seeds if any(noise) else 1)
            maps = (map_flight(flight, frames, noise, error_model, seed) for seed in seeds)
            print_row(scene, condition, [evaluate_map(objects, flight, xyxy, is_required) for objects in maps])


if __name__ == "__main__":
    main()
