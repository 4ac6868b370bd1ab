from dataclasses import replace

import numpy as np
import pytest

from edgeyolo_core.localization.pose import Pose
from edgeyolo_core.survey.features import compute_error_ellipse, get_coordinates
from edgeyolo_core.survey.object_map import ObjectMap
from fixtures.ground_scenes import (
    CAR_SIZE,
    GEOREFERENCE,
    METERS_PER_DEGREE_EAST,
    METERS_PER_DEGREE_NORTH,
    add_hover,
    add_pass,
    create_frame,
    create_georeference,
    get_final_xy,
)

PERSON = {"names": "person", "size": (0.5, 0.5, 1.7)}
# Parking spaces of 2.5 m, two of them empty.
ROW_XY = np.array([(2.5 * index, 5.0) for index in (-4, -3, -2, 0, 1, 2, 4)])


@pytest.fixture
def object_map():
    return ObjectMap(100)


def test_return_pass_matches_row_when_pose_error_exceeds_spacing(object_map):
    add_pass(object_map, 0, ROW_XY, (-30, 30), error=(-1.4, 0.5))
    ids = object_map.objects["id"].tolist()
    add_pass(object_map, 60, ROW_XY, (30, -30), error=(1.4, -0.5))
    np.testing.assert_allclose(get_final_xy(object_map), ROW_XY, atol=0.15)
    assert object_map.objects["id"].tolist() == ids == [1, 2, 3, 4, 5, 6, 7]


def test_return_pass_adds_car_in_previously_empty_space(object_map):
    add_pass(object_map, 0, ROW_XY)
    add_pass(object_map, 60, [*ROW_XY, (7.5, 5)], (20, -20), error=(1.6, 0))
    assert len(get_final_xy(object_map)) == 8
    assert object_map.objects["position"][-1, :2] == pytest.approx((9.1, 5))


def test_return_pass_matches_under_heading_error(object_map):
    xy = np.array([(x, y) for x in (-5, -2.5, 0, 5) for y in (-15, 0, 15)])
    add_pass(object_map, 0, xy)
    add_pass(object_map, 60, xy + xy[:, ::-1] * (0.08, 0), (20, -20))
    assert len(get_final_xy(object_map)) == 12


def test_occluded_object_is_not_merged_with_its_neighbor(object_map):
    xy = [(0, 5), (2.2, 5)]
    add_hover(object_map, 0, 10, lambda time_s: xy if time_s < 4 else xy[1:])
    np.testing.assert_allclose(get_final_xy(object_map), xy, atol=1e-6)


def test_occluded_object_keeps_its_id(object_map):
    add_hover(object_map, 0, 12, lambda time_s: [] if 3 < time_s < 9 else [(3, 4)])
    object_map.end_tracklets()
    assert object_map.objects[["id", "count"]].tolist() == [(1, 13)]


def test_covariance_includes_gps_error_and_does_not_shrink_within_pass(object_map):
    add_hover(object_map, 0, 4, [(3, 4)], rate_hz=10)
    (record,) = object_map.objects
    # The 95% quantile of chi-squared with two degrees of freedom is 5.991.
    expected_m = np.sqrt(5.991 * (1.01 + 0.64))
    assert compute_error_ellipse(record["east_north_covariance"])[:2] == pytest.approx([expected_m] * 2, rel=1e-3)


def test_class_is_majority_of_votes(object_map):
    for index, name in enumerate(["bus", "car", "car", "cell phone", "car", "bus"]):
        object_map.add_frame(create_frame(index / 2, (0, 0), [(3, 4)], name), "map")
    object_map.end_tracklets()
    (record,) = object_map.objects
    assert record["class_name"] == "car"
    assert record["votes"] == pytest.approx({"car": 2.4, "bus": 1.6, "cell phone": 0.8})


@pytest.mark.parametrize(
    ("xy", "names", "size", "expected_count"),
    [
        pytest.param([(0, 0), (0.1, 0)], ["car", "truck"], CAR_SIZE, 1, id="two classes of one vehicle"),
        pytest.param([(0, 0), (0, 1.6)], "car", [CAR_SIZE, (1.8, 1.8, 1.5)], 1, id="vehicle and its rear half"),
        pytest.param([(0, 0), (1.9, 0)], "car", CAR_SIZE, 2, id="side by side"),
        pytest.param([(0, 0), (1.9, 1)], "car", [CAR_SIZE, (1.8, 1.8, 1.5)], 2, id="vehicle and its neighbor's half"),
        pytest.param([(0, 0), (1.3, 1.6)], "car", [CAR_SIZE, (1.8, 1.8, 1.5)], 1, id="vehicle and its displaced half"),
        pytest.param([(0, 0), (0, 0.5)], ["truck", "person"], [CAR_SIZE, PERSON["size"]], 2, id="person on a truck"),
    ],
)
def test_overlapping_boxes(object_map, xy, names, size, expected_count):
    add_hover(object_map, 0, 2, xy, names=names, size=size)
    assert len(get_final_xy(object_map)) == expected_count


@pytest.mark.parametrize(("name", "size_priors"), [("car", ()), ("boat", (("boat", CAR_SIZE),))])
def test_whole_object_replaces_its_parts_that_have_more_votes(name, size_priors):
    object_map = ObjectMap(100, size_priors=size_priors)
    xy, sizes = [(0, -1.4), (0, 1.4), (0, 0)], [(1.7, 1.7, 1.5), (1.7, 1.7, 1.5), CAR_SIZE]
    add_hover(object_map, 0, 3, xy[:2], names=name, size=sizes[:2])
    add_hover(object_map, 3, 2, xy, names=name, size=sizes)
    np.testing.assert_allclose(get_final_xy(object_map), [(0, 0)], atol=1e-6)


def test_small_car_is_not_replaced_by_slightly_longer_box_with_fewer_votes(object_map):
    xy, sizes = [(0, 0), (0, 1.5)], [(2.8, 1.5, 1.5), (3.5, 1.5, 1.5)]
    add_hover(object_map, 0, 3, xy[:1], size=sizes[:1])
    add_hover(object_map, 3, 2, xy, size=sizes)
    np.testing.assert_allclose(get_final_xy(object_map), [(0, 0)], atol=1e-6)


def test_person_is_not_merged_with_car_of_earlier_pass(object_map):
    add_hover(object_map, 0, 2, [(0, 0)])
    add_hover(object_map, 60, 2, [(1, 0)], **PERSON)
    object_map.end_tracklets()
    assert object_map.objects["class_name"].tolist() == ["car", "person"]


@pytest.mark.parametrize("parked_xy", [ROW_XY[:0], ROW_XY], ids=["alone", "beside parked cars"])
@pytest.mark.parametrize(("speed_m_s", "rate_hz", "options"), [(12, 1, {}), (5, 8, {}), (1.4, 2, PERSON)])
def test_moving_object_leaves_no_trail(object_map, parked_xy, speed_m_s, rate_hz, options):
    add_hover(object_map, 0, 30 / speed_m_s, lambda t: [*parked_xy, (speed_m_s * t - 15, -5)], rate_hz, **options)
    np.testing.assert_allclose(get_final_xy(object_map), parked_xy, atol=0.2)


def test_walking_person_is_mapped_only_at_last_stop(object_map):
    add_hover(object_map, 0, 20, lambda time_s: [(np.interp(time_s, (4, 12), (-6, 6)), 0)], **PERSON)
    np.testing.assert_allclose(get_final_xy(object_map), [(6, 0)], atol=0.3)


def test_intermittent_false_positive_is_not_mapped(object_map):
    add_hover(object_map, 0, 9, lambda time_s: [] if time_s % 1.5 else [(3, 4)], rate_hz=4)
    assert len(get_final_xy(object_map)) == 0


@pytest.mark.parametrize(("camera_x", "expected_count"), [(0, 0), (30, 1)])
def test_undetected_object_is_removed_only_while_in_view(object_map, camera_x, expected_count):
    add_hover(object_map, 0, 3, [(3, 4)])
    for time_s in range(3, 20):
        object_map.add_frame(create_frame(time_s, (camera_x, 0), []), "map")
    assert len(get_final_xy(object_map)) == expected_count


def test_pose_jump_without_georeference_removes_no_object(object_map):
    add_hover(object_map, 0, 2, [(3, 4)])
    add_hover(object_map, 2, 20, [(3, 4)], rate_hz=1, error=(10, 0), georeference=None)
    assert object_map.objects["position"][object_map.objects["geodetic_weight"] > 0].tolist() == [[3, 4, 0]]


def test_full_map_keeps_its_objects():
    object_map = ObjectMap(3)
    add_pass(object_map, 0, ROW_XY, (-30, 40))
    np.testing.assert_allclose(get_final_xy(object_map), ROW_XY[:3], atol=1e-6)
    assert object_map.is_full


def test_frames_without_georeference_do_not_change_geodetic_position(object_map):
    add_hover(object_map, 0, 2, [(3, 4)], error=(0.5, 0), georeference=None)
    object_map.end_tracklets()
    assert get_coordinates(object_map.objects[0]) == []
    add_hover(object_map, 2, 2, [(3, 4)])
    object_map.end_tracklets()
    assert get_coordinates(object_map.objects[0])[0] * METERS_PER_DEGREE_EAST == pytest.approx(3, abs=0.01)


def test_geodetic_mean_crosses_antimeridian(object_map):
    add_hover(object_map, 0, 4, lambda t: [(0.1 if t % 1 else -0.1, 0)], georeference=create_georeference(180))
    object_map.end_tracklets()
    assert abs(get_coordinates(object_map.objects[0])[0]) == pytest.approx(180, abs=1e-7)


def test_origin_reset_does_not_duplicate_objects(object_map):
    add_hover(object_map, 0, 2, ROW_XY)
    add_hover(object_map, 60, 2, ROW_XY, error=(-100, 0), georeference=create_georeference(origin_xy=(100, 0)))
    np.testing.assert_allclose(get_final_xy(object_map), ROW_XY - (100, 0), atol=0.01)


def test_contradicted_heading_corrects_earlier_geodetic_positions(object_map):
    add_hover(object_map, 0, 2, [(10, 0)])
    north = replace(GEOREFERENCE, pose=Pose.from_heading(np.pi / 2), heading_std_rad=0.01)
    add_hover(object_map, 60, 2, [(10, 0)], georeference=north)
    np.testing.assert_allclose(get_final_xy(object_map), [(10, 0)], atol=0.01)
    east_north = get_coordinates(object_map.objects[0])[:2] * np.array(
        [METERS_PER_DEGREE_EAST, METERS_PER_DEGREE_NORTH]
    )
    assert east_north == pytest.approx([0, 10], abs=0.01)


def test_looping_bag_does_not_duplicate_objects(object_map):
    for _ in range(2):
        add_pass(object_map, 0, ROW_XY)
    np.testing.assert_allclose(get_final_xy(object_map), ROW_XY, atol=1e-6)
