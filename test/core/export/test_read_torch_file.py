"""The reader of torch.save's formats. These tests need no torch, so they also run on the robot's Python."""

import resource
import zipfile
from contextlib import suppress
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeyolo_core import UserError
from edgeyolo_core.models.checkpoints.torch_file import read_torch_file
from fixtures.torch_files import RECORDED_DIRECTORY, Global, Storage, create_view, write_torch_file

FORMATS = ["zip", "legacy"]
FOUR_FLOATS = np.arange(4, dtype=np.float32)


@pytest.mark.parametrize("file_format", FORMATS)
def test_read_torch_file_reads_files_written_by_torch(file_format):
    content = read_torch_file(RECORDED_DIRECTORY / f"{file_format}.bin")
    assert [(key, array.tolist()) for key, array in content["model"].items()] == [
        ("weight", [1, 1]),
        ("bias", [0, 0]),
        ("running_mean", [0, 0]),
        ("running_var", [1, 1]),
        ("num_batches_tracked", 0),
    ]
    assert len(content["dtypes"]) == 8
    for name, array in content["dtypes"].items():
        assert array.dtype == name.replace("bfloat16", "float32")
        assert array.tolist() == ([False, True, True] if name == "bool" else [0, 1, 200])
    assert {key: array.tolist() for key, array in content["views"].items()} == {
        "transposed": [[0, 4, 8], [1, 5, 9], [2, 6, 10], [3, 7, 11]],
        "sliced": [[5, 7], [9, 11]],
        "expanded": [8, 8, 8],
        "empty": [],
        "bfloat16_scalar": -1.5,
        "parameter": [0, 1, 2, 3],
        "channels_last": [[[[0, 1], [2, 3]], [[4, 5], [6, 7]], [[8, 9], [10, 11]]]],
    }
    assert all(array.flags.c_contiguous and array.flags.writeable for array in content["views"].values())
    assert content["values"] == [0.5, 0.25, "cône", b"\xff", None, {1}, (2, 3)]


@pytest.mark.parametrize("file_format", FORMATS)
def test_read_torch_file_rejects_truncated_file(tmp_path, file_format):
    data = (RECORDED_DIRECTORY / f"{file_format}.bin").read_bytes()
    for length in (*range(0, len(data), 37), len(data) - 1):
        (tmp_path / "c.pth").write_bytes(data[:length])
        with pytest.raises(UserError, match="is truncated"):
            read_torch_file(tmp_path / "c.pth")


@pytest.mark.parametrize("text", ["<html>Log in</html>", "Bad Gateway", "cannot\nconnect\n", "version https://lfs\n"])
def test_read_torch_file_rejects_text_file(tmp_path, text):
    (tmp_path / "c.pth").write_text(text)
    with pytest.raises(UserError, match="is not a PyTorch checkpoint"):
        read_torch_file(tmp_path / "c.pth")


def test_read_torch_file_rejects_tensor_data_with_wrong_crc(tmp_path):
    path = write_torch_file(tmp_path / "c.pth", FOUR_FLOATS)
    path.write_bytes(path.read_bytes().replace(FOUR_FLOATS.tobytes(), FOUR_FLOATS[::-1].tobytes()))
    with pytest.raises(UserError, match="Copy or download it again"):
        read_torch_file(path)


@pytest.mark.parametrize("function", ["os.mkdir", "builtins.open", "numpy.load", "torch.load", "pickle.loads"])
def test_read_torch_file_never_calls_a_pickled_function(tmp_path, function):
    path = write_torch_file(tmp_path / "c.pth", Global(function)(str(tmp_path / "created")))
    with pytest.raises(UserError, match=f"needs '{function}' to be unpickled, and code from a checkpoint is never run"):
        read_torch_file(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "tensor",
    [
        create_view(Storage(FOUR_FLOATS), 0, (5,), (1,)),
        create_view(Storage(FOUR_FLOATS), 4, (), ()),
        create_view(Storage(FOUR_FLOATS), 0, (2,), (-1,)),
        create_view(Storage(FOUR_FLOATS), -1, (2,), (1,)),
        create_view(Storage(FOUR_FLOATS), 0, (5,), (2**62,)),
        create_view(Storage(FOUR_FLOATS), 0, (2, 9), (1,)),
        create_view(Storage(FOUR_FLOATS, element_count=9), 0, (9,), (1,)),
        create_view(Storage(FOUR_FLOATS), 0, (4,), (1,), state={"shape": (9,)}),
    ],
)
def test_read_torch_file_rejects_view_outside_its_storage(tmp_path, tensor):
    with pytest.raises(UserError, match="is not a PyTorch checkpoint"):
        read_torch_file(write_torch_file(tmp_path / "c.pth", tensor))


def test_attributes_cannot_hide_the_items_of_a_state_dict(tmp_path):
    state_dict = Global("collections.OrderedDict")([("a", 1)], state={"items": Global("builtins.set")})
    content = read_torch_file(write_torch_file(tmp_path / "c.pth", state_dict))
    assert (type(content), content) == (dict, {"a": 1})


def create_nested_list(depth, wrap):
    return reduce(lambda value, _: wrap(value), range(depth), [])


@pytest.mark.parametrize(
    ("create_content", "message"),
    [
        (lambda: create_view(Storage(FOUR_FLOATS), 0, (10**6, 10**6), (0, 0)), "unpacks to over 4 times its size"),
        (lambda: create_nested_list(30, lambda inner: [inner, inner]), "unpacks to over 4 times its size"),
        (lambda: Global("builtins.bytearray")(10**9), "unpacks to over 4 times its size"),
        (lambda: Global("_codecs.encode")(b"a", "hex"), "needs '_codecs.encode'"),
        (lambda: create_nested_list(33, lambda inner: [inner]), "nested over 32 deep"),
        (lambda: Global("numpy.dtype")("O8"), "a NumPy value that is not a number"),
        (lambda: Storage(FOUR_FLOATS), "a value that is not a tensor"),
    ],
)
def test_read_torch_file_rejects_oversized_or_unsupported_content(tmp_path, create_content, message):
    path = write_torch_file(tmp_path / "c.pth", {"model": create_content()})
    memory_limit = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(UserError, match=message):
        read_torch_file(path)
    assert resource.getrlimit(resource.RLIMIT_DATA) == memory_limit


def rewrite_zip(source, destination, edit_pickle, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, edit_pickle(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return destination


def test_read_torch_file_accepts_recompressed_file_but_rejects_zip_bomb(tmp_path):
    weights = np.random.RandomState(0).randn(10_000).astype(np.float32)
    source = write_torch_file(tmp_path / "source.pth", weights)
    destination = tmp_path / "c.pth"
    assert (read_torch_file(rewrite_zip(source, destination, bytes, zipfile.ZIP_DEFLATED)) == weights).all()
    rewrite_zip(source, destination, lambda pickled: pickled + bytes(10**6), zipfile.ZIP_DEFLATED)
    with pytest.raises(UserError, match="unpacks to over 4 times its size"):
        read_torch_file(destination)


def test_read_torch_file_rejects_file_over_size_limit(tmp_path):
    with open(tmp_path / "c.pt", "wb") as file:
        file.truncate(10_000_000_001)
    with pytest.raises(UserError, match="may have 10,000,000,000 at most"):
        read_torch_file(tmp_path / "c.pt")


@pytest.mark.parametrize("file_format", FORMATS)
@given(edits=st.lists(st.tuples(st.integers(0, 10**4), st.binary(min_size=1, max_size=2)), min_size=1, max_size=3))
def test_corrupt_pickle_is_read_or_raises_user_error(tmp_path, file_format, edits):
    def apply_edits(data):
        for position, replacement in edits:
            index = position % len(data)
            data = data[:index] + replacement + data[index + 1 :]
        return data

    source = RECORDED_DIRECTORY / f"{file_format}.bin"
    path = tmp_path / "c.pth"
    if file_format == "zip":
        rewrite_zip(source, path, apply_edits)
    else:
        path.write_bytes(apply_edits(source.read_bytes()))
    with suppress(UserError):
        assert "Record" not in repr(read_torch_file(path))
