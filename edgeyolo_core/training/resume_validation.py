"""Validation of the training state in `last.pt` before a run resumes."""

from __future__ import annotations

import reprlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.training.losses.detection_losses import TERMS
from edgeyolo_core.training.progress import Progress
from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.run_logger import COLUMNS

_REQUIRED_TYPES = {"recipe": dict, "data_fingerprint": str, "is_pretrained": bool, "progress": dict, "learner": dict}


def validate_resume_state(state: dict[str, Any], path: Path) -> None:
    """Raise `UserError` if `state`, the `training` entry of the checkpoint at `path`, is malformed.

    `TrainingState.load_state_dict` validates the content of `state["learner"]`.
    """
    try:
        for key, required_type in _REQUIRED_TYPES.items():
            if not isinstance(state.get(key), required_type):
                raise TypeError(f"{key} is {reprlib.repr(state.get(key))}")
        Recipe(**state["recipe"])
        _validate_progress(Progress(**state["progress"]))
    except (TypeError, ValueError, OverflowError, UserError) as error:
        raise UserError(
            f"{path} is corrupt or from a newer version ({str(error)[:200]}). Fine-tune it with --model {path}."
        ) from error


def _validate_progress(progress: Progress) -> None:
    loss_sums = progress.loss_sums
    if not (isinstance(loss_sums, list) and len(loss_sums) == len(TERMS) and all(map(_is_valid_metric, loss_sums))):
        raise ValueError(f"loss_sums is not a list of {len(TERMS)} finite numbers")
    if not (isinstance(progress.history, list) and all(map(_is_valid_history_row, progress.history))):
        raise ValueError("history is not a list of epoch metrics")
    for key, default in asdict(Progress()).items():
        value = getattr(progress, key)
        if not isinstance(default, list) and not (type(value) in (int, type(default)) and 0 <= value < 2**53):
            raise ValueError(f"{key} is {reprlib.repr(value)}")
    if progress.scored_at and not progress.history:
        raise ValueError("history is empty")


def _is_valid_history_row(row: Any) -> bool:
    if not isinstance(row, dict) or row.keys() != set(COLUMNS):
        return False
    return all(
        _is_valid_metric(value) or (value is None and key not in ("epoch", "step")) for key, value in row.items()
    )


def _is_valid_metric(value: Any) -> bool:
    return isinstance(value, (int, float)) and abs(value) < 1e38
