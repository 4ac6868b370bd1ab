"""Class names for a model that is being exported."""

from __future__ import annotations

import logging
from pathlib import Path

from edgeyolo_core.common.errors import UserError

log = logging.getLogger(__name__)

_COCO_NAMES = (
    "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign, "
    "parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella, "
    "handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, "
    "surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, "
    "broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, "
    "laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, "
    "scissors, teddy bear, hair drier, toothbrush"
)
# In ascending order of category ID.
COCO_CLASSES = tuple(_COCO_NAMES.split(", "))


def require_class_names(names: tuple[str, ...] | None, class_count: int, source: Path) -> tuple[str, ...]:
    """Return `names`. Raise `UserError` unless there is one for each of the `class_count` classes of `source`."""
    if names is None or len(names) != class_count:
        problem = "does not name them" if names is None else f"{len(names)} names were found"
        raise UserError(
            f"{source} predicts {class_count} classes, but {problem}. "
            f"Give --classes FILE: {class_count} lines, a name on each."
        )
    return names


def resolve_class_names(names: tuple[str, ...] | None, class_count: int, source: Path) -> tuple[str, ...]:
    """Return COCO's class names if `names` is None and `class_count` is 80. Otherwise call `require_class_names`.

    `source` is the model path for the log and error messages.
    """
    if names is None and class_count == len(COCO_CLASSES):
        log.info("%s has 80 classes, which are given COCO's names. If they are others, use --classes.", source.name)
        return COCO_CLASSES
    return require_class_names(names, class_count, source)
