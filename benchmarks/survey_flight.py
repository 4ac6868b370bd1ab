"""Simulates an out-and-back flight at 40 m over an aerial image, as the messages of a MAVROS drone with a fixed camera.

The image is a flat texture on the ground, so objects have no parallax. The true flight is the same for every seed, and
only the telemetry has noise. The drone turns 60 m beyond the image, and the camera records only near the image.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore

from edgeyolo_core.streams.rosbag.reader import IS_LEGACY_ROSBAGS

TYPESTORE = get_typestore(Stores.ROS2_HUMBLE)
TOPICS = {
    "image": "/camera/image_raw/compressed",
    "camera_info": "/camera/camera_info",
    "pose": "/mavros/local_position/pose",
    "fix": "/mavros/global_position/global",
}
START_NS = 1_800_000_000 * 10**9
ORIGIN = (47.397742, 8.545594, 535.0)
SIZE_WH = (1280, 720)
INTRINSICS = np.array([[1000.0, 0, 640], [0, 1000, 360], [0, 0, 1]])
ALTITUDE_M = 40.0
SPEED_M_S = 5.0
LANE_OFFSET_M = 3.0
OVERRUN_M = 60.0
RECORDING_MARGIN_M = 15.0
TURN_S = 6.0
POSE_RATE_HZ = 10
POSES_PER_FIX = 2
# The optical axes of a camera that points down, as columns in the body frame. The top of its image is forward.
OPTICAL_TO_BODY = np.array([[0.0, -1, 0], [-1, 0, 0], [0, 0, -1]])


class Noise(NamedTuple):
    """Each error is a sum of Gauss-Markov processes, given as (standard deviation, time constant in seconds)."""

    gps_m: tuple = ()
    estimator_m: tuple = ()
    altitude_m: tuple = ()
    tilt_deg: tuple = ()
    heading_deg: tuple = ()
    latency_s: tuple = ()


# 95% of the GPS errors are under 1.9 m. The slowest terms are the ionosphere, the mount and the compass calibration.
GPS_NOISE = Noise(
    gps_m=((0.65, 600), (0.45, 30)),
    estimator_m=((0.15, 3),),
    altitude_m=((0.8, 600), (0.6, 20)),
    tilt_deg=((0.5, math.inf), (0.5, 5)),
    heading_deg=((1.5, math.inf), (1.3, 20)),
    latency_s=((0.02, math.inf), (0.01, 0.1)),
)
RTK_NOISE = GPS_NOISE._replace(gps_m=((0.02, 30),), estimator_m=((0.05, 3),))


def compute_total_std(processes):
    return math.hypot(*(std for std, _ in processes))


def create_message(name, *fields, **keywords):
    return TYPESTORE.types[name.replace("/", "/msg/")](*fields, **keywords)


def create_header(time_s, frame_id):
    stamp = create_message("builtin_interfaces/Time", *divmod(START_NS + round(time_s * 1e9), 10**9))
    return create_message("std_msgs/Header", stamp, frame_id)


def create_rotation(roll_pitch_yaw):
    roll, pitch, yaw = (cv2.Rodrigues(vector)[0] for vector in np.diag(roll_pitch_yaw))
    return yaw @ pitch @ roll


def compute_degrees_per_meter():
    """Return the latitude and longitude per meter north and east at `ORIGIN`, from the WGS 84 radii of curvature."""
    semi_major_m, eccentricity_squared = 6378137.0, 6.69437999014e-3
    latitude = math.radians(ORIGIN[0])
    factor = 1 - eccentricity_squared * math.sin(latitude) ** 2
    meridian_m = semi_major_m * (1 - eccentricity_squared) / factor**1.5 + ORIGIN[2]
    parallel_m = (semi_major_m / math.sqrt(factor) + ORIGIN[2]) * math.cos(latitude)
    return np.degrees([1 / meridian_m, 1 / parallel_m])


class Flight:
    """The flight along the x axis over `image`, which is centered on the origin with north up."""

    def __init__(self, image, meters_per_pixel):
        self._image = image
        half_width_m, half_height_m = np.array(image.shape[1::-1]) * meters_per_pixel / 2
        self.texture_to_ground = np.array(
            [[meters_per_pixel, 0, -half_width_m], [0, -meters_per_pixel, half_height_m], [0, 0, 1]]
        )
        self._recording_limit_m = half_width_m + RECORDING_MARGIN_M
        self._start_x_m = -self._recording_limit_m - 10
        self._leg_s = (half_width_m + OVERRUN_M - self._start_x_m) / SPEED_M_S
        self.duration_s = 2 * self._leg_s + TURN_S

    def compute_state(self, time_s):
        """Return the true position, and the roll, pitch and yaw in radians."""
        turn_fraction = min(max((time_s - self._leg_s) / TURN_S, 0), 1)
        distance_m = SPEED_M_S * min(time_s, self._leg_s, self.duration_s - time_s)
        y = LANE_OFFSET_M * (2 * turn_fraction - 1) + 0.3 * math.sin(0.7 * time_s)
        position = np.array([self._start_x_m + distance_m, y, ALTITUDE_M + 0.3 * math.sin(0.5 * time_s)])
        angles_deg = (2 * math.sin(1.7 * time_s), 4 + 1.5 * math.sin(1.1 * time_s), 180 * turn_fraction)
        return position, np.radians(angles_deg)

    def compute_homography(self, time_s):
        """Return the matrix from the ground's (x, y, 1) to the camera's pixels."""
        position, angles = self.compute_state(time_s)
        world_to_optical = (create_rotation(angles) @ OPTICAL_TO_BODY).T
        return INTRINSICS @ world_to_optical @ np.column_stack([np.eye(3)[:, :2], -position])

    def list_image_times(self, rate_hz):
        times_s = np.arange(1, self.duration_s - 1, 1 / rate_hz).tolist()
        return [time_s for time_s in times_s if abs(self.compute_state(time_s)[0][0]) < self._recording_limit_m]

    def iterate_images(self, rate_hz):
        """Yield the input name, the time and the message of each image."""
        background = self._image.mean((0, 1)).tolist()
        for time_s in self.list_image_times(rate_hz):
            homography = self.compute_homography(time_s) @ self.texture_to_ground
            image = cv2.warpPerspective(self._image, homography, SIZE_WH, borderValue=background)
            header, jpeg = create_header(time_s, "camera_optical"), cv2.imencode(".jpg", image)[1].ravel()
            yield "image", time_s, create_message("sensor_msgs/CompressedImage", header, "jpeg", jpeg)

    def iterate_telemetry(self, noise, seed):
        """Yield the input name, the time and the message of the camera info, and of each pose and fix."""
        yield "camera_info", 0.0, _create_camera_info()
        times_s = np.arange(0, self.duration_s, 1 / POSE_RATE_HZ)
        generator = np.random.default_rng(seed)
        errors = Noise(*(_draw_errors(processes, len(times_s), generator) for processes in noise))
        degrees_per_meter = compute_degrees_per_meter()
        gps_variance = max(compute_total_std(noise.gps_m), 0.01) ** 2
        for index, time_s in enumerate(times_s.tolist()):
            position, angles = self.compute_state(time_s + errors.latency_s[index, 0])
            # The autopilot's estimate follows the GPS error.
            position += (*errors.gps_m[index], errors.altitude_m[index, 0])
            angles += np.radians([*errors.tilt_deg[index], errors.heading_deg[index, 0]])
            yield "pose", time_s, _create_pose(time_s, position + np.append(errors.estimator_m[index], 0), angles)
            if index % POSES_PER_FIX == 0:
                geodetic = np.add(ORIGIN, [*position[1::-1] * degrees_per_meter, position[2]])
                yield "fix", time_s, _create_fix(time_s, geodetic, gps_variance)


def write_bag(path, messages):
    """Write the items of `iterate_images` and `iterate_telemetry` to a new bag."""
    with rosbag2.Writer(path, **({} if IS_LEGACY_ROSBAGS else {"version": 8})) as writer:
        connections = {}
        for name, time_s, message in sorted(messages, key=lambda item: item[1]):
            if name not in connections:
                connections[name] = writer.add_connection(TOPICS[name], message.__msgtype__, typestore=TYPESTORE)
            content = TYPESTORE.serialize_cdr(message, message.__msgtype__)
            writer.write(connections[name], START_NS + round(time_s * 1e9), content)


def _draw_errors(processes, sample_count, generator):
    """Return (sample_count, 2) errors at `POSE_RATE_HZ`, independent between the two columns."""
    total = np.zeros((sample_count, 2))
    for std, time_constant_s in processes:
        correlation = math.exp(-1 / POSE_RATE_HZ / time_constant_s)
        errors = generator.normal(0, std, total.shape)
        errors[1:] *= math.sqrt(1 - correlation**2)
        for index in range(1, sample_count):
            errors[index] += correlation * errors[index - 1]
        total += errors
    return total


def _create_camera_info():
    roi = create_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    matrices = (INTRINSICS.ravel(), np.eye(3).ravel(), np.column_stack([INTRINSICS, np.zeros(3)]).ravel())
    header = create_header(0, "camera_optical")
    return create_message(
        "sensor_msgs/CameraInfo", header, *SIZE_WH[::-1], "plumb_bob", np.zeros(5), *matrices, 0, 0, roi
    )


def _create_pose(time_s, position, angles):
    (cr, cp, cy), (sr, sp, sy) = np.cos(angles / 2).tolist(), np.sin(angles / 2).tolist()
    xyz = (sr * cp * cy - cr * sp * sy, cr * sp * cy + sr * cp * sy, cr * cp * sy - sr * sp * cy)
    orientation = create_message("geometry_msgs/Quaternion", *xyz, cr * cp * cy + sr * sp * sy)
    pose = create_message("geometry_msgs/Pose", create_message("geometry_msgs/Point", *position.tolist()), orientation)
    return create_message("geometry_msgs/PoseStamped", create_header(time_s, "map"), pose)


def _create_fix(time_s, geodetic, variance):
    status = create_message("sensor_msgs/NavSatStatus", 0, 1)
    covariance = np.diag([variance, variance, 4 * variance]).ravel()
    return create_message(
        "sensor_msgs/NavSatFix", create_header(time_s, "gps"), status, *geodetic.tolist(), covariance, 2
    )
