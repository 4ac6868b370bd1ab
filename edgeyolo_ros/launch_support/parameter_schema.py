"""The name, default and description of every node parameter, generated from the nodes' `SETTINGS`."""

from __future__ import annotations

import json
import subprocess
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, Dict

from edgeyolo_core.common.errors import UserError
from edgeyolo_ros.nodes.registry import NODES, import_node_module


@dataclass(frozen=True)
class ParameterSpec:
    """A node parameter's default value, its description, and a description of the values that it accepts."""

    default: Any
    description: str
    constraint: str
    # The parameter accepts a string of digits, so 007 must not become a number.
    is_text: bool = False
    # The parameter accepts a list of strings.
    accepts_list: bool = False


# From node name to parameter name to its specification.
Schema = Dict[str, Dict[str, ParameterSpec]]


@lru_cache(maxsize=None)
def load_schema() -> Schema:
    """Generate the schema in a child process, with the `python3` that runs the nodes.

    `ros2 launch` must not import the nodes. It runs on the system's interpreter, which lacks the virtual environment's
    onnx, and importing pip's OpenCV sets Qt and library paths that RViz would inherit.

    Raises:
        UserError: The child process cannot import the nodes.
    """
    command = ["python3", "-m", __name__]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise UserError(f"python3 cannot import the nodes: {cause}. Activate the environment of docs/install.md.")
    return {
        node: {name: ParameterSpec(**spec) for name, spec in specs.items()}
        for node, specs in json.loads(result.stdout).items()
    }


def _describe_node(node: str) -> dict[str, ParameterSpec]:
    specs = {"use_sim_time": ParameterSpec(False, "Use the time on /clock.", "true or false")}
    for group in import_node_module(node).SETTINGS:
        for item in fields(group):
            constraint = item.metadata["rule"]
            specs[item.name] = ParameterSpec(
                item.default,
                item.metadata["description"],
                constraint.description,
                constraint.accepts("1"),
                constraint.accepts(["a"]),
            )
    return specs


if __name__ == "__main__":
    print(json.dumps({node: _describe_node(node) for node in NODES}, default=asdict))
