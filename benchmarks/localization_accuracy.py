"""The error of ground positions, and the coverage of their 95% ellipses, on synthetic scenes.

Objects vary in size and yaw, and vehicles have a cabin, so they are not the boxes that the locator fits. The noisy
trial draws box, position, attitude and height errors with the default standard deviations.

    scripts/run python benchmarks/localization_accuracy.py
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.ground_plane import locate_boxes_on_ground
from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.localization.settings import GroundSettings

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

from fixtures.scenes import (
    create_camera_info,
    create_optical_rotation,
    create_standing_object,
    create_vehicle,
    project_to_box,
)

CAMERA_ARGUMENTS = ("none", (1280, 720), 800.0)
# The 95th percentile of the chi-squared distribution with two degrees of freedom.
MAX_SQUARED_DISTANCE = 5.991
SIZES_M = {"person": (0.3, 0.5, 1.7), "car": (4.5, 1.8, 1.5), "bus": (12, 2.5, 3.1)}


class Scene(NamedTuple):
    """An object type, its detected class, and the camera's height and pitch. A `fixed` camera has no position error."""

    object_type: str
    class_name: str
    altitude_m: float
    pitch_deg: float
    pose_source: str = "pose"


SCENES = {
    "A person from 1.2 m height": Scene("person", "person", 1.2, 5, "fixed"),
    "A person from 10 m": Scene("person", "person", 10, 45),
    "A person from 40 m": Scene("person", "person", 40, 90),
    "A car from 1.2 m": Scene("car", "car", 1.2, 5, "fixed"),
    "The same without a size prior": Scene("car", "unknown", 1.2, 5, "fixed"),
    "A car from 5 m": Scene("car", "car", 5, 30, "fixed"),
    "A car from 40 m": Scene("car", "car", 40, 90),
    "A car from 120 m": Scene("car", "car", 120, 45),
    "A 12 m bus from 30 m": Scene("bus", "bus", 30, 45),
}


def sample_object(scene: Scene, rotation: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the ground position and the exact box of a random, fully visible object, for a camera above the origin."""
    camera_position = np.array([0, 0, scene.altitude_m])
    while True:
        ray = rotation @ (*rng.uniform(-1, 1, 2) * (0.75, 0.42), 1)
        position = camera_position - ray * scene.altitude_m / ray[2]
        length, width, height = rng.normal(1, 0.08) * rng.normal(1, 0.05, 3) * SIZES_M[scene.object_type]
        yaw_rad = rng.uniform(0, 2 * np.pi)
        if scene.object_type == "person":
            points = create_standing_object(position, width, length, height, yaw_rad)
        else:
            points = create_vehicle(position, (length, width, height), yaw_rad, rng.uniform(0.45, 1))
        points = (points - camera_position) @ rotation
        box = project_to_box(points, *CAMERA_ARGUMENTS)
        if ray[2] < -0.12 and (points[:, 2] > 0).all() and (box[:2] > 2).all() and (box[2:] < (1278, 718)).all():
            return position, box


def measure_errors(scene: Scene, sample_count: int, is_noisy: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each located object's error as a fraction of its range, and its squared Mahalanobis distance."""
    rng = np.random.default_rng(1)
    camera = CameraModel.from_camera_info(create_camera_info(*CAMERA_ARGUMENTS), rectified=False)
    settings = GroundSettings(pose_source=scene.pose_source)
    rotation = create_optical_rotation(0, scene.pitch_deg, 0)
    camera_position = np.array([0, 0, scene.altitude_m], float)
    position_std_m = settings.position_std_m * (scene.pose_source != "fixed")
    position_stds_m = (position_std_m, position_std_m, settings.height_std_fraction * scene.altitude_m)
    angle_stds_rad = np.radians([settings.tilt_std_deg, settings.tilt_std_deg, settings.heading_std_deg])
    rows = []
    for _ in range(sample_count):
        position, box = sample_object(scene, rotation, rng)
        box += is_noisy * rng.normal(0, np.hypot(1, settings.box_std_fraction * np.tile(box[2:] - box[:2], 2)))
        pose_error = Pose.from_quaternion((0, 0, 0), (*is_noisy * rng.normal(0, angle_stds_rad) / 2, 1))
        pose = Pose(camera_position + is_noisy * rng.normal(0, position_stds_m), pose_error.rotation @ rotation)
        result = locate_boxes_on_ground(box[None], [scene.class_name], camera, pose, 0, settings)
        if result.has_position[0]:
            error = (result.position[0] - position)[:2]
            relative_error = np.linalg.norm(error) / np.linalg.norm(position - camera_position)
            rows.append((relative_error, error @ np.linalg.solve(result.covariance[0, :2, :2], error)))
    relative_errors, squared_distances = np.transpose(rows)
    return relative_errors, squared_distances


def main() -> None:
    """Print a Markdown table."""
    print("| Scene | Exact inputs: median / worst | Noisy: median | Noisy: inside the 95% ellipse |\n|---|---|---|---|")
    for name, scene in SCENES.items():
        exact_errors = 100 * measure_errors(scene, 200, is_noisy=False)[0]
        noisy_errors, squared_distances = measure_errors(scene, 600, is_noisy=True)
        print(
            f"| {name} | {np.median(exact_errors):.1f} / {exact_errors.max():.1f} | "
            f"{100 * np.median(noisy_errors):.1f} | {np.mean(squared_distances < MAX_SQUARED_DISTANCE):.0%} |"
        )


if __name__ == "__main__":
    main()
