"""Training speed and mAP on the CPU, against another checkout of this project.

    python benchmarks/training_speed.py BASELINE_CHECKOUT DATA [KEY=VALUE...]

Both checkouts run `edgeyolo train` with the same settings. They alternate in short time slices, so that they see the
same machine load. The time is that of results.csv, from the first step to the last, minus the suspended time.
"""

from __future__ import annotations

import argparse
import csv
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import yaml

TIME_SLICE_S = 2.0


class TrainingRun:
    """A training process of `checkout` that is suspended outside its time slices."""

    def __init__(self, checkout: Path, data: Path, output_directory: Path, settings: list[str]) -> None:
        self._directory = output_directory
        self._time_slices: list[tuple[float, float]] = []
        command = [sys.executable, "-m", "edgeyolo_ros", "train", "--data", data, "--out", output_directory, *settings]
        self.process = subprocess.Popen(command, cwd=checkout, env={**os.environ, "PYTHONPATH": str(checkout)})
        self.process.send_signal(signal.SIGSTOP)

    def run_time_slice(self) -> None:
        start_time = time.time()
        self.process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(TIME_SLICE_S)
        self.process.send_signal(signal.SIGSTOP)
        self._time_slices.append((start_time, time.time()))

    def read_results(self) -> tuple[float, dict[str, str]]:
        """Return the images per second, and the last row of results.csv."""
        *_, row = csv.DictReader((self._directory / "results.csv").read_text().splitlines())
        # The recipe is written just before the first step.
        recipe_path = self._directory / "recipe.yaml"
        start_time = recipe_path.stat().st_mtime
        end_time = start_time + 60 * float(row["minutes"])
        active_s = sum(max(0, min(end, end_time) - max(start, start_time)) for start, end in self._time_slices)
        return int(row["step"]) * yaml.safe_load(recipe_path.read_text())["batch"] / active_s, row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="Recipe keys, except minutes and workers.")
    arguments = parser.parse_args()
    checkouts = {"baseline": arguments.baseline.resolve(), "current": Path(__file__).resolve().parents[1]}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runs = {}
        for name, checkout in checkouts.items():
            settings = ["device=cpu", *arguments.settings]
            runs[name] = TrainingRun(checkout, arguments.data.resolve(), directory / name, settings)
            stack.callback(runs[name].process.kill)
        while active_runs := [run for run in runs.values() if run.process.poll() is None]:
            for run in active_runs:
                run.run_time_slice()
        if any(run.process.returncode for run in runs.values()):
            sys.exit("`edgeyolo train` failed.")
        results = {name: run.read_results() for name, run in runs.items()}
    for name, (images_per_s, row) in results.items():
        ratio = images_per_s / results["baseline"][0]
        print(f"{name:<10}{images_per_s:6.1f} images/s, {ratio:.2f} times, mAP {row['AP']}, loss {row['loss']}")


if __name__ == "__main__":
    main()
