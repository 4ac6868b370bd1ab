"""Package metadata for pip and colcon."""

from glob import glob
from runpy import run_path

from setuptools import find_packages, setup

PACKAGE = "edgeyolo_ros"
# A Jetson's NumPy and OpenCV come from JetPack, and the ONNX packages would upgrade its NumPy.
NOT_ON_JETSON = '; "tegra" not in platform_release'
ON_AARCH64 = f'{NOT_ON_JETSON} and platform_machine == "aarch64"'
EXTRAS = run_path("edgeyolo_core/common/dependencies.py")["EXTRAS"]

setup(
    name=PACKAGE,
    version="0.1.0",
    description="A fast object detector for ROS 2: camera topics in, Detection2DArray out",
    license="Apache-2.0",
    python_requires=">=3.8",
    packages=find_packages(include=["edgeyolo_core*", "edgeyolo_ros*"]),
    package_data={
        "edgeyolo_core": ["py.typed", "weights/*", "media/*", "evaluation/report/*.jinja", "evaluation/report/*.css"]
    },
    install_requires=[
        "PyYAML",
        "tqdm",
        "pymap3d",
        "numpy" + NOT_ON_JETSON,
        "opencv-python-headless>=4.2" + NOT_ON_JETSON,
        "Pillow" + NOT_ON_JETSON,
        "onnx>=1.14" + NOT_ON_JETSON,
        # The CPU backend. ONNX Runtime has no wheel for Python 3.15.
        f'onnxruntime>=1.16{NOT_ON_JETSON} and python_version < "3.15"',
        f'{EXTRAS["openvino"]["openvino"]}{NOT_ON_JETSON} and python_version >= "3.15"',
        # 1.19 to 1.26 abort on aarch64 while CPU cores are offline, and 1.27 needs Python 3.11.
        f'onnxruntime<1.19{ON_AARCH64} and python_version < "3.11"',
        f'onnxruntime>=1.27{ON_AARCH64} and python_version >= "3.11" and python_version < "3.15"',
    ],
    extras_require={
        **{extra: list(modules.values()) for extra, modules in EXTRAS.items()},
        # This makes `colcon test` choose pytest. requirements/ lists the full test suite's dependencies.
        "test": ["pytest"],
    },
    entry_points={"console_scripts": ["edgeyolo = edgeyolo_ros.cli:main"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{PACKAGE}"]),
        (f"share/{PACKAGE}", ["package.xml"]),
        (f"share/{PACKAGE}/launch", glob("launch/*.launch.py")),
        (f"share/{PACKAGE}/config", glob("config/*")),
        (f"share/{PACKAGE}/training", glob("training/*.yaml")),
        (f"share/{PACKAGE}/benchmarks", glob("benchmarks/*.py")),
        (f"share/{PACKAGE}/benchmarks/nodes", glob("benchmarks/nodes/*.py")),
        # `ros2 run` searches this directory. As console scripts, pip would put `export` on the user's PATH.
        (f"lib/{PACKAGE}", glob("scripts/verbs/*")),
    ],
)
