"""`edgeyolo doctor`: check the installed libraries and the hardware, and run one detection."""

from __future__ import annotations

import argparse

from edgeyolo_ros.system.health_checks import FAULT, run_health_checks
from edgeyolo_ros.system.jetson import BoardInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Set the help epilog of `parser`. This verb has no arguments."""
    parser.epilog = "With TensorRT, the first run builds an engine, which takes minutes. A fault gives exit status 1."


def run_command(_: argparse.Namespace) -> int:
    """Print the result of each health check. Return 1 if any is a fault, otherwise 0."""
    failed_checks = []
    for check_name, text, level, hint in run_health_checks(BoardInfo.from_system()):
        print(f"{level:<9}{check_name:<14}{text}", flush=True)
        if hint:
            print(f"{'':<23}{hint}", flush=True)
        if level == FAULT:
            failed_checks.append(check_name)
    print(
        f"\nFailed checks: {', '.join(failed_checks)}."
        if failed_checks
        else "\nThis machine is ready for the detector node."
    )
    return 1 if failed_checks else 0
