import csv
import json

import cv2
import numpy as np
import pytest

from edgeyolo_ros.cli import main
from fixtures.bags import START_NS, TYPESTORE, create_message, create_writer, write_ros1_copy
from fixtures.ground_scenes import METERS_PER_DEGREE_EAST, METERS_PER_DEGREE_NORTH
from fixtures.spot_model import BLUE, RED, create_spot_image

LONGITUDE = 30.0
FRAME_COUNT = 8
PERIOD_NS = 250_000_000
# The drone flies east at 40 m with a focal length of 1000 px, so a cell of 8 px is 0.32 m, and a frame moves two.
CELL_M = 0.32
# The image's top is east and its left is north. The spots start at these cells from its center.
SPOTS = ((-20, -10, RED), (15, -5, BLUE))
EXPECTED_XY = {"red": (10 * CELL_M, 20 * CELL_M), "blue": (5 * CELL_M, -15 * CELL_M)}


def create_messages(index, fix_status=0):
    stamp = create_message("builtin_interfaces/Time", *divmod(START_NS + index * PERIOD_NS, 10**9))
    header = create_message("std_msgs/Header", stamp, "map")
    x = 2 * CELL_M * index
    image = create_spot_image(spots=[(40 + column, 22 + row + 2 * index, color) for column, row, color in SPOTS])
    intrinsics = np.array([1000.0, 0, 320, 0, 1000, 180, 0, 0, 1])
    roi = create_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    calibration = ("plumb_bob", np.zeros(5), intrinsics, np.zeros(9), np.zeros(12), 0, 0, roi)
    level = create_message("geometry_msgs/Quaternion", 0, 0, 0, 1)
    pose = create_message("geometry_msgs/Pose", create_message("geometry_msgs/Point", x, 0, 40), level)
    status = create_message("sensor_msgs/NavSatStatus", fix_status, 1)
    geodetic = (0, LONGITUDE + x / METERS_PER_DEGREE_EAST, 40)
    return {
        "/cam/image/compressed": create_message(
            "sensor_msgs/CompressedImage", header, "png", cv2.imencode(".png", image)[1].ravel()
        ),
        "/cam/camera_info": create_message("sensor_msgs/CameraInfo", header, 360, 640, *calibration),
        "/pose": create_message("geometry_msgs/PoseStamped", header, pose),
        "/fix": create_message("sensor_msgs/NavSatFix", header, status, *geodetic, np.eye(3).ravel(), 2),
    }


def write_flight(path, edit=lambda messages: messages, **options):
    """Write a bag. `edit` may replace a message with a tuple of its type and its CDR bytes."""
    with create_writer(path, "sqlite3") as writer:
        connections = {}
        for index in range(FRAME_COUNT):
            for topic, item in edit(create_messages(index, **options)).items():
                if not isinstance(item, tuple):
                    item = item.__msgtype__, TYPESTORE.serialize_cdr(item, item.__msgtype__)
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, item[0], typestore=TYPESTORE)
                writer.write(connections[topic], START_NS + index * PERIOD_NS, item[1])


@pytest.fixture
def run_survey(spot_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model", str(spot_model), "--out", "out", "--backend", "onnxruntime", "--tile", "0"]
    return lambda *arguments: main(["survey", "bag", "size_priors=[red=4x2x0.1, blue=4x2x0.1]", *flags, *arguments])


def read_rows(tmp_path):
    with open(tmp_path / "out/objects.csv", encoding="utf-8-sig", newline="") as file:
        return {row["class"]: row for row in csv.DictReader(file)}


def assert_positions(rows):
    assert rows.keys() == EXPECTED_XY.keys()
    for name, xy in EXPECTED_XY.items():
        assert (float(rows[name]["x_m"]), float(rows[name]["y_m"])) == pytest.approx(xy, abs=0.1)


def test_survey_reads_ros1_bag(spot_model, tmp_path):
    write_flight(tmp_path / "bag")
    path = write_ros1_copy(tmp_path / "bag", tmp_path / "flight.bag")
    settings = ["size_priors=[red=4x2x0.1, blue=4x2x0.1]", "mount_pitch_deg=90"]
    flags = ["--model", str(spot_model), "--out", str(tmp_path / "out"), "--backend", "onnxruntime", "--tile", "0"]
    assert main(["survey", str(path), *settings, *flags]) == 0
    assert_positions(read_rows(tmp_path))


def test_survey_writes_geojson_table_crops_and_plot(run_survey, tmp_path):
    write_flight(tmp_path / "bag")
    (tmp_path / "p.yaml").write_text("/uav/locator:\n  ros__parameters: {pose_source: tf, mount_pitch_deg: 90.0}\n")
    assert run_survey("--params", "p.yaml") == 0
    assert_positions(read_rows(tmp_path))
    features = json.loads((tmp_path / "out/objects.geojson").read_text())["features"]
    assert len(features) == 2
    for feature in features:
        properties = feature["properties"]
        longitude, latitude, _ = feature["geometry"]["coordinates"]
        xy = ((longitude - LONGITUDE) * METERS_PER_DEGREE_EAST, latitude * METERS_PER_DEGREE_NORTH)
        assert xy == pytest.approx(EXPECTED_XY[properties["class"]], abs=0.1)
        crop = cv2.imread(str(tmp_path / "out" / properties["crop"]))
        # The box is 100x50, with a margin of 20 pixels. The spot is to the right of its center.
        assert crop.shape == (90, 140, 3)
        assert crop[45, 74].tolist() == pytest.approx({"red": RED, "blue": BLUE}[properties["class"]], abs=50)
    assert cv2.imread(str(tmp_path / "out/flight.png")).std() > 0


@pytest.mark.parametrize("range_variance", [b"", bytes(4)], ids=["humble", "jazzy"])
def test_survey_uses_gimbal_and_range_topics(run_survey, tmp_path, range_variance):
    def add_sensors(messages):
        header = messages["/pose"].header
        messages["/pose"].pose.position.z = 25
        down = create_message("geometry_msgs/Quaternion", 0, 0.5**0.5, 0, 0.5**0.5)
        altitude = create_message("sensor_msgs/Range", header, 1, 0.1, 0.2, 100, 40)
        content = bytes(TYPESTORE.serialize_cdr(altitude, altitude.__msgtype__)) + range_variance
        return {
            **messages,
            "/gimbal/attitude": create_message("geometry_msgs/QuaternionStamped", header, down),
            "/range": (altitude.__msgtype__, content),
            "/front_sonar": create_message("sensor_msgs/Range", header, 0, 0.1, 0.2, 10, 3),
            "/rear/camera_info": messages["/cam/camera_info"],
        }

    write_flight(tmp_path / "bag", add_sensors)
    assert run_survey() == 0
    rows = read_rows(tmp_path)
    assert_positions(rows)
    assert float(rows["red"]["z_m"]) == -15


def test_survey_without_gps_lock_gives_only_local_positions(run_survey, tmp_path, caplog):
    write_flight(tmp_path / "bag", fix_status=-1)
    assert run_survey("mount_pitch_deg=90") == 1
    assert "lock" in caplog.text
    assert json.loads((tmp_path / "out/objects.geojson").read_text())["features"] == []
    rows = read_rows(tmp_path)
    assert_positions(rows)
    assert rows["red"]["latitude"] == ""


def test_survey_keeps_objects_before_corrupt_message(run_survey, tmp_path, capsys):
    def corrupt_last_fix(messages):
        is_last = messages["/pose"].pose.position.x > 2 * CELL_M * (FRAME_COUNT - 1.5)
        return {**messages, "/fix": ("sensor_msgs/msg/NavSatFix", b"\0\1\0\0")} if is_last else messages

    write_flight(tmp_path / "bag", corrupt_last_fix)
    assert run_survey("mount_pitch_deg=90") == 1
    assert "corrupt message on /fix" in capsys.readouterr().err
    assert_positions(read_rows(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pose-topic", "/pose"], "Add mount_pitch_deg=90"),
        (["mount_pitch_deg=90"], "several PoseStamped or Odometry topics: /goal, /pose. Choose one with --pose-topic"),
        (["mount_pitch=90"], "Did you mean 'mount_pitch_deg'?"),
        (["mount_pitch_deg=down"], "mount_pitch_deg is 'down'"),
        (["--pose-topic", "/pos"], "Did you mean '/pose'?"),
        (["--pose-topic", "pose", "mount_pitch_deg=90", "ground_z_m=50"], "not above"),
    ],
)
def test_survey_rejects_mistake_without_output(run_survey, tmp_path, capsys, arguments, message):
    write_flight(tmp_path / "bag", lambda messages: {**messages, "/goal": messages["/pose"]})
    assert run_survey(*arguments) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("replaced_topic", ["/pose", "/fix"], ids=["no pose topic", "no camera angle"])
def test_survey_reports_that_tf_is_not_read(run_survey, tmp_path, capsys, replaced_topic):
    def replace_with_tf(messages):
        del messages[replaced_topic]
        return {**messages, "/tf": create_message("tf2_msgs/TFMessage", [])}

    write_flight(tmp_path / "bag", replace_with_tf)
    assert run_survey() == 1
    assert "The bag has TF, which `survey` does not read" in capsys.readouterr().err
