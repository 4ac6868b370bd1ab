import csv
import json

import numpy as np
import pytest

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.survey.csv_table import write_csv
from edgeyolo_core.survey.features import compute_error_ellipse
from edgeyolo_core.survey.map_file import MapFile, lock_map_file
from edgeyolo_core.survey.object_map import ObjectMap
from fixtures.ground_scenes import METERS_PER_DEGREE_EAST, METERS_PER_DEGREE_NORTH, add_hover, create_georeference

# A map of version 1, with a user's additions. The car is 3 m east and 4 m north of latitude 0, longitude 0.
FEATURE = {
    "type": "Feature",
    "geometry": {"type": "Point", "coordinates": [0.00002695, 0.00003617, 0.0]},
    "properties": {
        "id": 7,
        "class": "car",
        "score": 0.8,
        "observations": 10,
        "first_seen": "2023-11-14T22:13:20Z",
        "last_seen": "2023-11-14T22:13:25Z",
        "length_m": 4.5,
        "width_m": 1.8,
        "height_m": 1.5,
        "error_major_m": 3.0,
        "error_minor_m": 2.5,
        "error_azimuth_deg": 30.0,
        "votes": {"car": 8.0},
        "owner": "Müller",
    },
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "map.geojson"


def format_map(*features, **members):
    return json.dumps({"type": "FeatureCollection", "edgeyolo_map_version": 1, "features": features, **members})


def edit_feature(**properties):
    return {**FEATURE, "properties": {**FEATURE["properties"], **properties}}


def run_flight(path, xy, duration_s=2, **options):
    file = MapFile(path)
    object_map = ObjectMap(100, file.earlier_objects)
    add_hover(object_map, 0, duration_s, xy, **options)
    object_map.end_tracklets()
    file.write_objects(object_map.objects)
    return json.loads(path.read_text("utf-8"))


def test_new_map_has_one_point_per_object(path):
    collection = run_flight(path, [(3, 4)])
    (feature,) = collection["features"]
    assert (collection["type"], feature["type"], feature["geometry"]["type"]) == (
        "FeatureCollection",
        "Feature",
        "Point",
    )
    expected = (3 / METERS_PER_DEGREE_EAST, 4 / METERS_PER_DEGREE_NORTH, 0)
    assert feature["geometry"]["coordinates"] == pytest.approx(expected, abs=1e-8)
    expected = {"id": 1, "class": "car", "score": 0.8, "observations": 4, "first_seen": "2023-11-14T22:13:20Z"}
    assert expected.items() <= feature["properties"].items()


def test_restart_in_another_frame_extends_map(path):
    path.write_text(format_map(FEATURE, name="site"))
    # The world frame's origin is now 50 m further west, and the GPS error is 1.5 m.
    georeference = create_georeference(origin_xy=(-50, 0))
    collection = run_flight(path, [(3, 4), (-9, 0)], error=(51.5, 0), georeference=georeference)
    earlier, new = (feature["properties"] for feature in collection["features"])
    assert (earlier["id"], earlier["observations"], earlier["owner"], new["id"]) == (7, 14, "Müller", 8)
    assert collection["name"] == "site"


@pytest.mark.parametrize("options", [{}, {"georeference": None}], ids=["in view", "no fix"])
def test_restart_keeps_unobserved_feature_unchanged(path, options):
    path.write_text(format_map(FEATURE))
    assert run_flight(path, [], duration_s=40, rate_hz=0.5, **options)["features"] == [FEATURE]


def test_restart_keeps_corrected_class(path):
    path.write_text(format_map(edit_feature(**{"class": "taxi"})))
    assert run_flight(path, [(3, 4)])["features"][0]["properties"]["class"] == "taxi"


def test_loaded_ellipse_is_preserved(path):
    path.write_text(format_map(FEATURE))
    assert compute_error_ellipse(MapFile(path).earlier_objects["east_north_covariance"][0]) == pytest.approx(
        (3, 2.5, 30)
    )


@pytest.mark.parametrize(("covariance", "azimuth_deg"), [([[1, 0], [0, 4]], 0), ([[2.5, 1.5], [1.5, 2.5]], 45)])
def test_error_ellipse_azimuth_is_clockwise_from_north(covariance, azimuth_deg):
    assert compute_error_ellipse(np.array(covariance)) == pytest.approx((4.895, 2.448, azimuth_deg), abs=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_map(FEATURE)[:-9], "not valid JSON"),
        ("[1]", "not a GeoJSON FeatureCollection"),
        (format_map(edgeyolo_map_version=2), "version 2"),
        (format_map(FEATURE, FEATURE), "feature 2 repeats the id 7"),
        (format_map({**FEATURE, "properties": {"name": "gate"}}), "feature 1 .* no 'id'"),
        (format_map({**FEATURE, "geometry": {"type": "Point", "coordinates": [465000, 5249000]}}), "'latitude' is 52"),
        (format_map(edit_feature(error_major_m=float("nan"))), "'error_major_m' is nan"),
        (format_map(edit_feature(last_seen="yesterday")), "'last_seen' is 'yesterday'"),
    ],
)
def test_map_file_rejects_other_content(path, text, message):
    path.write_text(text)
    with pytest.raises(UserError, match=message):
        MapFile(path)


def test_lock_rejects_second_writer(path):
    with lock_map_file(path), pytest.raises(UserError, match="Another locator"):
        lock_map_file(path)
    lock_map_file(path).close()


def test_csv_marks_formulas_and_numbers_as_text(tmp_path):
    names = ["=1+1", "-2", "007", 'Straßen,"walze"']
    object_map = ObjectMap(100)
    add_hover(object_map, 0, 2, [(-9, 0), (-3, 0), (3, 0), (9, 0)], names=names)
    write_csv(tmp_path / "objects.csv", object_map.objects, {})
    with open(tmp_path / "objects.csv", encoding="utf-8-sig", newline="") as file:
        rows = [(row["class"], row["x_m"]) for row in csv.DictReader(file)]
    assert rows == [("'=1+1", "-9.0"), ("'-2", "-3.0"), ("'007", "3.0"), (names[3], "9.0")]
