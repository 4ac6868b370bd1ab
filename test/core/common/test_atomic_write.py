import os
import tempfile

import pytest

from edgeyolo_core import UserError
from edgeyolo_core.common.atomic_write import (
    create_directory_atomically,
    create_temporary_directory,
    replace_atomically,
    write_atomically,
)
from fixtures.interruptions import limit_file_size


def test_replace_atomically_keeps_old_file_after_interruption(tmp_path):
    write_atomically(tmp_path / "a.txt", b"old")

    def write_and_interrupt():
        with replace_atomically(tmp_path / "a.txt") as temporary_path:
            temporary_path.write_text("ne")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "old"}


def test_write_atomically_follows_symlink(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "target").read_bytes() == b"new"


def test_write_atomically_rejects_directory(tmp_path):
    with pytest.raises(UserError, match="is a directory"):
        write_atomically(tmp_path, b"")


@pytest.mark.parametrize("writer", [replace_atomically, create_directory_atomically])
def test_atomic_writer_syncs_content_before_rename_and_parent_after(tmp_path, monkeypatch, writer):
    target = tmp_path / "new"
    # From each synced inode to whether the rename had happened.
    syncs = {}
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.setdefault(os.fstat(descriptor).st_ino, target.exists()))
    with writer(target) as temporary_path:
        file = temporary_path if writer is replace_atomically else temporary_path / "nested/a"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("a")
    content_syncs = {path.stat().st_ino: False for path in (target, *target.rglob("*"))}
    assert syncs == {**content_syncs, tmp_path.stat().st_ino: True}


def test_write_error_in_temporary_directory_names_tmpdir(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    message = f"Cannot write {tmp_path}: File too large. Set TMPDIR"
    with pytest.raises(UserError, match=message), limit_file_size(5000), create_temporary_directory() as directory:
        write_atomically(directory / "a", bytes(6000))
