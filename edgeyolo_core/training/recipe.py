"""The training recipe: every hyperparameter's default, description and valid range, and the recipe file format."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Iterable

import yaml

from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.common.detector_settings import MODEL_TILE, TILE_SIZE_OR_MODEL
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.settings import (
    BOOLEAN,
    DEFAULT_STRIDE,
    NAME_LIST,
    SIZE_OR_AUTO,
    STRING,
    check_stride,
    define_setting,
    parse_size,
    require_choice,
    require_integer,
    require_number,
)
from edgeyolo_core.common.yaml_io import parse_yaml, read_yaml
from edgeyolo_core.models.variant import Variant
from edgeyolo_core.training.data.augmentation import AugmentationSettings
from edgeyolo_core.training.losses.settings import LossSettings

_FRACTION = require_number(0, 1)
_BOOLEAN_LITERALS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# In a smaller window, border effects dominate the coarse feature maps, and the model generalizes badly to full images.
_MIN_WINDOW_PIXELS = 256
HARDWARE_KEYS = ("device", "mixed_precision", "threads", "workers", "cache_mb")
KEYS_MUTABLE_ON_RESUME = ("epochs", "minutes", "evaluations", *HARDWARE_KEYS)
# The behavior of the first release, for a stored run or search that does not record these keys.
ORIGINAL_DEFAULTS: dict[str, Any] = {
    "late": 0.1,
    "frozen_statistics": 0.0,
    "pretrained_box_weight": 1.0,
    "optimizer": "adamw",
    "rate": 0.002,
    "schedule": "cosine",
    "final_rate": 0.05,
    "pretrained_rate": 0.2,
    "mosaic": 0.5,
    "scale_min": 0.5,
    "scale_max": 1.3,
    "translate": 0.15,
    "saturation": 0.5,
    "brightness": 0.4,
}


@dataclass(frozen=True)
class Recipe(AugmentationSettings, LossSettings, Variant):
    """All settings of a training run. The field names are the recipe keys, and `last.pt` stores them.

    Raises:
        UserError: A value is out of range or contradicts another.
    """

    model: str = define_setting(
        "starter", STRING, "A model name, checkpoint or YOLOX model file to fine-tune, or an untrained network."
    )
    imagenet: bool = define_setting(
        False, BOOLEAN, "Initialize the backbone of an untrained edgeyolo-nano with downloaded ImageNet weights."
    )
    freeze: str = define_setting(
        "auto",
        require_choice("auto", "none", "stem", "backbone"),
        "The layers to freeze; auto is the stem of a pretrained network.",
    )
    teacher: str = define_setting(
        "", STRING, "The teacher for knowledge distillation: a checkpoint, model file or model name."
    )
    teacher_features: float = define_setting(
        8.0, require_number(0, 1000), "The weight of the feature distillation loss."
    )
    classes: tuple[str, ...] = define_setting((), NAME_LIST, "The classes to train on; empty selects all of them.")
    class_map: tuple[str, ...] = define_setting((), NAME_LIST, "OLD=NEW pairs that rename and merge classes first.")
    size: str = define_setting(
        "auto", SIZE_OR_AUTO, "The input image size for training and inference; auto is the model's default."
    )
    tile: int = define_setting(
        MODEL_TILE, TILE_SIZE_OR_MODEL, "Train for tiles of this many image pixels; 0 disables, and -1 is the model's."
    )
    window: float = define_setting(
        0.6, require_number(0.1, 1), "The crop size of an augmented sample, as a fraction of each side of size."
    )
    multi_scale: int = define_setting(
        0, require_integer(0, 32), "Vary the input size of each batch by up to this many steps of 32 pixels."
    )
    random_shapes: float = define_setting(
        1.0, require_number(1, 2), "Every 10 steps, multiply or divide the input size by up to this factor."
    )

    epochs: int = define_setting(60, require_integer(1, 100_000), "The number of passes over the training images.")
    minutes: float = define_setting(
        0.0, require_number(0, 1e6), "A time budget for the entire schedule, which replaces epochs; 0 disables."
    )
    warm_up: float = define_setting(0.04, _FRACTION, "The fraction of the run for learning rate warm-up.")
    late: float = define_setting(0.0, _FRACTION, "The fraction of the run in stage 2, which uses late_score_loss.")
    closing: float = define_setting(
        0.2, _FRACTION, "The fraction of the run in stage 3, on uncropped images without mosaic."
    )
    frozen_statistics: float = define_setting(
        0.1, _FRACTION, "The last fraction of the run, in which batch norms use fixed statistics, as in inference."
    )

    pretrained_box_weight: float = define_setting(
        4.0, require_number(0, 10), "A multiplier of box_weight for a pretrained network with the per_cell loss."
    )
    fit_anchors: bool = define_setting(False, BOOLEAN, "Fit the anchors to the dataset's box sizes with k-means.")
    drop_block: float = define_setting(
        0.0, require_number(0, 0.9), "The fraction of the backbone's feature maps that DropBlock zeroes."
    )
    cmbn: bool = define_setting(
        False, BOOLEAN, "Pool batch normalization statistics across the micro-batches of accumulate (CmBN)."
    )
    adversarial: float = define_setting(0.0, _FRACTION, "The probability of self-adversarial training on a batch.")
    adversarial_levels: float = define_setting(
        4.0, require_number(0, 255), "The magnitude of the adversarial perturbation, in 8-bit intensity levels."
    )

    batch: int = define_setting(
        8, require_integer(1, 65_536), "The batch size: images per optimizer step, summed over all processes."
    )
    accumulate: int = define_setting(
        1, require_integer(1, 1024), "Gradient accumulation: micro-batches per step and process, to save memory."
    )
    optimizer: str = define_setting(
        "auto",
        require_choice("auto", "muon", "adamw", "sgd"),
        "muon, adamw or sgd; auto is muon for a pretrained network, otherwise adamw.",
    )
    rate: float = define_setting(0.003, require_number(1e-9, 10), "The peak learning rate.")
    schedule: str = define_setting(
        "linear",
        require_choice("linear", "cosine"),
        "The learning rate decay: linear to the end, or cosine to stage 3.",
    )
    final_rate: float = define_setting(0.01, _FRACTION, "The learning rate after its decay, as a fraction of the peak.")
    pretrained_rate: float = define_setting(0.4, _FRACTION, "The learning rate multiplier for a pretrained backbone.")
    momentum: float = define_setting(
        0.9, require_number(0.01, 0.999), "The momentum of Muon and SGD, and beta1 of AdamW."
    )
    weight_decay: float = define_setting(
        0.05, require_number(0, 10), "The weight decay of convolution kernels. Use about 0.0005 with SGD."
    )
    clip: float = define_setting(35.0, require_number(0, 1e9), "The maximum gradient norm; 0 disables clipping.")
    ema_decay: float = define_setting(
        0.99,
        require_number(0, 0.999999),
        "The decay of the weights' exponential moving average (EMA), which is exported.",
    )
    ema_ramp: int = define_setting(
        50, require_integer(1, 10**7), "The time constant of the EMA decay's warm-up, in steps."
    )

    evaluations: int = define_setting(
        5, require_integer(1, 100_000), "The number of evaluations on the val split, at most one per epoch."
    )
    max_detections: int = define_setting(
        100, require_integer(1, 100_000), "The maximum number of detections per image that count toward mAP."
    )
    seed: int = define_setting(
        0, require_integer(0, 2**31), "The random seed for initial weights, image order and augmentation."
    )
    device: str = define_setting(
        "auto", require_choice("auto", "cpu", "cuda"), "The training device; auto is cuda if available, otherwise cpu."
    )
    mixed_precision: bool = define_setting(
        True, BOOLEAN, "Use bfloat16 on a GPU or CPU that has it, and FP16 on other GPUs."
    )
    threads: int = define_setting(0, require_integer(0, 1024), "CPU threads per training process; 0 is automatic.")
    workers: int = define_setting(
        -1, require_integer(-1, 256), "Data loader worker processes; -1 is none on a CPU and up to 12 on CUDA."
    )
    cache_mb: int = define_setting(
        2000, require_integer(0, 10**7), "The size of the decoded image cache per training process, in MB."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if size_wh := parse_size(self.size):
            check_stride(size_wh, DEFAULT_STRIDE)
        if self.scale_min > self.scale_max:
            raise UserError(f"scale_min={self.scale_min:g} must not exceed scale_max={self.scale_max:g}.")
        if self.late + self.closing > 1:
            raise UserError(f"The sum of late={self.late:g} and closing={self.closing:g} must not exceed 1.")
        if self.cmbn and self.accumulate == 1:
            raise UserError("cmbn=true needs several micro-batches, but accumulate=1. Set accumulate=2 or more.")
        self.check_batch_size(world_size=1)

    def check_batch_size(self, world_size: int) -> None:
        """Raise `UserError` unless `batch` divides evenly into `accumulate` micro-batches on `world_size` processes."""
        if self.batch % (world_size * self.accumulate):
            raise UserError(
                f"batch={self.batch} must be divisible by world size {world_size} x accumulate={self.accumulate}."
            )

    def compute_window_wh(self, size_wh: tuple[int, int], stride: int = DEFAULT_STRIDE) -> tuple[int, int]:
        """Return the size in pixels of an augmented sample: `window` times `size_wh`, rounded to `stride`."""
        width, height = (
            max(2 * stride, min(side, _MIN_WINDOW_PIXELS), round(side * self.window / stride) * stride)
            for side in size_wh
        )
        return width, height


def read_recipe_overrides(path: Path | None, assignments: Iterable[str] = ()) -> dict[str, Any]:
    """Return the keyword arguments of `Recipe` that a recipe file and command-line assignments set.

    Args:
        path: A YAML recipe, or None.
        assignments: KEY=VALUE arguments, which take precedence over the file.

    Raises:
        UserError: A key is unknown or a value is invalid. Combinations of values are left for `Recipe` to validate.
    """
    overrides = _parse_values(read_yaml(path), error_prefix=f"{path}: ") if path else {}
    raw_values: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise UserError(f"{assignment!r} is not KEY=VALUE. Write it without spaces, such as epochs=100.")
        raw_values[key] = parse_yaml(text, assignment) if text.startswith("[") else text
    overrides.update(_parse_values(raw_values, error_prefix=""))
    # `epochs` on the command line replaces a time budget from the recipe file or the checkpoint.
    if "epochs" in raw_values and "minutes" not in raw_values:
        overrides["minutes"] = 0.0
    return overrides


def write_recipe(path: Path, recipe: Recipe) -> None:
    """Write every key of `recipe` to `path` atomically, as YAML that `read_recipe_overrides` accepts."""
    values = {**asdict(recipe), "classes": list(recipe.classes), "class_map": list(recipe.class_map)}
    write_atomically(path, yaml.safe_dump(values, sort_keys=False, allow_unicode=True).encode())


def _parse_values(raw_values: dict[str, Any], error_prefix: str) -> dict[str, Any]:
    recipe_fields = {field.name: field for field in fields(Recipe)}
    values = {}
    for key, raw_value in raw_values.items():
        if key not in recipe_fields:
            raise UserError(
                f"{error_prefix}There is no setting {key!r}.{format_suggestion(key, recipe_fields)} "
                "`train --help` lists all settings."
            )
        field = recipe_fields[key]
        rule = field.metadata["rule"]
        is_string = isinstance(raw_value, str)
        is_string_list = isinstance(raw_value, list) and all(isinstance(item, str) for item in raw_value)
        value = _parse_string(raw_value.strip(), field.default) if is_string else raw_value
        if not (is_string or is_string_list) or not rule.accepts(value):
            raise UserError(f"{error_prefix}{key} is {raw_value!r}, but must be {rule.description}.")
        values[key] = rule.normalize(value)
    return values


def _parse_string(text: str, default: Any) -> Any:
    """Convert `text` according to the type of `default`, or return it unchanged if that fails."""
    if isinstance(default, bool):
        return _BOOLEAN_LITERALS.get(text.lower(), text)
    if isinstance(default, tuple):
        return [name.strip() for name in text.split(",")]
    if isinstance(default, (int, float)):
        with suppress(ValueError):
            return float(text)
    return text
