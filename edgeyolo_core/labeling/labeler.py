"""The interface between `edgeyolo label` and a model that draws boxes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable, Protocol, Sequence

import numpy as np

from edgeyolo_core.structures.detections import Detections


@dataclass(frozen=True)
class FrameLabels:
    """The labels of one frame, in its pixels.

    Attributes:
        boxes: The objects.
        ignored: Low-confidence boxes, which become ignored regions: neither objects nor background.
        rejected: The best candidates that are neither. Only the contact sheet shows them, as possible misses.
    """

    boxes: Detections
    ignored: Detections | None = None
    rejected: Detections | None = None


@dataclass(frozen=True)
class LabelingResult:
    """The labels of all selected frames, and their provenance.

    Attributes:
        frames: One element for each image, in order, or no element if the images remain unlabeled.
        description: The provenance, such as "Model-labelled by best.onnx".
        parameters: JSON-serializable settings that determined the labels. The dataset stores them for each recording.
        class_captions: Text for a class's heading in the contact sheet, such as its prompt and threshold.
    """

    frames: Sequence[FrameLabels]
    description: str
    parameters: dict[str, Any] = field(default_factory=dict)
    class_captions: dict[str, str] = field(default_factory=dict)


class Labeler(Protocol):
    """Labels a set of frames at once, so that thresholds may depend on all of them."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes that it labels."""

    def label_frames(self, images: Iterable[np.ndarray]) -> LabelingResult:
        """Label the selected BGR `images`, which must be iterated once, to the end, and not modified.

        The iteration shows progress, and raises `KeyboardInterrupt` after a signal. After any exception, such as
        `UserError`, nothing is written.
        """
