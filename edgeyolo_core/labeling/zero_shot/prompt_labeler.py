"""The `Labeler` of `label --prompt`."""

from __future__ import annotations

import logging
import shlex
from typing import Iterable, Mapping

import numpy as np

from edgeyolo_core.common.dependencies import EXTRAS, format_install_hint, is_installed
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.inference.masking.mask import Mask
from edgeyolo_core.labeling.labeler import LabelingResult
from edgeyolo_core.labeling.zero_shot.calibration import ClassCalibration, label_candidates
from edgeyolo_core.labeling.zero_shot.candidates import select_candidates
from edgeyolo_core.labeling.zero_shot.model_source import resolve_model_directory

log = logging.getLogger(__name__)


class PromptLabeler:
    """A `Labeler` that runs a zero-shot detector.

    Args:
        model: A name or directory that `is_zero_shot_model` accepts.
        prompts: The text of each class.
        settings: Only `class_thresholds` and `nms_iou` apply.
        threads: torch's thread count, or 0 for its default.
        mask: The regions in which boxes are discarded.

    Raises:
        UserError: The `prompts` extra is missing, the model cannot be loaded, or an argument is invalid.
    """

    def __init__(
        self,
        model: str,
        prompts: Mapping[str, str],
        settings: PostprocessSettings,
        threads: int = 0,
        mask: Mask | None = None,
    ) -> None:
        self._mask = mask
        self.classes = tuple(prompts)
        self._prompts = prompts
        self._settings = settings
        for name, _ in settings.class_thresholds:
            if name not in prompts:
                raise UserError(
                    f"--class-thresholds has {name!r}, which has no --prompt.{format_suggestion(name, prompts)}"
                )
        if not all(map(is_installed, EXTRAS["prompts"])):
            raise UserError(f"--prompt needs torch and transformers. {format_install_hint('prompts')}")
        directory, self._provenance = resolve_model_directory(model)
        # After the checks above, since the import takes seconds.
        from edgeyolo_core.labeling.zero_shot.networks import load_network

        self._network = load_network(directory, prompts, threads)

    def label_frames(self, images: Iterable[np.ndarray]) -> LabelingResult:
        """Return the labels of `images`. Warn of a prompt that finds nothing, and raise `UserError` if all do."""
        frames = []
        for image in images:
            size_wh = image.shape[1], image.shape[0]
            mask = self._mask.scale_to_frame(size_wh) if self._mask else None
            frames.append(select_candidates(*self._network.predict_boxes(image), size_wh, self._settings.nms_iou, mask))
        labels, calibration_list = label_candidates(frames, self.classes, dict(self._settings.class_thresholds))
        calibrations = dict(zip(self.classes, calibration_list))
        found_names = {name for frame_labels in labels for name in frame_labels.boxes.names}
        messages = [
            self._format_not_found_message(name, calibration, len(frames))
            for name, calibration in calibrations.items()
            if name not in found_names
        ]
        if not found_names:
            raise UserError(" ".join([*messages, "Nothing was written."]))
        for message in messages:
            log.warning("%s", message)
        thresholds = {name: float(f"{item.threshold:.3g}") for name, item in calibrations.items() if item.is_found}
        captions = {
            name: f'"{text}", ' + (f"threshold {thresholds[name]}" if name in thresholds else "found nothing")
            for name, text in self._prompts.items()
        }
        description = f"Model-labelled by {self._provenance['model']}"
        parameters = {**self._provenance, "prompts": dict(self._prompts), "class_thresholds": thresholds}
        return LabelingResult(labels, description, parameters, captions)

    def _format_not_found_message(self, name: str, calibration: ClassCalibration, frame_count: int) -> str:
        message = f"The prompt {self._prompts[name]!r} found nothing in {frame_count} frames, so {name!r} has no boxes."
        if calibration.is_found:
            return f"{message} Lower its threshold, {calibration.threshold:.3g}, with --class-thresholds."
        setting = shlex.quote(f"{name}={max(calibration.exemplar_score / 2, 0.002):.2g}")
        return (
            f"{message} If the object is there, describe its color and shape, or accept weak matches with "
            f"--class-thresholds {setting}."
        )
