"""`edgeyolo label`: select diverse frames from recordings, and auto-label them as a COCO dataset."""

from __future__ import annotations

import argparse
import logging
import re
import shlex
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from typing import Sequence

from edgeyolo_core.common.atomic_write import create_directory_atomically
from edgeyolo_core.common.detector_settings import BackendSettings, PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.datasets.formats.coco import find_annotation_files
from edgeyolo_core.datasets.frame_names import CONTACT_SHEET_NAME
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.masking.mask import load_mask
from edgeyolo_core.labeling.existing_dataset import DatasetLayout, open_existing_dataset
from edgeyolo_core.labeling.frame_selection import MAX_FRAMES
from edgeyolo_core.labeling.labeler import Labeler, LabelingResult
from edgeyolo_core.labeling.model_labeler import ModelLabeler
from edgeyolo_core.labeling.recordings import Recording, SelectedFrame, open_recordings
from edgeyolo_core.labeling.run import FrameExtractor, label_recordings
from edgeyolo_core.labeling.zero_shot.model_source import is_zero_shot_model
from edgeyolo_core.labeling.zero_shot.prompt_labeler import PromptLabeler
from edgeyolo_core.labeling.zero_shot.prompts import PROMPT_EXAMPLE, parse_prompts
from edgeyolo_core.model_file.class_name_files import validate_class_names
from edgeyolo_ros.common.signals import set_event_on_signals
from edgeyolo_ros.verbs.flags import (
    add_detector_flags,
    add_topic_flag,
    create_settings,
    get_detector_settings,
    get_flag_name,
)

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model, source, output, frame count and detector flags to `parser`."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="A model file or name; a zero-shot detector such as owlvit, with --prompt; or none to extract frames.",
    )
    parser.add_argument(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help="Bags, videos, directories of images, or live sources, which are read until Ctrl-C.",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        required=True,
        type=expand_user_path,
        help="The dataset's directory, which must be new unless --append is given.",
    )
    parser.add_argument(
        "--append", action="store_true", help="Add frames to the dataset in DIR, without changing its labels."
    )
    parser.add_argument(
        "--frames",
        metavar="N",
        type=int,
        default=200,
        help="The maximum number of frames to select from all sources together; default %(default)s.",
    )
    parser.add_argument(
        "--background", action="store_true", help="With MODEL none, declare that no frame shows an object."
    )
    parser.add_argument(
        "--prompt",
        metavar="CLASS=TEXT",
        action="append",
        help="A class and its description in English, for a zero-shot detector. Give it once for each class.",
    )
    add_topic_flag(parser)
    add_detector_flags(parser, PostprocessSettings())


def run_command(arguments: argparse.Namespace) -> int:
    """Write the selected frames and their predicted labels.

    Return 1 if a frame was unreadable, otherwise 0. Raise `UserError` if `arguments` are invalid or a source has no
    readable frame.
    """
    if not 1 <= arguments.frames <= MAX_FRAMES:
        raise UserError(f"--frames is {arguments.frames}, but must be from 1 to {MAX_FRAMES}.")
    if arguments.background and arguments.model != "none":
        raise UserError(f"--background draws no boxes, so MODEL must be none, not {arguments.model}.")
    recordings = open_recordings(arguments.sources, arguments.topic)
    stop = threading.Event()
    try:
        with ExitStack() as stack:
            layout = _open_dataset(arguments, stack)
            labeler = _open_labeler(arguments, layout.classes, stack, stop)
            stack.enter_context(set_event_on_signals(stop))
            frames, result = label_recordings(recordings, labeler, layout, arguments.frames, stop)
    except KeyboardInterrupt:
        log.warning("Interrupted. No frame was added to %s.", arguments.out)
        raise
    _print_summary(arguments, recordings, frames, result)
    return 1 if any(recording.unreadable_count for recording in recordings) else 0


def _open_dataset(arguments: argparse.Namespace, stack: ExitStack) -> DatasetLayout:
    if arguments.append:
        return stack.enter_context(open_existing_dataset(arguments.out))
    if find_annotation_files(arguments.out):
        raise UserError(f"{arguments.out} exists already. Add to it with --append, or give a new directory.")
    return DatasetLayout.create_default(stack.enter_context(create_directory_atomically(arguments.out)))


def _open_labeler(
    arguments: argparse.Namespace, dataset_classes: tuple[str, ...], stack: ExitStack, stop: threading.Event
) -> Labeler:
    if arguments.prompt or is_zero_shot_model(arguments.model):
        return _open_prompt_labeler(arguments)
    if arguments.model == "none":
        classes = tuple(dict.fromkeys(validate_class_names(arguments.classes, "--classes"))) or dataset_classes
        if not classes:
            raise UserError("`label none` needs the dataset's class names. Add them, as in --classes cone cube.")
        if len(arguments.classes) == 1 and re.search(r",\S", classes[0]):
            raise UserError(f"--classes is {classes[0]!r}. Separate the names with spaces, as in --classes cone cube.")
        return FrameExtractor(classes, arguments.background)
    detector = stack.enter_context(Detector(arguments.model, stop=stop, **get_detector_settings(arguments)))
    detector.warm_up()
    return ModelLabeler(detector, dataset_classes)


def _open_prompt_labeler(arguments: argparse.Namespace) -> PromptLabeler:
    if not is_zero_shot_model(arguments.model):
        raise UserError(
            f"--prompt needs a zero-shot detector, but MODEL is {arguments.model}. Use owlvit, a Hugging Face name "
            "such as google/owlvit-base-patch32, or a directory with config.json."
        )
    if not arguments.prompt:
        raise UserError(
            f"{arguments.model} is not a model file. If it is a zero-shot detector, describe each class, as in "
            f"{PROMPT_EXAMPLE}."
        )
    prompts = parse_prompts(arguments.prompt)
    defaults = {**asdict(PostprocessSettings()), **asdict(BackendSettings())}
    for name, value in get_detector_settings(arguments).items():
        if name not in ("class_thresholds", "nms_iou", "mask", "threads") and value != defaults[name]:
            raise UserError(
                f"{get_flag_name(name)} does not apply to --prompt. The model flags that do are --class-thresholds, "
                "--nms-iou, --mask and --threads."
            )
    threads = create_settings(BackendSettings, arguments).threads
    settings = create_settings(PostprocessSettings, arguments)
    return PromptLabeler(arguments.model, prompts, settings, threads, load_mask(arguments.mask))


def _print_summary(
    arguments: argparse.Namespace,
    recordings: Sequence[Recording],
    frames: Sequence[SelectedFrame],
    result: LabelingResult | None,
) -> None:
    frame_count = sum(recording.frame_count for recording in recordings)
    if result is None:
        print(f"Added no frames: all {frame_count} are near-duplicates of images in {arguments.out}.")
        return
    class_counts = Counter(name for labels in result.frames for name in labels.boxes.names)
    box_counts = ", ".join(f"{count} {name}" for name, count in class_counts.most_common()) or "no boxes"
    if ignored_count := sum(len(labels.ignored or ()) for labels in result.frames):
        box_counts += f", and {ignored_count} doubtful boxes as ignored regions"
    print(f"{'Added' if arguments.append else 'Selected'} {len(frames)} of {frame_count} frames, with {box_counts}.")
    if len(recordings) > 1:
        selected_counts = Counter(frame.recording for frame in frames)
        for recording in recordings:
            print(f"  {recording.source_name}: {selected_counts[recording]} of {recording.frame_count}")
    if len(frames) < min(arguments.frames, frame_count - sum(recording.unreadable_count for recording in recordings)):
        print(f"The other frames are near-duplicates of these{' or of existing images' if arguments.append else ''}.")
    train_command = f"edgeyolo train --data {shlex.quote(str(arguments.out))} --out run"
    if arguments.background:
        print("They are used as background images.")
    elif arguments.model == "none":
        print(f"They are not used until they are labeled. Draw boxes in CVAT or Label Studio, then: {train_command}")
    else:
        print(f"The boxes are model predictions: see {arguments.out / CONTACT_SHEET_NAME}.")
        print(f"Correct them, then: {train_command}")
