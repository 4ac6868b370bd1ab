import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

from edgeyolo_core.datasets.dataset import Dataset, DatasetProblems, Split
from edgeyolo_core.datasets.origin import format_origin, get_holdout_version, is_trained_on


def create_dataset(names, class_ids=None, sizes_wh=None, root="/data"):
    """Return a dataset in memory with one box in each image, or none for a class id of None."""
    class_ids = class_ids or [0] * len(names)
    box_class_ids = [class_id for class_id in class_ids if class_id is not None]
    box_count = len(box_class_ids)
    split = Split(
        files=np.array([os.fsencode(f"{root}/{name}") for name in names]),
        image_ids=np.array([json.dumps(index).encode() for index in range(len(names))]),
        sizes_wh=np.array(sizes_wh or [(64, 48)] * len(names)),
        box_offsets=np.cumsum([0, *(class_id is not None for class_id in class_ids)]),
        xyxy=np.tile([0.0, 0, 9, 9], (box_count, 1)),
        class_id=np.array(box_class_ids, np.int32),
        ignored=np.zeros(box_count, bool),
        area=np.ones(box_count),
        polygon_spans=np.zeros((box_count, 2), np.int64),
        polygon_points=np.zeros((0, 2), np.float32),
    )
    return Dataset(Path(root, "data.yaml"), "YOLO", ("a", "b"), (0, 1), {"train": split}, DatasetProblems())


def hold_out(names, root="/data", **options):
    """Return the positions in `names` of the train images and of the val images."""
    splits = create_dataset(names, root=root, **options).ensure_validation_split().splits
    return [{int(image_id) for image_id in splits[name].image_ids} for name in ("train", "val")]


def get_min_distance(train, val):
    return np.abs(np.subtract.outer(list(train), list(val))).min()


@pytest.mark.parametrize("frame_count", [6, 20, 71, 200, 1000])
@pytest.mark.parametrize(
    "pattern",
    [
        "drive_camera_image_raw_{0:06d}.jpg",
        "IMG_{1}.photos_{0:06d}.jpg",
        "{0:06d}_{0:06d}.jpg",
        "{1:.8}-drive_{0:06d}.jpg",
        "out{0}.png",
        "frame_{0:06d}.PNG",
        "clip_mp4-{0}_jpg.rf.{1}.jpg",
        "MOT17-02/img1/{0:06d}.jpg",
        "{0:04d}_cam0.png",
        "frame-{0:06d}.color.png",
        "frame ({0}).jpg",
    ],
)
def test_holdout_separates_adjacent_frames(pattern, frame_count):
    names = [pattern.format(index, hashlib.md5(b"%d" % index).hexdigest()) for index in range(frame_count)]
    train, val = hold_out(names)
    assert get_min_distance(train, val) > (3 if frame_count > 60 else 1)
    assert 0.06 <= len(val) / frame_count <= 0.25
    assert len(train) / frame_count > 0.65


@pytest.mark.parametrize(
    "names",
    [
        [f"drive_{index * 97:06d}.jpg" for index in range(150)],
        [f"cam_{round(index * 33.3):06d}.jpg" for index in range(160) if index % 16],
        [f"{1700000000_000 + 33 * (index // 3 * 7 + index % 3 * 3)}.png" for index in range(150)],
        [f"{1700000000 + index / 30:.6f}.png" for index in range(150)],
        [f"{1700000000_000000000 + index * 33_000_000}.png" for index in range(150)],
    ],
    ids=["sparse", "milliseconds", "irregular timestamps", "seconds", "nanoseconds"],
)
def test_holdout_leaves_an_image_between_splits_of_sparse_frames(names):
    train, val = hold_out(names)
    assert get_min_distance(train, val) > 1
    assert 9 <= len(val) <= 33
    assert len(train) > 100


def test_holdout_needs_no_gap_between_selected_frames_that_are_far_apart():
    # The blocks are 717 to 806 and 1434 to 1612.
    frame_indices = [0, 5, 120, 300, 500, 680, 720, 800, 825, 900, 1100, 1400, 1500, 1700, 1900]
    train, val = hold_out([f"drive_{index:06d}.jpg" for index in frame_indices])
    assert {frame_indices[index] for index in val} == {720, 800, 1500}
    assert set(frame_indices) - {frame_indices[index] for index in train | val} == {825}


def test_holdout_matches_documented_blocks():
    # Stored runs and models depend on these frames.
    train, val = hold_out([f"frame_{index}.jpg" for index in range(120)])
    assert val == {*range(45, 51), *range(90, 101)}
    assert train == {*range(42), *range(54, 87), *range(104, 120)}


@pytest.mark.parametrize(
    "added_names",
    [
        [f"yard_{index:06d}.jpg" for index in range(0, 900, 7)],
        [f"drive_{index:06d}.jpg" for index in range(7, 3000, 20)],
        [f"drive_{index:06d}.jpg" for index in range(3000, 9000, 20)],
    ],
    ids=["new recording", "intermediate frames", "later frames"],
)
def test_holdout_is_stable_when_dataset_grows_and_moves(added_names):
    names = [f"drive_{index:06d}.jpg" for index in range(0, 3000, 20)]
    train, val = hold_out(names)
    grown_train, grown_val = hold_out(names + added_names, root="/moved")
    assert val == {index for index in grown_val if index < len(names)}
    assert len(train & grown_train) > 0.95 * len(train)


def test_holdout_keeps_short_clips_whole():
    names = [f"clip{clip}/{index}.jpg" for clip in range(60) for index in range(5)]
    train, val = hold_out(names)
    assert len(train) + len(val) == 300
    assert not {index // 5 for index in train} & {index // 5 for index in val}
    assert 15 <= len(val) <= 90
    assert hold_out(names, root="/moved") == [train, val]


@pytest.mark.parametrize("pattern", ["{0:012d}.jpg", "2007_{0:06d}.jpg", "{0}_jpg.rf.x.jpg"])
def test_holdout_of_numbered_photographs_uses_every_image_and_name_hash(pattern):
    names = [pattern.format(index) for index in range(200)]
    sizes_wh = [(640, 400 + index % 7) for index in range(200)]
    train, val = hold_out(names, sizes_wh=sizes_wh)
    digests = [hashlib.sha256(name.partition(".rf.")[0].encode()).digest() for name in names]
    assert val == {index for index, digest in enumerate(digests) if int.from_bytes(digest[:4], "big") < 0.15 * 2**32}
    assert len(train) + len(val) == 200


@pytest.mark.parametrize("source_count", [2, 80])
@pytest.mark.parametrize("stem", ["clip_mp4-{}", "{}x{}x{}"])
def test_holdout_keeps_augmented_copies_together(stem, source_count):
    names = [f"{stem.format(*[index] * 3)}_jpg.rf.{copy}.jpg" for index in range(source_count) for copy in "xy"]
    train, val = hold_out(names)
    assert not {index // 2 for index in train} & {index // 2 for index in val}


@pytest.mark.parametrize("rare_frames", [range(10, 30), range(91, 100), range(190, 200)])
def test_holdout_puts_each_class_in_both_splits(rare_frames):
    class_ids = [int(index in rare_frames) for index in range(200)]
    train, val = hold_out([f"{index}.jpg" for index in range(200)], class_ids=class_ids)
    assert train & set(rare_frames)
    assert val & set(rare_frames)
    assert get_min_distance(train, val) > 3


def test_holdout_trains_on_class_with_one_image():
    train, val = hold_out([f"{index}.jpg" for index in range(200)], class_ids=[int(i == 95) for i in range(200)])
    assert 95 in train
    assert get_min_distance(train, val) > 3


def test_holdout_moves_block_away_from_frames_that_rare_class_needs():
    train, val = hold_out([f"{index}.jpg" for index in range(12)], class_ids=[0] * 10 + [1, 0])
    assert 10 in train
    assert get_min_distance(train, val) > 1


def test_holdout_has_objects_when_most_frames_are_background():
    class_ids = [0 if 10 <= index < 30 else None for index in range(200)]
    assert hold_out([f"{index}.jpg" for index in range(200)], class_ids=class_ids)[1] & set(range(10, 30))


def test_origin_identifies_dataset_and_holdout_version():
    dataset = create_dataset([f"{index}.jpg" for index in range(200)])
    other = create_dataset(["x.jpg"], root="/other")
    origin = format_origin("net", dataset.ensure_validation_split())
    released_origin = f"net trained on renamed (data {dataset.compute_identifier()})"
    assert origin == f"net trained on data (data {dataset.compute_identifier()}, holdout 2)"
    assert (is_trained_on(origin, dataset), is_trained_on(origin, other)) == (True, False)
    assert [get_holdout_version(text, dataset) for text in (origin, released_origin)] == [2, 1]
    assert get_holdout_version(released_origin, other) == 2
