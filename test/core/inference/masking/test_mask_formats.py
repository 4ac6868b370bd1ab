import json
import logging
import pickle

import cv2
import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.inference.masking.mask import MaskSizeError, load_camera_masks, load_mask

FRAME_WH = (200, 100)
# Most masks here exclude this rectangle.
EXPECTED = np.zeros((100, 200), bool)
EXPECTED[50:, 20:100] = True
GRAY = np.where(EXPECTED, 0, 255).astype(np.uint8)


def assert_excludes(mask, expected=EXPECTED):
    """Allow a difference of one pixel at the edges."""
    grid = mask.scale_to_frame(FRAME_WH).unpack_grid().astype(bool)
    is_edge = cv2.morphologyEx(expected.astype(np.uint8), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    assert np.array_equal(grid[~is_edge], expected[~is_edge])


def write_labelme(path, shapes, size_wh=(400, 200)):
    shapes = [{"label": "bin", "shape_type": shape_type, "points": points} for shape_type, points in shapes]
    path.write_text(json.dumps({"shapes": shapes, "imageWidth": size_wh[0], "imageHeight": size_wh[1]}))
    return path


@pytest.mark.parametrize(
    "source",
    [
        "20,50,100,50,100,100,20,100",
        "20,50 100,50 100,100 20,100",
        "20, 50; 100, 50; 100, 100; 20, 100",
        "0.1,0.5,0.5,0.5,0.5,1,0.1,1",
        "20,50,100,100",
        "20,50,70,100; 0.25,0.5,0.5,1",
        "400x200: 40,100,200,200",
        "400x200: 0.1,0.5,0.5,1",
        "[[20, 50], [100, 50], [100, 100], [20, 100]]",
        "(20,50), (100,50), (100,100), (20,100)",
        [20, 50, 100, 100],
        [[(20, 50), (100, 50), (100, 100)], [(20, 50), (100, 100), (20, 100)]],
        np.array([[20, 50], [100, 50], [100, 100], [20, 100]]),
        np.array([[20, 50, 70, 100], [50, 50, 100, 100]], np.float32),
        GRAY,
        ~EXPECTED,
        GRAY / 255,
    ],
    ids=lambda source: source if isinstance(source, str) else type(source).__name__,
)
def test_load_mask_accepts_coordinates_and_arrays(source):
    assert_excludes(load_mask(source))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("gray.png", GRAY),
        ("gray.pgm", GRAY),
        ("color.bmp", np.dstack([GRAY] * 3)),
        ("zero_and_one.png", GRAY // 255),
        ("16_bit.png", GRAY.astype(np.uint16) * 257),
        ("noisy.jpg", GRAY),
        ("black_on_transparent.png", np.dstack([GRAY * 0] * 3 + [~GRAY])),
        ("opaque_alpha.png", np.dstack([GRAY] * 3 + [GRAY | 255])),
        ("larger.png", GRAY.repeat(3, 0).repeat(3, 1)),
        ("smaller.png", GRAY[::2, ::2]),
        ("20,50;1.png", GRAY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_mask_reads_image_file(tmp_path, monkeypatch, name, image):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite(name, image, [cv2.IMWRITE_JPEG_QUALITY, 20] if name.endswith("jpg") else [])
    assert_excludes(load_mask(name))


def test_load_mask_reads_text_file_with_comments(tmp_path):
    path = tmp_path / "mask.txt"
    path.write_bytes(b"\xef\xbb\xbf# The arm\r\n400x200:\r\n40 100 140 200  # left\r\n\r\n'100,100,200,200'\r\n")
    assert_excludes(load_mask(path))


def test_load_mask_reads_and_scales_labelme_shapes(tmp_path):
    shapes = [
        ("rectangle", [[140, 200], [40, 100]]),
        ("polygon", [[100, 100], [200, 100], [200, 200], [100, 200]]),
        ("circle", [[300, 60], [300, 100]]),
    ]
    y, x = np.mgrid[:100, :200] + 0.5
    assert_excludes(load_mask(write_labelme(tmp_path / "a.json", shapes)), EXPECTED | (np.hypot(x - 150, y - 30) < 20))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("20,50,100", "polygon of 3 number"),
        ("20,50,100,abc", "'abc', which is not a coordinate"),
        ("0,0,0.5,0.5\n#REF!,0.5,1,1", "'#REF!', which is not a coordinate"),
        ("20,50,nan,100", "'nan', which is not a coordinate"),
        ("100,50,30,40", "100,50,30,40, but it must be left,top,right,bottom"),
        ("0,1 0,5 1,0 0,5 0,5 0,95", "Write decimals with a point"),
        ("0,0,1,1", "excludes the entire frame"),
        ("[[0, 0], [1, 0]", "line 1"),
        ([], "has no polygon"),
        (5, "must be a path, polygons or an image array"),
        ("missing.png", "missing.png cannot be read: No such file"),
        (GRAY * 0, "excludes the entire frame. Black is excluded"),
        (GRAY | 255, "excludes nothing. Black is excluded"),
        (np.dstack([GRAY | 255] * 3 + [GRAY]), "excludes nothing.*transparent is kept"),
        (GRAY // 2, "not black and white: 80% of it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_mask_rejects_invalid_source(source, message):
    with pytest.raises(UserError, match=message):
        load_mask(source)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([], "has no shapes"), ([("line", [[0, 0], [9, 9]])], "'bin' is a line"), ([("polygon", 1)], "not a LabelMe")],
)
def test_load_mask_rejects_labelme_file_without_regions(tmp_path, shapes, message):
    with pytest.raises(UserError, match=message):
        load_mask(write_labelme(tmp_path / "a.json", shapes))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (GRAY, r"is 200x100, but the frame is 80x60, which has another aspect ratio \(1.33, not 2.00\)"),
        ("400x200: 40,100,200,200", "is 400x200, but the frame is 80x60"),
        ("20,50,100,60", "the vertex 100,50, outside the frame of 80x60"),
    ],
    ids=["image", "polygons with size", "pixel polygons"],
)
def test_mask_rejects_frame_of_other_camera(source, message):
    mask = load_mask(source)
    with pytest.raises(MaskSizeError, match=message):
        mask.scale_to_frame((80, 60))


@pytest.mark.parametrize(("image", "expected"), [(GRAY, ("INFO", "20.0%")), (~GRAY, ("WARNING", "80.0%"))])
def test_mask_logs_excluded_fraction_once(caplog, image, expected):
    caplog.set_level(logging.INFO, "edgeyolo_core")
    load_mask(image).scale_to_frame((400, 200))
    assert [(record.levelname, record.getMessage().split()[2]) for record in caplog.records] == [expected]


@pytest.mark.parametrize(
    ("value", "expected_fractions"),
    [
        ("", [None, None]),
        ([""], [None, None]),
        ("0,0,0.5,0.5", [0.25, 0.25]),
        ((0.0, 0.0, 0.5, 0.5), [0.25, 0.25]),
        ("[0, 0, 0.5, 0.5]", [0.25, 0.25]),
        (["0,0,0.5,0.5"], [0.25, 0.25]),
        (["0,0,0.5,0.5", "0,0,0.1,1"], [0.25, 0.1]),
        (["", "0,0,0.1,1"], [None, 0.1]),
        ('["0,0,0.1,1", none]', [0.1, None]),
    ],
)
def test_load_camera_masks_assigns_items_in_order(value, expected_fractions):
    masks = load_camera_masks(value, ["front", "rear"])
    fractions = [mask and mask.scale_to_frame((1000, 1000)).unpack_grid().mean() for mask in masks]
    assert fractions == pytest.approx(expected_fractions, abs=0.002)


def test_load_camera_masks_rejects_other_item_count():
    with pytest.raises(UserError, match="mask has 2 items, but there are 3 camera"):
        load_camera_masks(["a.png", "b.png"], ["a", "b", "c"])


def test_excluded_fractions_of_4k_frame_match_geometry_after_pickling():
    frame_mask = load_mask(GRAY).scale_to_frame((4000, 2000))
    boxes = np.array([[500, 1100, 900, 1500], [1800, 900, 2200, 1100], [999, 2000, 999, 2000], [3999, 0, 4000, 1]])
    assert frame_mask.compute_excluded_fractions(boxes) == pytest.approx([1, 0.25, 1, 0], abs=0.01)
    content = pickle.dumps(frame_mask)
    assert len(content) < 110_000
    assert pickle.loads(content).find_masked_boxes(boxes).tolist() == [True, False, True, False]
