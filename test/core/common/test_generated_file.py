from edgeyolo_core.common.generated_file import write_generated_file


def test_write_generated_file_backs_up_only_foreign_and_edited_content(tmp_path, caplog):
    path = tmp_path / "a.yaml"
    path.write_bytes(b"mine: \xff\n")
    write_generated_file(path, "a: 1\n", "# {}")
    write_generated_file(path, "a: 2\n", "# {}")
    edited = path.read_bytes() + b"b: 3\n"
    path.write_bytes(edited)
    write_generated_file(path, "a: 4\n", "# {}")
    backups = {backup.name: backup.read_bytes() for backup in tmp_path.glob("*.bak")}
    assert backups == {"a.yaml.1.bak": b"mine: \xff\n", "a.yaml.2.bak": edited}
    assert path.read_text().splitlines()[1:] == ["a: 4"]
    assert "a.yaml.2.bak" in caplog.text
