"""Generation of message packages with rosidl, for a machine whose ROS 2 comes from pip."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Iterable

DEFINITIONS_DIRECTORY = Path(__file__).resolve().parent / "vision_msgs"
FFMPEG_DIRECTORY = DEFINITIONS_DIRECTORY.with_name("ffmpeg_image_transport_msgs")

# The subdirectories that hold the .msg files of each layout. Jazzy uses Humble's.
LAYOUTS = {
    "humble": ("all", "since_galactic", "humble"),
    "galactic": ("all", "since_galactic", "until_galactic"),
    "foxy": ("all", "foxy", "until_galactic"),
}


def generate_messages(venv: Path, layout: str) -> None:
    """Build `layout`, a key of `LAYOUTS`, and install it into `venv`/vision_msgs/`layout`."""
    definitions = [path for name in LAYOUTS[layout] for path in (DEFINITIONS_DIRECTORY / name).glob("*.msg")]
    _build_package(venv, "vision_msgs", definitions, venv / "vision_msgs" / layout)


def generate_ffmpeg_messages(venv: Path) -> None:
    """Build ffmpeg_image_transport_msgs into its own prefix in `venv`, so that tests can run with and without it."""
    _build_package(venv, FFMPEG_DIRECTORY.name, FFMPEG_DIRECTORY.glob("*.msg"), venv / FFMPEG_DIRECTORY.name)


def _build_package(venv: Path, package: str, definitions: Iterable[Path], prefix: Path) -> None:
    _clear_missing_include_directories(venv)
    shutil.rmtree(prefix, ignore_errors=True)
    environment = {
        **os.environ,
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "AMENT_PREFIX_PATH": str(venv),
        "CMAKE_PREFIX_PATH": str(venv),
    }
    with tempfile.TemporaryDirectory() as directory:
        source_directory = Path(directory, "source")
        build_directory = Path(directory, "build")
        (source_directory / "msg").mkdir(parents=True)
        for template in DEFINITIONS_DIRECTORY.glob("*.in"):
            (source_directory / template.stem).write_text(template.read_text().replace("vision_msgs", package))
        for definition in definitions:
            shutil.copy(definition, source_directory / "msg")
        configure_command = [
            *("cmake", "-G", "Ninja", "-S", str(source_directory), "-B", str(build_directory), "-DBUILD_TESTING=OFF"),
            f"-DCMAKE_INSTALL_PREFIX={prefix}",
            f"-DPython3_EXECUTABLE={venv / 'bin/python'}",
        ]
        for command in (configure_command, ["cmake", "--build", str(build_directory), "--target", "install"]):
            subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def _clear_missing_include_directories(venv: Path) -> None:
    """Clear the wheels' include paths, which exist only on the machine that built them. CMake rejects them."""
    for path in venv.glob("share/*/cmake/*_pyExport.cmake"):
        temporary_path = path.with_suffix(".new")
        temporary_path.write_text(re.sub(r'(INTERFACE_INCLUDE_DIRECTORIES) "[^"]*"', r'\1 ""', path.read_text()))
        temporary_path.replace(path)
