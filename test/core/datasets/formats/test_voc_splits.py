import pytest

from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import create_voc_xml, write_files


@pytest.fixture
def read_splits(tmp_path):
    """A function that returns each split's image names and the warnings. `layout` is the image and XML prefix."""

    def read_splits(names, lists, layout=("JPEGImages/", "Annotations/")):
        files = dict(lists)
        for name in names:
            files.update({f"{layout[0]}{name}.jpg": (100, 100), f"{layout[1]}{name}.xml": create_voc_xml()})
        dataset = read_dataset(write_files(tmp_path, files))
        assert dataset.problems.errors == []
        return {
            name: [
                str(split.get_image_path(index).relative_to(tmp_path / layout[0]))[:-4] for index in range(len(split))
            ]
            for name, split in dataset.splits.items()
        }, dataset.problems.warnings

    return read_splits


@pytest.mark.parametrize("list_directory", ["ImageSets/Main/", "ImageSets/", ""])
@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "{}.jpg",
        "{}.JPG",
        "{}.xml",
        '"{}.jpg"',
        "./JPEGImages/{}.jpg",
        "Annotations/{}.xml",
        r"C:\voc\JPEGImages\{}.jpg",
        "./JPEGImages/{0}.jpg ./Annotations/{0}.xml",
    ],
)
def test_list_line_formats_give_the_same_splits(read_splits, list_directory, line):
    names = ["day/a", "frame 1.5", "night/a"]
    lists = {"trainval.txt": "\n".join(names), "val.txt": "\n".join(map(line.format, names[1:]))}
    actual = read_splits(names, {list_directory + name: text for name, text in lists.items()})
    assert actual == ({"train": ["day/a"], "val": ["frame 1.5", "night/a"]}, [])


def test_exact_name_precedes_other_suffix_and_case(read_splits):
    lists = {"ImageSets/Main/train.txt": "a\nB", "ImageSets/Main/val.txt": "a.png\nb\nC"}
    assert read_splits(["a", "a.png", "b", "B", "c"], lists) == ({"train": ["B", "a"], "val": ["a.png", "b", "c"]}, [])


def test_missing_image_does_not_match_same_name_in_another_directory(read_splits):
    splits, (warning,) = read_splits(["day/1", "night/2"], {"val.txt": "night/1.jpg\nnight/2.jpg"}, layout=("", ""))
    assert splits == {"train": ["day/1"], "val": ["night/2"]}
    assert "1 images that do not exist, such as night/1.jpg" in warning


def test_same_name_in_two_split_directories_keeps_both_splits(read_splits):
    actual = read_splits(["train/1", "valid/1"], {"train.txt": "1", "val.txt": "1"}, layout=("", ""))
    assert actual == ({"train": ["train/1"], "val": ["valid/1"]}, [])


@pytest.mark.parametrize(
    "files",
    [{"ImageSets/Main/val.txt": "\n"}, {"test.txt": "0 0.5 0.5 0.2 0.2"}, {"training_notes.txt": "é".encode("cp1252")}],
)
def test_empty_or_unrelated_text_file_is_not_a_list(read_splits, files):
    assert read_splits(["1"], files) == ({"train": ["1"]}, [])
