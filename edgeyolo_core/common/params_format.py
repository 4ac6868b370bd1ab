"""Formats node parameters as the text of a ROS parameter file."""

from __future__ import annotations

from typing import Any, Mapping

import yaml

PARAMETERS_KEY = "ros__parameters"


def format_params_file(parameters: Mapping[str, Any]) -> str:
    """Return a parameter file that sets `parameters` for a node of any name. A value is a number, string or strings."""
    lines = ["/**:", f"  {PARAMETERS_KEY}:"]
    for name, value in parameters.items():
        if isinstance(value, (str, tuple, list)):
            # Always quoted, since rcl reads as a boolean or number some strings that PyYAML does not, such as y.
            value = yaml.safe_dump(value, default_style='"', default_flow_style=True, allow_unicode=True, width=2**30)
        lines.append(f"    {name}: {value}".rstrip("\n"))
    return "\n".join(lines) + "\n"
