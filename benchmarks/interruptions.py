"""Fault injection: kills commands at random times and fills their disks. scripts/run python benchmarks/interruptions.py

After each trial, the previous output must be intact, no process may remain, a full disk must have been reported in one
line, and a retry must produce the output of an uninterrupted run. The disks are small tmpfs mounts in a private mount
namespace, which requires `unshare -rm`. `build` uses the fake TensorRT of the tests, and downloads use a local server.
"""

import argparse
import ctypes
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from interrupted_commands import CORRUPT, compute_file_digests, prepare_commands, run_mirror_server

MOUNT_NAMES = ("out", "cache", "tmp")
DISK_MB = 200
COMMAND_TIMEOUT_S = 600
PR_SET_CHILD_SUBREAPER = 36


class RunResult(NamedTuple):
    returncode: int
    stderr: str
    was_fault_injected: bool
    disk_change_count: int
    duration_s: float
    peak_bytes_by_mount: dict


class FaultInjector:
    """Runs `command` with separate file systems under `root` for its output, the cache and TMPDIR."""

    def __init__(self, root, command, environment):
        self.root = root
        self.command = command
        self.environment = environment
        self.clear_mounts()
        if command.setup_arguments:
            self.run_uninterrupted(command.setup_arguments)
        self.previous_digests = self.compute_digests()
        self.snapshot_directory = Path(tempfile.mkdtemp(dir=root))
        for name in MOUNT_NAMES:
            shutil.copytree(root / name, self.snapshot_directory / name)
        self.reference_run = self.run_uninterrupted(command.arguments)
        self.expected_digests = self.compute_digests()

    def clear_mounts(self):
        for name in MOUNT_NAMES:
            for path in (self.root / name).iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    def restore_snapshot(self):
        self.clear_mounts()
        for name in MOUNT_NAMES:
            shutil.copytree(self.snapshot_directory / name, self.root / name, dirs_exist_ok=True)

    def compute_digests(self):
        return {**compute_file_digests(self.root, "out"), **compute_file_digests(self.root, "cache")}

    def list_temporary_files(self):
        partial_files = [path for name in MOUNT_NAMES for path in (self.root / name).rglob(".*partial*")]
        # torch keeps one cache directory in TMPDIR for all runs.
        return partial_files + [path for path in (self.root / "tmp").glob("[!.]*") if "torchinductor" not in path.name]

    def read_free_space(self):
        """Return the free bytes and free inodes of each mount."""
        statistics = {name: os.statvfs(self.root / name) for name in MOUNT_NAMES}
        return {name: (disk.f_bfree * disk.f_frsize, disk.f_ffree) for name, disk in statistics.items()}

    def run_command(self, arguments, trigger=None, inject_fault=None):
        """Run the verb, and call `inject_fault(process)` once, when `trigger(change_count, elapsed_s)` is true."""
        start_time = time.monotonic()
        initial_space = previous_space = self.read_free_space()
        change_count = 0
        peak_bytes = dict.fromkeys(MOUNT_NAMES, 0)
        was_fault_injected = False
        with tempfile.TemporaryFile("w+", dir=self.root, errors="replace") as stderr_file:
            process = subprocess.Popen(
                [sys.executable, "-m", "edgeyolo_ros", *map(str, arguments)],
                cwd=self.root,
                env=self.environment,
                stdout=subprocess.DEVNULL,
                stderr=stderr_file,
                start_new_session=True,
            )
            while process.poll() is None:
                free_space = self.read_free_space()
                elapsed_s = time.monotonic() - start_time
                if free_space != previous_space:
                    change_count += 1
                previous_space = free_space
                for name in MOUNT_NAMES:
                    peak_bytes[name] = max(peak_bytes[name], initial_space[name][0] - free_space[name][0])
                if trigger and not was_fault_injected and trigger(change_count, elapsed_s):
                    inject_fault(process)
                    was_fault_injected = True
                if elapsed_s > COMMAND_TIMEOUT_S:
                    process.kill()
                    raise AssertionError(f"the command did not exit in {COMMAND_TIMEOUT_S} s")
                time.sleep(0.002)
            duration_s = time.monotonic() - start_time
            # This process is a subreaper, so orphans have become its children.
            _, orphans = psutil.wait_procs(psutil.Process().children(), 30)
            for orphan in orphans:
                orphan.kill()
            assert not orphans, f"{len(orphans)} orphan processes remained"
            stderr_file.seek(0)
            stderr = stderr_file.read()
        return RunResult(process.returncode, stderr, was_fault_injected, change_count, duration_s, peak_bytes)

    def run_uninterrupted(self, arguments):
        result = self.run_command(arguments)
        assert result.returncode == 0, f"an uninterrupted run failed: {result.stderr[-600:]}"
        return result

    def create_random_trigger(self, generator):
        """Return a trigger that fires at a random disk change or, with probability 0.25, at a random time."""
        if generator.random() < 0.75:
            min_change_count = generator.randint(1, self.reference_run.disk_change_count)
            return lambda change_count, _: change_count >= min_change_count
        delay_s = generator.uniform(0, self.reference_run.duration_s)
        return lambda _, elapsed_s: elapsed_s >= delay_s

    def run_kill_trial(self, generator):
        """Send a random signal at a random time, verify the outputs, and return the counters to increment."""
        signal_number = generator.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT])
        # A terminal signals the process group. The OOM killer or a supervisor signals one process.
        send_signal = os.killpg if signal_number == signal.SIGINT else os.kill
        trigger = self.create_random_trigger(generator)
        result = self.run_command(
            self.command.arguments, trigger, lambda process: send_signal(process.pid, signal_number)
        )
        if not result.was_fault_injected:
            return []
        assert "Traceback" not in result.stderr, f"{signal_number.name} caused {result.stderr[-900:]}"
        counters = ["kills", "in mid-write"] if self.list_temporary_files() else ["kills"]
        self.verify_outputs_and_retry(result)
        return counters

    def run_disk_full_trial(self, generator):
        """Fill a random mount at a random time, verify the outputs, and return the counters to increment."""
        peak_bytes = self.reference_run.peak_bytes_by_mount
        name = generator.choice([name for name in MOUNT_NAMES if peak_bytes[name] > 4096] or ["out"])
        free_fraction = generator.choice([0, generator.random(), generator.random(), 1 - generator.random() ** 3])
        free_bytes = int(free_fraction * peak_bytes[name])
        mount_path = self.root / name
        filler_path = mount_path / ".filler"

        def fill_disk(_):
            with open(filler_path, "wb") as file, suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(mount_path).free - free_bytes)

        trigger = generator.choice([self.create_random_trigger(generator), lambda *_: True])
        result = self.run_command(self.command.arguments, trigger, fill_disk)
        filler_path.unlink(missing_ok=True)
        assert "Traceback" not in result.stderr, f"a full {name} caused {result.stderr[-900:]}"
        if result.returncode:
            message = result.stderr.splitlines()[-1]
            names_mount = str(mount_path) in message and ".partial" not in message
            names_cause = re.search("[Ff]ree (disk )?space|disk full", message) and "connection" not in message
            assert result.returncode == 1, f"a full {name} caused exit status {result.returncode}"
            assert names_mount, f"the error for a full {name} does not name its path: {message}"
            assert names_cause, f"the error for a full {name} does not name the cause: {message}"
            assert not self.list_temporary_files(), f"a full {name} left {self.list_temporary_files()}"
        self.verify_outputs_and_retry(result)
        return ["fills"] if result.returncode else []

    def verify_outputs_and_retry(self, result):
        digests = self.compute_digests()
        lost_files = self.previous_digests.keys() - digests.keys()
        assert not lost_files, f"previous outputs were lost: {lost_files}"
        for name, digest in digests.items():
            is_old_or_new = digest in (self.previous_digests.get(name), self.expected_digests.get(name))
            is_valid_intermediate = self.command.is_resumable and digest != CORRUPT
            assert is_old_or_new or is_valid_intermediate, f"{name} is neither the previous nor the expected output"
        if digests == self.expected_digests:
            return
        assert result.returncode, "the exit status was 0, but the output is incomplete"
        self.run_uninterrupted(self.command.get_retry_arguments(self.root))
        digests = self.compute_digests()
        all_names = {**digests, **self.expected_digests}
        mismatches = [name for name in all_names if digests.get(name) != self.expected_digests.get(name)]
        assert not mismatches, f"the retry produced different {mismatches}"
        assert not self.list_temporary_files(), f"the retry left {self.list_temporary_files()}"


def run_trials(injector, command_name, arguments):
    """Return the number of failed trials. A trial whose fault had no effect on the command does not count."""
    counts = Counter()
    deadline = time.monotonic() + 60 * arguments.minutes
    for fault_type, run_trial, trial_count in (
        ("kills", injector.run_kill_trial, arguments.rounds),
        ("fills", injector.run_disk_full_trial, arguments.fills),
    ):
        for attempt in range(5 * trial_count):
            if counts[fault_type] == trial_count or time.monotonic() > deadline:
                break
            injector.restore_snapshot()
            try:
                counts.update(run_trial(random.Random(f"{arguments.seed} {command_name} {fault_type} {attempt}")))
            except AssertionError as error:
                counts.update([fault_type, "failures"])
                print(f"  FAILURE in {command_name}, {fault_type}, attempt {attempt}: {error}", flush=True)
    summary = ", ".join(f"{counts[key]} {key}" for key in ("kills", "in mid-write", "fills", "failures"))
    print(f"{command_name}: {summary}")
    return counts["failures"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="COMMAND", nargs="*", help="Names from interrupted_commands.py; default all.")
    parser.add_argument("--rounds", type=int, default=15, help="The number of kill trials per command.")
    parser.add_argument("--fills", type=int, default=5, help="The number of full-disk trials per command.")
    parser.add_argument("--minutes", type=float, default=60, help="The time limit per command.")
    parser.add_argument("--seed", type=int, default=0)
    # Set when this script runs itself in the private mount namespace.
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    root = arguments.root
    if root is None:
        with tempfile.TemporaryDirectory() as directory:
            return subprocess.call(["unshare", "-rm", sys.executable, "-u", *sys.argv, "--root", directory])
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    for name in MOUNT_NAMES:
        (root / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MB}m", "tmpfs", root / name], check=True)
    commands = prepare_commands(root)
    if unknown_names := set(arguments.names) - set(commands):
        parser.error(f"{', '.join(unknown_names)} is not one of {', '.join(commands)}")
    with run_mirror_server(root) as environment:
        failure_counts = [
            run_trials(FaultInjector(root, commands[name], environment), name, arguments)
            for name in arguments.names or commands
        ]
    return 1 if any(failure_counts) else 0


if __name__ == "__main__":
    sys.exit(main())
