import fcntl
import tempfile

import pytest

from edgeyolo_core.common.temporary_directory import create_locked_directory, remove_stale_directories
from fixtures.datasets import write_files
from fixtures.interruptions import list_file_names


def test_remove_stale_directories_removes_only_unlocked_temporary_directories(tmp_path):
    write_files(tmp_path, {"user/a": "1", ".user.partial/a": "2"})
    (tmp_path / ".edgeyolo-link.partial").symlink_to("user")
    with create_locked_directory(tmp_path) as locked_directory:
        write_files(tmp_path, {f"{locked_directory.name}/a": "3", ".edgeyolo-stale.partial/nested/a": "4"})
        remove_stale_directories(tmp_path)
        assert (locked_directory / "a").read_text() == "3"
    assert list_file_names(tmp_path) == [".edgeyolo-link.partial", ".user.partial", "user"]
    assert list_file_names(tmp_path / "user") == ["a"]


@pytest.mark.parametrize(
    ("module", "name", "is_cleanup_first"),
    [(tempfile, "mkdtemp", False), (fcntl, "flock", True)],
    ids=["mkdtemp", "flock"],
)
def test_create_locked_directory_retries_if_removed_before_locking(
    tmp_path, monkeypatch, module, name, is_cleanup_first
):
    original = getattr(module, name)

    def call_once_with_cleanup(*arguments):
        monkeypatch.setattr(module, name, original)
        if is_cleanup_first:
            remove_stale_directories(tmp_path)
            return original(*arguments)
        result = original(*arguments)
        remove_stale_directories(tmp_path)
        return result

    monkeypatch.setattr(module, name, call_once_with_cleanup)
    with create_locked_directory(tmp_path) as directory:
        remove_stale_directories(tmp_path)
        assert list_file_names(tmp_path) == [directory.name]


def test_remove_stale_directories_skips_directory_whose_lock_file_was_replaced(tmp_path, monkeypatch):
    """Two cleanups race on a new directory. The first unlinks its lock file, and the owner creates another."""
    directory = tmp_path / ".edgeyolo-new.partial"
    directory.mkdir()

    def replace_lock_file(*_):
        (directory / directory.name).unlink()
        write_files(directory, {directory.name: "", "output": "a"})

    monkeypatch.setattr(fcntl, "flock", replace_lock_file)
    remove_stale_directories(tmp_path)
    assert (directory / "output").exists()
