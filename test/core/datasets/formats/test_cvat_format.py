import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, write_files
from fixtures.native_formats import (
    IMAGE_WH,
    create_cvat_box,
    create_cvat_image,
    create_cvat_task,
    create_cvat_track,
    create_cvat_xml,
)

BOX = (10, 20, 30, 40)
OTHER_BOX = (30, 20, 70, 60)
CAT = ("cat", *BOX)
CUBOID = " ".join(
    f'x{corner}{face}="{x + shift}" y{corner}{face}="{y - shift}"'
    for face, shift in ((1, 0), (2, 5))
    for corner, x, y in (("tl", 10, 20), ("bl", 10, 40), ("tr", 30, 20), ("br", 30, 40))
)


def read_image(directory, body, meta=""):
    xml = create_cvat_xml(create_cvat_image("a.jpg", body), meta)
    return read_dataset(write_files(directory, {"annotations.xml": xml, "images/a.jpg": IMAGE_WH}))


def read_video(directory, body, meta, names):
    images = {f"images/{name}": IMAGE_WH for name in names}
    return read_dataset(write_files(directory, {"annotations.xml": create_cvat_xml(body, meta), **images}))


def format_frame_names(frames):
    return [f"frame_{frame:06d}.PNG" for frame in frames]


@pytest.mark.parametrize(
    ("body", "expected_labels"),
    [
        (create_cvat_box((30, 30, 70, 50), 'label="cat" rotation="90.00"'), [("cat", 40, 20, 60, 60)]),
        ('<polygon label="cat" points="20,20;30,30.5;10,40"/>', [CAT]),
        ('<ellipse label="cat" cx="50" cy="40" rx="20" ry="10"/>', [("cat", 30, 30, 70, 50)]),
        # The half extent is sqrt((14^2 + 2^2) / 2) = 10.
        ('<ellipse label="cat" cx="20" cy="30" rx="14" ry="2" rotation="45"/>', [CAT]),
        ('<mask label="cat" rle="0, 400" left="10" top="20" width="20" height="20"/>', [CAT]),
        (f'<cuboid label="cat" {CUBOID}/>', [("cat", 10, 15, 35, 40)]),
        (create_cvat_box(BOX, body='<attribute name="iscrowd">true</attribute>'), [("(cat)", *BOX)]),
        (
            create_cvat_box(BOX, body='<attribute name="iscrowd">false</attribute><attribute name="a">1</attribute>'),
            [CAT],
        ),
        (create_cvat_box(BOX) + '<tag label="night"><attribute name="ignore">true</attribute></tag>', [CAT]),
        (create_cvat_box(BOX) + '<skeleton label="pose"><points label="nose" points="1,2"/></skeleton>', [CAT]),
        (create_cvat_box(BOX) + '<points label="cat" points="90,70"/>', [CAT, ("(cat)", 0, 0, *IMAGE_WH)]),
        (
            "".join(create_cvat_box(box, 'label="cat" group_id="1"') for box in (BOX, OTHER_BOX)),
            [("cat", 10, 20, 70, 60)],
        ),
    ],
)
def test_shape_gives_enclosing_box(tmp_path, body, expected_labels):
    dataset = read_image(tmp_path, body)
    assert (collect_labels(dataset), dataset.classes) == ({"a.jpg": expected_labels}, ("cat",))
    assert not any("polygon" in warning for warning in dataset.problems.warnings)


def test_classes_are_declared_labels_that_can_have_boxes(tmp_path):
    types = {"zebra": "any", "lane": "polyline", "cat": "rectangle", "night": "tag"}
    labels = "".join(f"<label><name>{name}</name><type>{types[name]}</type></label>" for name in types)
    dataset = read_image(tmp_path, create_cvat_box(BOX), f"<job><labels>{labels}</labels></job>")
    assert (dataset.classes, collect_labels(dataset)) == (("zebra", "cat"), {"a.jpg": [CAT]})


def test_project_subsets_with_same_image_names_are_splits(tmp_path):
    boxes = {"default": BOX, "Validation": OTHER_BOX}
    body = "".join(create_cvat_image("x\\a.jpg", create_cvat_box(boxes[name]), f'subset="{name}"') for name in boxes)
    read_video(tmp_path, body, "", [f"{subset}/x/a.jpg" for subset in boxes])
    dataset = read_dataset(tmp_path / "annotations.xml")
    assert (collect_labels(dataset), collect_labels(dataset, "val")) == (
        {"a.jpg": [CAT]},
        {"a.jpg": [("cat", *OTHER_BOX)]},
    )
    assert dataset.splits["val"].get_image_path(0) == tmp_path / "images/Validation/x/a.jpg"


def test_video_frame_name_without_suffix_is_resolved(tmp_path):
    dataset = read_video(tmp_path, create_cvat_image("frame_000000", create_cvat_box(BOX)), "", format_frame_names([0]))
    assert collect_labels(dataset) == {"frame_000000.PNG": [CAT]}


@pytest.mark.parametrize(
    ("records", "expected_boxes"),
    [
        ([(0, BOX, 0), (1, BOX, 1), (3, OTHER_BOX, 0)], [[BOX], [], [], [OTHER_BOX]]),
        ([(0, BOX, 0), (2, OTHER_BOX, 0), (3, BOX, 1)], [[BOX], [(20, 20, 50, 50)], [OTHER_BOX], []]),
        ([(1, BOX, 0)], [[], [BOX], [BOX], [BOX]]),
        ([(2, BOX, 0)], [[], [], [BOX]]),
        ([(0, BOX, 0), (1, BOX, 1)], [[BOX], []]),
    ],
    ids=["outside", "keyframes", "unterminated", "penultimate frame", "unlabeled end"],
)
def test_track_gives_box_in_each_visible_frame(tmp_path, records, expected_boxes):
    dataset = read_video(tmp_path, create_cvat_track(records), create_cvat_task(4), format_frame_names(range(4)))
    assert [[label[1:] for label in labels] for labels in collect_labels(dataset).values()] == expected_boxes


def test_frames_between_polygon_keyframes_are_not_background(tmp_path):
    polygons = "".join(f'<polygon frame="{frame}" outside="0" points="20,20;30,30;10,40"/>' for frame in (0, 2))
    meta = create_cvat_task(3, fields="<original_size><width>100</width><height>80</height></original_size>")
    dataset = read_video(tmp_path, f'<track label="cat">{polygons}</track>', meta, format_frame_names(range(3)))
    assert list(collect_labels(dataset).values()) == [[CAT], [("(cat)", 0, 0, *IMAGE_WH)], [CAT]]


def test_project_tracks_stay_in_their_task_and_unlabeled_task_is_unused(tmp_path):
    tasks = "".join(create_cvat_task(3, fields=f"<id>{task_id}</id><subset>Train</subset>") for task_id in (7, 8, 9))
    body = create_cvat_track([(0, BOX, 0)], 'label="cat" task_id="7" subset="Train"')
    body += create_cvat_track([(8, BOX, 0)], 'label="cat" task_id="9"')
    names = format_frame_names(range(9))
    dataset = read_video(tmp_path, body, f"<project><tasks>{tasks}</tasks></project>", [f"Train/{n}" for n in names])
    assert collect_labels(dataset) == {names[index]: [] if index in (6, 7) else [CAT] for index in (0, 1, 2, 6, 7, 8)}


def test_unterminated_shape_in_later_task_of_project_is_in_one_frame(tmp_path):
    tasks = "".join(create_cvat_task(4, fields=f"<id>{task_id}</id>") for task_id in (7, 8))
    body = create_cvat_track([(4, BOX, 0)], 'label="cat" task_id="8"')
    body += create_cvat_track([(7, OTHER_BOX, 0)], 'label="cat" task_id="8"')
    names = [f"default/{name}" for name in format_frame_names(range(8))]
    dataset = read_video(tmp_path, body, f"<project><tasks>{tasks}</tasks></project>", names)
    assert list(collect_labels(dataset).values()) == [[CAT], [], [], [("cat", *OTHER_BOX)]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/frame_000000.PNG", "b/frame_000000.PNG"], "Frame 0 of .* may be .*a/frame_000000.PNG or .*b/frame_"),
        (["frame_0001.jpg", "frame_0002.jpg", "frame_0003.jpg"], "frame numbers of the 3 images .* are unknown"),
    ],
    ids=["two videos", "one-based with another count"],
)
def test_ambiguous_video_frames_are_rejected(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        read_video(tmp_path, create_cvat_track([(1, BOX, 0)]), create_cvat_task(2), names)


@pytest.mark.parametrize(
    ("mode", "names"),
    [("interpolation", format_frame_names([10, 13])), ("interpolation", ["9.jpg", "10.jpg"]), ("annotation", "ab")],
)
def test_track_frames_follow_start_frame_and_step(tmp_path, mode, names):
    names = [name if "." in name else f"{name}.jpg" for name in names]
    meta = create_cvat_task(2, mode, "<start_frame>10</start_frame><frame_filter>step=3</frame_filter>")
    dataset = read_video(tmp_path, create_cvat_track([(13, BOX, 0)]), meta, names)
    assert collect_labels(dataset) == {names[0]: [], names[1]: [CAT]}


def test_frames_numbered_from_one_are_matched_by_position(tmp_path):
    names = format_frame_names([1, 2])
    dataset = read_video(tmp_path, create_cvat_track([(1, BOX, 0)]), create_cvat_task(2), names)
    assert collect_labels(dataset) == {names[0]: [], names[1]: [CAT]}
    assert "order of their names" in dataset.problems.warnings[0]


@pytest.mark.parametrize(
    ("body", "names", "message"),
    [
        (create_cvat_track([(0, BOX, 0)]), ["9.jpg", "10.jpg"], "frame numbers .* are unknown"),
        (create_cvat_track([(0, BOX, 0)]), [], "no frames.*Save images"),
        (create_cvat_image("a.jpg", ""), [], "a.jpg, which is not in any nearby directory.*Save images"),
        ("<image>", [], "line 3: mismatched tag"),
    ],
)
def test_unusable_export_is_rejected(tmp_path, body, names, message):
    with pytest.raises(UserError, match=message):
        read_video(tmp_path / "d", body, create_cvat_task(2, "annotation"), names)


def test_entities_are_rejected(tmp_path):
    xml = '<!DOCTYPE a [<!ENTITY e "x">]><annotations><version>&e;</version></annotations>'
    with pytest.raises(UserError, match="DOCTYPE has entities"):
        read_dataset(write_files(tmp_path, {"annotations.xml": xml}))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('<box label="cat" xtl="1"/>', "line 3: the box has no attribute 'ytl'"),
        (create_cvat_box(BOX, 'label=""'), "line 3: the box has an empty label"),
        (create_cvat_box(("1,5", 2, 3, 4)), "line 3: '1,5' is not a number"),
        ('<polygon label="cat" points="1,2;3"/>', "line 3: points is '1,2;3'"),
    ],
)
def test_invalid_shape_is_reported_with_line(tmp_path, body, message):
    (error,) = read_image(tmp_path, body).problems.errors
    assert message in error
