"""The output directory of a training run: its file names, overwrite checks and lock."""

from __future__ import annotations

import csv
import io
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from edgeyolo_core.common.atomic_write import WriteError, translate_write_errors, write_atomically
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.file_lock import acquire_file_lock
from edgeyolo_core.datasets.dataset import Dataset
from edgeyolo_core.datasets.formats.raw_annotations import RUN_MARKERS

LAST_CHECKPOINT, RECIPE_FILE = RUN_MARKERS
BEST_CHECKPOINT = "best.pt"
MODEL_FILE = "best.onnx"
RESULTS_FILE = "results.csv"
PLOTS_FILE = "plots.png"
PREDICTIONS_FILE = "predictions.jpg"
EVENTS_DIRECTORY = "events"
REPORT_DIRECTORY = "report"
_OUTPUT_NAMES = (
    LAST_CHECKPOINT,
    BEST_CHECKPOINT,
    MODEL_FILE,
    RECIPE_FILE,
    RESULTS_FILE,
    PLOTS_FILE,
    PREDICTIONS_FILE,
    EVENTS_DIRECTORY,
    REPORT_DIRECTORY,
)


def check_no_existing_run(directory: Path) -> None:
    """Raise `UserError` if a new run in `directory` would overwrite a file."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file. Set --out to a directory.")
    if (directory / LAST_CHECKPOINT).exists():
        raise UserError(
            f"{directory} already contains a run. Add --resume to continue it, or set --out to another directory."
        )
    for name in _OUTPUT_NAMES:
        if (directory / name).exists():
            raise UserError(
                f"{directory} contains {name}, which training would overwrite. Set --out to another directory."
            )


def check_no_symlinks(directory: Path, patterns: Sequence[str] = _OUTPUT_NAMES) -> None:
    """Raise `UserError` if an entry of `directory` that matches one of the glob `patterns` is a symbolic link.

    In a directory from a downloaded dataset or run, such a link could redirect an output to any path.
    """
    for path in directory.glob("*"):
        if path.is_symlink() and any(map(path.match, patterns)):
            raise UserError(
                f"{path} is a symbolic link, and outputs are not written through links. Remove it, or set --out to "
                "another directory."
            )


def check_not_image_directory(directory: Path, dataset: Dataset) -> None:
    """Raise `UserError` if `directory` contains images of `dataset`, to which the run's plots would be added."""
    if directory.resolve() in dataset.get_image_directories():
        raise UserError(f"{directory} contains the dataset's images. Set --out to a separate directory.")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a header of `columns` and then `rows` to `path` atomically."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([columns, *rows])
    write_atomically(path, buffer.getvalue().encode())


def get_checkpoint_mtime_ns(directory: Path) -> int | None:
    """Return the modification time of `last.pt` in `directory`, or None if it does not exist."""
    path = directory / LAST_CHECKPOINT
    return path.stat().st_mtime_ns if path.exists() else None


@contextmanager
def acquire_run_lock(directory: Path, expected_mtime_ns: int | None) -> Iterator[None]:
    """Create `directory` and lock it against other training processes until the context exits.

    Args:
        directory: The run's output directory.
        expected_mtime_ns: The result of `get_checkpoint_mtime_ns` from before this process read the directory.

    Raises:
        UserError: Another process holds the lock, or has saved a checkpoint since `expected_mtime_ns`. A `WriteError`
            inside the context is extended with a hint to resume, if a checkpoint exists.
    """
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        if not acquire_file_lock(descriptor):
            raise UserError(f"Another process is training in {directory}. Stop it, or set --out to another directory.")
        if get_checkpoint_mtime_ns(directory) != expected_mtime_ns:
            raise UserError(
                f"Another process saved a checkpoint in {directory} while this one was starting. Add --resume to "
                "continue from it."
            )
        yield
    except WriteError as error:
        if get_checkpoint_mtime_ns(directory) is None:
            raise
        raise UserError(f"{error} The last checkpoint is intact: continue with --resume.") from error
    finally:
        os.close(descriptor)
