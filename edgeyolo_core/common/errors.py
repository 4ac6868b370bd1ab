"""Exceptions that are reported without a traceback, and suggestions for unknown names."""

from __future__ import annotations

import difflib
from typing import Iterable

_SIZE_SYNONYMS = "imgsz img_size image_size resolution"
# From each of our keys to the names that other detectors and trainers use for it.
_SYNONYMS = {
    "score_threshold": "conf confidence conf_thres conf_thresh conf_threshold confidence_threshold min_score threshold",
    "nms_iou": "iou iou_thres iou_thresh iou_threshold nms nms_thres nms_thresh nms_threshold",
    "agnostic_nms": "agnostic class_agnostic",
    "max_detections": "max_det max_dets max_boxes top_k topk",
    "classes": "class_names labels names",
    "model": "weights weight checkpoint ckpt model_file model_path",
    "backend": "device provider runtime",
    "precision": "half fp16 int8 dtype",
    "mixed_precision": "amp half fp16",
    "input_size": f"{_SIZE_SYNONYMS} size",
    "size": f"{_SIZE_SYNONYMS} input_size",
    "batch": "batch_size batchsize bs",
    "threads": "num_threads",
    "image_topic": "input_topic input_image_topic camera_topic",
    "max_rate_hz": "fps max_fps",
    "rate_hz": "fps frame_rate",
    "track": "tracking tracker use_tracking",
    "rate": "lr lr0 learning_rate base_lr",
    "final_rate": "lrf final_lr min_lr min_lr_ratio",
    "warm_up": "warmup warmup_epochs warmup_steps",
    "closing": "close_mosaic no_aug_epochs",
    "epochs": "max_epoch max_epochs num_epochs",
    "weight_decay": "wd decay",
    "clip": "clip_grad_norm grad_clip max_grad_norm",
    "accumulate": "accumulate_grad_batches grad_accum gradient_accumulation_steps",
    "workers": "num_workers data_num_workers",
    "evaluations": "eval_interval val_interval",
    "teacher": "distill distillation",
    "rotate": "degrees rotation",
    "flip": "fliplr hflip flip_prob",
    "hue": "hsv_h",
    "saturation": "hsv_s",
    "brightness": "hsv_v",
}


class UserError(Exception):
    """An error that the user can fix. The message names the input, its invalid value and the fix."""


class BadFrame(UserError):
    """One frame is invalid. Processing can continue with the next frame."""


class Cancelled(Exception):
    """A long operation was cancelled through its `stop` event."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the unknown `name`, or "" if none of `choices` matches."""
    choice = find_closest_choice(name, choices)
    return "" if choice is None else f" Did you mean {choice!r}?"


def find_closest_choice(name: str, choices: Iterable[str]) -> str | None:
    """Return the one of `choices` that the unknown `name` most likely means, or None.

    A common synonym (`lr` for `rate`) takes precedence over a similar spelling. Synonyms ignore case and treat hyphens
    as underscores, so `--conf` finds `--score-threshold`.
    """
    choices = list(choices)
    key = _normalize_key(name)
    matches = [choice for choice in choices if key in _SYNONYMS.get(_normalize_key(choice), "").split()]
    matches = matches or difflib.get_close_matches(name, choices, n=1)
    return matches[0] if matches else None


def _normalize_key(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()
