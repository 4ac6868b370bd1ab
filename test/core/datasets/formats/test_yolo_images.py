import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, write_files


def create_labeled_files(*stems):
    """Return an image and an adjacent label file for each of `stems`."""
    files = {}
    for stem in stems:
        files.update({f"{stem}.jpg": (100, 100), f"{stem}.txt": "0 0.5 0.5 0.2 0.2"})
    return files


def collect_image_stems(dataset, directory):
    return {
        name: [str(split.get_image_path(index).relative_to(directory).with_suffix("")) for index in range(len(split))]
        for name, split in dataset.splits.items()
    }


@pytest.mark.parametrize(
    "config",
    [
        "train: ../train/images\nval: ../valid/images",
        "path: /on/another/machine\ntrain: train/images",
        "path: /content/project/train\ntrain: images",
        "path: train\ntrain: [images]\ntest:",
        "train: /content/drive/train/images",
        r"train: C:\Users\me\train\images",
        r"train: C:\Users\me\cones\train",
        r"train: C:\Users\me\cones\train.txt",
        r"train: train\images",
        "train: Cones-1/train/images",
        "Train: train.txt",
        "train: darknet.txt",
    ],
)
def test_data_yaml_paths_resolve_in_exported_forms(tmp_path, config):
    files = {
        "train/images/1.JPG": (100, 100),
        "train/labels/1.txt": "0 0.5 0.5 0.2 0.2\n",
        "train/images/._1.JPG": "AppleDouble metadata",
    }
    lists = {"train.txt": "./train/images/1.JPG\r\n", "darknet.txt": "data/train/images/1.JPG\n"}
    # Taken literally, Roboflow's ../ resolves to this other dataset.
    write_files(tmp_path, {"train/images/other.jpg": (10, 10)})
    dataset = read_dataset(write_files(tmp_path / "d", {**files, **lists, "data.yaml": f"{config}\nnames: [a]"}))
    assert (collect_labels(dataset), dataset.problems.errors) == ({"1.JPG": [("a", 40, 40, 60, 60)]}, [])


def test_non_roboflow_parent_path_resolves_literally(tmp_path):
    config = "train: images/train\nval: ../images/val\nnames: [a]"
    write_files(tmp_path, create_labeled_files("synthetic/images/train/1", "synthetic/images/val/2", "images/val/3"))
    dataset = read_dataset(write_files(tmp_path / "synthetic", {"data.yaml": config}))
    assert collect_image_stems(dataset, tmp_path) == {"train": ["synthetic/images/train/1"], "val": ["images/val/3"]}


def test_missing_val_path_does_not_resolve_to_train_images(tmp_path):
    config = "train: images\nval: /content/valid/images\nnames: [a]"
    dataset = read_dataset(write_files(tmp_path, {"data.yaml": config, **create_labeled_files("images/1")}))
    assert "val is /content/valid/images, which does not exist" in dataset.problems.warnings[0]


@pytest.mark.parametrize("prefix", ["data/", "./", "/content/darknet/data/", "C:\\darknet\\"])
@pytest.mark.parametrize("bom", ["", "\ufeff"], ids=ascii)
def test_darknet_lists_assign_splits(tmp_path, bom, prefix):
    lists = {"train.txt": f"{bom}{prefix}day/1.jpg\r\n", "valid.txt": f"{bom}{prefix}night/1.JPG\n\n{prefix}2.jpg\n"}
    files = {"obj.names": "a", **lists, **create_labeled_files("day/1", "night/1", "2", "test")}
    dataset = read_dataset(write_files(tmp_path, files))
    assert collect_image_stems(dataset, tmp_path) == {"train": ["day/1", "test"], "val": ["night/1", "2"]}
    assert (dataset.problems.errors, dataset.problems.warnings) == ([], [])


def test_darknet_list_rejects_line_matching_two_images(tmp_path):
    files = {"obj.names": "a", "valid.txt": "data/obj/1.jpg", **create_labeled_files("day/1", "night/1")}
    with pytest.raises(UserError, match=r"valid.txt lists data/obj/1.jpg, which could be .*day/1.jpg or .*night/1.jpg"):
        read_dataset(write_files(tmp_path, files))


def test_one_roboflow_path_makes_all_parent_paths_local(tmp_path):
    config = "train: ../train/images\nval: ../val/images\nnames: [a]"
    write_files(tmp_path, create_labeled_files("new/train/images/1", "new/val/images/2", "val/images/3"))
    dataset = read_dataset(write_files(tmp_path / "new", {"data.yaml": config}))
    assert collect_image_stems(dataset, tmp_path)["val"] == ["new/val/images/2"]


def test_unmounted_path_does_not_resolve_to_directory_of_same_name(tmp_path):
    files = {"data.yaml": "train: [train, /mnt/usb/night/train]\nnames: [a]", **create_labeled_files("train/1")}
    with pytest.raises(UserError, match="train is /mnt/usb/night/train, which does not exist"):
        read_dataset(write_files(tmp_path, files))


def test_nested_cvat_exports_use_their_own_lists(tmp_path):
    export = {"obj.names": "a", "train.txt": "data/obj_train_data/0.jpg", **create_labeled_files("obj_train_data/0")}
    for name in ("task1", "task2", "valid"):
        write_files(tmp_path / name, export)
    assert collect_image_stems(read_dataset(tmp_path), tmp_path) == {
        "train": ["task1/obj_train_data/0", "task2/obj_train_data/0"],
        "val": ["valid/obj_train_data/0"],
    }


def test_missing_list_entry_does_not_match_image_of_same_name(tmp_path):
    files = {"obj.names": "a", "val.txt": "night/0.jpg\nnight/1.jpg", **create_labeled_files("day/0", "night/1")}
    dataset = read_dataset(write_files(tmp_path, files))
    assert collect_image_stems(dataset, tmp_path) == {"train": ["day/0"], "val": ["night/1"]}
    assert "val.txt lists night/0.jpg, which does not exist" in dataset.problems.warnings[0]


@pytest.mark.parametrize("other_list", ["train_val.txt", "val_old.txt"])
def test_plain_list_name_takes_precedence_over_longer_name(tmp_path, other_list):
    lists = {"train_2024.txt": "1.jpg", "val.txt": "2.jpg", other_list: "1.jpg\n2.jpg"}
    dataset = read_dataset(
        write_files(tmp_path, {"obj.names": "a", **lists, **create_labeled_files("1", "2", "day/2")})
    )
    assert collect_image_stems(dataset, tmp_path) == {"train": ["1", "day/2"], "val": ["2"]}


@pytest.mark.parametrize(
    "config",
    [
        "path: .\ntrain:\n  - day/1.jpg\n  - day/2.jpg\nval:\n  - night/1.jpg",
        "train: [day/1.JPG, day]\nval: night/1.jpg",
        "path: /content/data\ntrain: [first.txt, day/2.jpg]\nval: ['C:\\data\\night\\1.jpg']",
    ],
)
def test_data_yaml_accepts_individual_image_files(tmp_path, config):
    files = {
        "data.yaml": f"{config}\nnames: [a]",
        "first.txt": "day/1.jpg",
        **create_labeled_files("day/1", "day/2", "night/1"),
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert collect_image_stems(dataset, tmp_path) == {"train": ["day/1", "day/2"], "val": ["night/1"]}
    assert (collect_labels(dataset, "val"), dataset.problems.errors) == ({"1.jpg": [("a", 40, 40, 60, 60)]}, [])


def test_missing_image_in_data_yaml_is_an_error(tmp_path):
    files = {"data.yaml": "train: [day/1.jpg]\nval: [night/1.jpg]\nnames: [a]", **create_labeled_files("day/1")}
    (error,) = read_dataset(write_files(tmp_path, files)).problems.errors
    assert "val lists night/1.jpg, which does not exist" in error
