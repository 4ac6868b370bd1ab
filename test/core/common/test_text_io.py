import os

import pytest

from edgeyolo_core import UserError
from edgeyolo_core.common.text_io import read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_read_text_decodes_unicode_with_any_line_ending(tmp_path, encoding, newline):
    (tmp_path / "f").write_bytes(f"cône{newline}行人{newline}".encode(encoding))
    assert read_text(tmp_path / "f") == "cône\n行人\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cône".encode("cp1252"), "f is not UTF-8 text"),
        ("cône".encode("utf-16")[:-1], "f is not UTF-8 text"),
        (b"cone\n" + "cone".encode("utf-16-le"), "f contains NUL characters"),
        (bytes(64), "f contains NUL characters"),
        ("\ufeffa\r\n\ufeffb\r\n".encode(), "f, line 2: it starts with a byte-order mark"),
    ],
)
def test_read_text_rejects_other_content_and_names_cause(tmp_path, content, message):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "f")


def test_read_text_reads_pipe_up_to_max_bytes():
    def read_through_pipe(content):
        read_descriptor, write_descriptor = os.pipe()
        os.write(write_descriptor, content)
        os.close(write_descriptor)
        with open(read_descriptor):
            return read_text(f"/dev/fd/{read_descriptor}", max_bytes=4)

    assert read_through_pipe(b"1234") == "1234"
    with pytest.raises(UserError, match="is over"):
        read_through_pipe(b"12345")
