"""The environment setup of scripts/run, with fakes for its slow steps. CI runs the real steps from scratch."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from fixtures.paths import ROOT


@pytest.fixture
def prepare(monkeypatch):
    monkeypatch.syspath_prepend(str(ROOT / "scripts/environment"))
    module = import_module("prepare")
    monkeypatch.setattr(module, "_check_platform", lambda: None)
    monkeypatch.delenv("PYTHON", raising=False)
    return module


def install_fake_commands(monkeypatch, prepare, on_command):
    """Replace the slow steps by `on_command`. `uv venv` still creates the interpreter's link."""

    def run_fake_command(*command):
        on_command(*command)
        if "--seed" in command:
            (Path(command[-1]) / "bin").mkdir()
            (Path(command[-1]) / "bin/python").symlink_to(sys.executable)

    monkeypatch.setattr(prepare, "_run_command", run_fake_command)
    monkeypatch.setattr(prepare.messages, "generate_messages", on_command)
    monkeypatch.setattr(prepare.messages, "generate_ffmpeg_messages", lambda _: None)


def test_setup_resumes_at_interrupted_step(prepare, monkeypatch, tmp_path):
    completed_steps = []
    interrupt_triggers = ["-r", "galactic"]

    def record_command(*arguments):
        (tmp_path / f"partial_output{len(interrupt_triggers)}").touch()
        if interrupt_triggers and interrupt_triggers[0] in arguments:
            interrupt_triggers.pop(0)
            raise KeyboardInterrupt
        completed_steps.append(
            next(argument for argument in arguments if argument in ("venv", "-r", "-e", *prepare.messages.LAYOUTS))
        )

    install_fake_commands(monkeypatch, prepare, record_command)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            prepare.main(tmp_path, ros_is_sourced=False, is_full=True)
    assert not (tmp_path / "partial_output2").exists()
    for _ in range(2):
        prepare.main(tmp_path, ros_is_sourced=False, is_full=True)
    assert completed_steps == ["venv", "venv", "-r", "venv", "-r", "-e", "-r", "humble", "galactic", "foxy"]


def test_demo_setup_skips_torch_and_interrupted_full_setup_recreates_environment(prepare, monkeypatch, tmp_path):
    arguments = []
    was_interrupted = False

    def record_command(*command):
        nonlocal was_interrupted
        arguments.extend(os.path.basename(argument) for argument in map(str, command))
        if "development.txt" in arguments and not was_interrupted:
            was_interrupted = True
            raise KeyboardInterrupt

    install_fake_commands(monkeypatch, prepare, record_command)
    prepare.main(tmp_path, ros_is_sourced=False, is_full=False)
    assert {"development.txt", "humble", "galactic", "foxy"} & set(arguments) == {"humble"}
    with pytest.raises(KeyboardInterrupt):
        prepare.main(tmp_path, ros_is_sourced=False, is_full=True)
    assert arguments.count("runtime.txt") == 2
    arguments.clear()
    prepare.main(tmp_path, ros_is_sourced=False, is_full=False)
    assert "venv" in arguments


def test_setup_does_not_install_ros_if_one_is_sourced(prepare, monkeypatch, tmp_path):
    arguments = []
    install_fake_commands(monkeypatch, prepare, lambda *command: arguments.extend(command))
    prepare.main(tmp_path, ros_is_sourced=True, is_full=True)
    assert "--system-site-packages" in arguments
    assert not [argument for argument in arguments if "without-ros" in argument or "opencv" in argument]
    assert not (tmp_path / "vision_msgs").exists()


@pytest.mark.parametrize(
    ("variables", "ros_is_sourced", "expected"),
    [
        ({}, False, "3.14"),
        ({"PYTHON": sys.executable}, False, os.path.realpath(sys.executable)),
        ({}, True, os.path.realpath(sys.executable)),
    ],
)
def test_setup_uses_project_python_version_unless_overridden(
    prepare, monkeypatch, tmp_path, variables, ros_is_sourced, expected
):
    commands = []
    install_fake_commands(monkeypatch, prepare, lambda *command: commands.append(command))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    prepare.main(tmp_path, ros_is_sourced, is_full=False)
    (create_command,) = [command for command in commands if "--seed" in command]
    assert create_command[create_command.index("--python") + 1] == expected


def test_environment_is_recreated_after_its_interpreter_is_uninstalled(prepare, monkeypatch, tmp_path):
    arguments = []
    install_fake_commands(monkeypatch, prepare, lambda *command: arguments.extend(command))
    for _ in range(2):
        prepare.main(tmp_path, ros_is_sourced=False, is_full=False)
    assert arguments.count("--seed") == 1
    (tmp_path / "bin/python").unlink()
    (tmp_path / "bin/python").symlink_to(tmp_path / "uninstalled")
    prepare.main(tmp_path, ros_is_sourced=False, is_full=False)
    assert arguments.count("--seed") == 2


def test_setup_rejects_nonempty_directory_without_marker(tmp_path):
    (tmp_path / "user_file.txt").write_text("user data")
    environment = {**os.environ, "EDGEYOLO_ENV": str(tmp_path), "EDGEYOLO_RUN_ROOT": ""}
    result = subprocess.run([ROOT / "scripts/run", "true"], env=environment, capture_output=True, text=True)
    assert "was not created by scripts/run" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["user_file.txt"]
