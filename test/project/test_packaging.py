import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from xml.etree import ElementTree

import pytest
import yaml
from packaging.requirements import Requirement

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_ros.cli import NODES, VERBS
from fixtures.datasets import write_files
from fixtures.paths import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")

    def list_ignored_names(parent, names):
        outputs = ("build", "install", "log") if ROOT.samefile(parent) else ()
        return shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", *outputs)(parent, names)

    shutil.copytree(ROOT, directory / "source", symlinks=True, ignore=list_ignored_names)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*command, "--wheel-dir", directory, directory / "source"], check=True)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as archive:
        yield archive


def test_wheel_installs_verbs_for_ros2_run_and_only_edgeyolo_on_path(wheel):
    executables = {item.filename.rpartition("/")[2]: item for item in wheel.infolist() if "/data/lib/" in item.filename}
    assert set(executables) == {*VERBS, *NODES}
    assert all(item.external_attr >> 16 & 0o100 for item in executables.values())
    (entry_points,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
    assert wheel.read(entry_points).split() == [b"[console_scripts]", b"edgeyolo", b"=", b"edgeyolo_ros.cli:main"]
    assert not [name for name in wheel.namelist() if ".data/scripts/" in name]


def test_wheel_contains_every_module_and_no_message_definitions(wheel):
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("edgeyolo_*/**/*.py")}
    assert modules <= set(wheel.namelist())
    assert {"detector.launch.py", "detector.rviz", "package.xml"} <= {os.path.basename(n) for n in wheel.namelist()}
    bundled_files = {"starter.onnx", "starter.pt", "astronaut.jpg", "CREDITS.txt", "edgeyolo_coco.yaml"}
    assert bundled_files <= {os.path.basename(name) for name in wheel.namelist()}
    assert not [name for name in wheel.namelist() if "vision_msgs" in name]


def list_requirements(wheel, kernel="6.8.0-45-generic", extra="", **markers):
    (text,) = (wheel.read(name).decode() for name in wheel.namelist() if name.endswith("METADATA"))
    requirements = [
        Requirement(line.partition(": ")[2]) for line in text.splitlines() if line.startswith("Requires-Dist")
    ]
    environment = {"platform_release": kernel, "extra": extra, **markers}
    return [item for item in requirements if not item.marker or item.marker.evaluate(environment)]


def test_jetson_requirements_exclude_numpy_and_opencv_dependents(wheel):
    assert [item.name for item in list_requirements(wheel, kernel="5.10.120-tegra")] == ["PyYAML", "tqdm", "pymap3d"]


@pytest.mark.parametrize(
    ("python_version", "expected"), [("3.8", {"onnxruntime"}), ("3.14", {"onnxruntime"}), ("3.15", {"openvino"})]
)
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_pip_installs_the_cpu_backend_that_has_a_wheel(wheel, machine, python_version, expected):
    names = {item.name for item in list_requirements(wheel, python_version=python_version, platform_machine=machine)}
    assert names & {"onnxruntime", "openvino"} == expected


@pytest.mark.parametrize(
    ("machine", "python_version", "expected"),
    [
        ("aarch64", "3.8", ["1.18.1"]),
        ("aarch64", "3.10", ["1.18.1"]),
        ("aarch64", "3.12", ["1.27.0"]),
        ("x86_64", "3.10", ["1.18.1", "1.19.2", "1.26.0", "1.27.0"]),
    ],
)
def test_pip_excludes_onnxruntime_versions_that_abort_on_aarch64(wheel, machine, python_version, expected):
    versions = ["1.18.1", "1.19.2", "1.26.0", "1.27.0"]
    for item in list_requirements(wheel, python_version=python_version, platform_machine=machine):
        if item.name == "onnxruntime":
            versions = list(item.specifier.filter(versions))
    assert versions == expected


@pytest.fixture(scope="module")
def install_prefix(wheel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("install_prefix")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*command, "--target", directory, wheel.filename], check=True)
    return directory


def create_isolated_python(wheel, extra, install_prefix, directory):
    """Return a function that runs Python with only the installed wheel and the dependencies of `extra`."""
    pending = list_requirements(wheel, extra=extra)
    names = set()
    while pending:
        name = pending.pop().name
        if name not in names:
            names.add(name)
            dependencies = map(Requirement, metadata.requires(name) or [])
            pending += [item for item in dependencies if not item.marker or item.marker.evaluate({"extra": ""})]
    packages = directory / "packages"
    packages.mkdir()
    for package in map(metadata.distribution, names):
        for top_level_name in {file.parts[0] for file in package.files} - {"..", *os.listdir(packages)}:
            (packages / top_level_name).symlink_to(package.locate_file(top_level_name))
    environment = {**os.environ, "PYTHONPATH": f"{install_prefix}{os.pathsep}{packages}"}
    return lambda *arguments: subprocess.run(
        [sys.executable, "-S", *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )


def test_base_install_runs_detect_and_train_lists_missing_packages(wheel, install_prefix, tmp_path):
    run_python = create_isolated_python(wheel, "", install_prefix, tmp_path)
    result = run_python("-m", "edgeyolo_ros", "detect", "starter", SAMPLE_IMAGE_PATH, "--out", "annotated.jpg")
    assert result.stdout.startswith("astronaut.jpg: 1 person"), result.stderr
    error_output = run_python("-m", "edgeyolo_ros", "train", "--data", ".", "--out", "run").stderr
    _, _, command = error_output.partition("Add the `train` extra: ")
    missing_packages = set(list_requirements(wheel, extra="train")) - set(list_requirements(wheel))
    assert {Requirement(argument).name for argument in shlex.split(command)[4:]} - {"numpy"} == {
        requirement.name for requirement in missing_packages
    }


def test_data_extra_is_sufficient_for_eval(wheel, install_prefix, tmp_path):
    write_files(tmp_path / "data", {"classes.txt": "person", "1.jpg": (64, 64), "1.txt": "0 0.5 0.5 0.5 0.5"})
    result = create_isolated_python(wheel, "data", install_prefix, tmp_path)(
        "-m", "edgeyolo_ros", "eval", "starter", "--data", "data"
    )
    assert "AP50" in result.stdout, result.stderr


def test_installed_package_resolves_bundled_recipe(wheel, install_prefix, tmp_path):
    program = (
        "from edgeyolo_ros.common.package_share import resolve_recipe_path\n"
        "print(resolve_recipe_path('training/starter.yaml'))"
    )
    output = create_isolated_python(wheel, "", install_prefix, tmp_path)("-c", program).stdout
    assert output == f"{install_prefix}/share/edgeyolo_ros/training/starter.yaml\n"


def test_mypy_sees_the_installed_types_and_rejects_misspelled_import(install_prefix, tmp_path):
    blocks = re.findall("```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    examples = [block for block in blocks if not re.search("supervision|rclpy|print_tracks", block)]
    # cv2.imread may return None, which mypy rightly reports.
    declarations = """
import numpy as np
def read_image(path: str, flags: int = 0) -> np.ndarray: raise NotImplementedError
images: list[np.ndarray]
frames: list[tuple[float, np.ndarray]]
"""
    checks = [
        "reveal_type(detections[0].score)",
        "reveal_type(people)",
        "reveal_type(detector([image]))",
        "reveal_type(located[0].has_position)",
        "from edgeyolo_core import Detecter",
    ]
    examples = [example.replace("Pipeline(", "Pipeline[np.ndarray](") for example in examples]
    (tmp_path / "script.py").write_text(
        "\n".join([declarations, *examples, *checks]).replace("cv2.imread", "read_image")
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "script.py"]
    environment = {**os.environ, "PYTHONPATH": str(install_prefix)}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    revealed_types = [re.sub(r"\w+\.", "", name) for name in re.findall('Revealed type is "(.*)"', output)]
    assert revealed_types == ["float", "Detections", "list[Detections]", "bool"], output
    assert re.findall("error: ([^;\n]*)", output) == ['Module "edgeyolo_core" has no attribute "Detecter"']


def test_colcon_tests_are_collected_without_pip_packages():
    missing_packages = ["onnx", "onnxruntime", "torch", "hypothesis", "psutil", "rosbags"]
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({missing_packages})); sys.exit(pytest.main())"
    arguments = ["--collect-only", *yaml.safe_load((ROOT / "colcon.pkg").read_text())["pytest-args"]]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], cwd=ROOT, env=environment, text=True)
    assert "test_detector_launch_detects_person" in output


def test_verb_symlink_runs_its_verb():
    assert "--nms-iou" in subprocess.check_output([ROOT / "scripts/verbs/detect", "--help"], text=True)


def test_wheel_version_matches_package_xml(wheel):
    assert f"-{ElementTree.parse(ROOT / 'package.xml').findtext('version')}-" in wheel.filename
