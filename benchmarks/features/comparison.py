"""What a module `GROUP_rows.py` needs to add rows to the table that compare.py prints.

Such a module defines `generate_comparisons(inputs: Inputs)`, which yields `Comparison`s. Each is measured before the
generator resumes, so it may be yielded from inside a `with` block.
"""

from __future__ import annotations

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Literal


@dataclass(frozen=True)
class Inputs:
    """`data_directory` holds coco, cones, visdrone and models. `work_directory` is for generated files."""

    data_directory: Path
    work_directory: Path

    def import_model(self, name: str, source_format: str) -> Path:
        """Return the model file imported from the ONNX file in models/`name`."""
        model_path = self.work_directory / f"{name}.onnx"
        if not model_path.exists():
            (source_path,) = (self.data_directory / "models" / name).glob("*.onnx")
            run_verb("export", source_path, "--from", source_format, "-o", model_path)
        return model_path


@dataclass(frozen=True)
class Comparison:
    """A feature and its reference, which are run alternately for `duration_s` and at least `min_rounds` times.

    A floor is the unavoidable work, done by the bare libraries. A peer is another product.
    """

    feature: str
    run_feature: Callable[[], object]
    reference: str
    run_reference: Callable[[], object]
    reference_type: Literal["floor", "peer"]
    duration_s: float = 1.0
    min_rounds: int = 3


def run_python(*arguments: object) -> None:
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"python {' '.join(map(str, arguments))} exited with {result.returncode}:\n{result.stderr}")


def run_verb(*arguments: object) -> None:
    run_python("-m", "edgeyolo_ros", *arguments)
