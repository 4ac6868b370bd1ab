"""`edgeyolo survey`: map the objects in a recorded flight, without ROS."""

from __future__ import annotations

import argparse
import logging
import threading
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generator, Iterable, Iterator

import numpy as np
import yaml

from edgeyolo_core.common.atomic_write import create_directory_atomically, translate_write_errors
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.common.settings import BOOLEAN
from edgeyolo_core.common.text_io import escape_control_characters
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.survey.crops import write_crops
from edgeyolo_core.survey.csv_table import write_csv
from edgeyolo_core.survey.input_types import INPUT_TYPES, NO_TOPIC, get_topic_flag
from edgeyolo_core.survey.map_file import MapFile
from edgeyolo_core.survey.object_map import MapSettings
from edgeyolo_ros.common.params_file import get_ros_distro
from edgeyolo_ros.common.rcl_yaml import read_sections, select_parameters
from edgeyolo_ros.common.signals import set_event_on_signals
from edgeyolo_ros.verbs.flags import add_detector_flags, add_topic_flag, get_detector_settings

if TYPE_CHECKING:
    from edgeyolo_core.survey.bag_survey import BagSurvey

log = logging.getLogger(__name__)

_SETTING_KEYS = (*GroundSettings.get_field_names(), "max_objects", "rectified")
# As in config/drone_detector.yaml.
_FALLBACK_TILE = 640


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the bag, model, output, locator, topic and detector flags to `parser`."""
    parser.add_argument("bag", metavar="BAG", type=expand_user_path, help="A bag with images, camera info and poses.")
    parser.add_argument(
        "settings", metavar="KEY=VALUE", nargs="*", help="The locator's parameters, such as mount_pitch_deg=90."
    )
    parser.add_argument("--model", required=True, help="A model file or a model name.")
    parser.add_argument("--out", metavar="DIR", required=True, type=expand_user_path, help="A new directory.")
    parser.add_argument("--params", metavar="FILE", type=expand_user_path, help="The locator's ROS parameter file.")
    parser.add_argument(
        "--max-rate", metavar="HZ", type=float, default=5.0, help="Skip frames above this rate; default %(default)g."
    )
    add_detector_flags(parser, PostprocessSettings())
    parser.set_defaults(fallback_tile=_FALLBACK_TILE, setting_keys=_SETTING_KEYS)
    topics = parser.add_argument_group("topics, which by default are selected by type and name")
    add_topic_flag(topics)
    for name, input_type in INPUT_TYPES.items():
        type_names = " or ".join(message_type.rpartition("/")[2] for message_type in input_type.message_types)
        disabling_help = "" if input_type.is_required else f", or {NO_TOPIC}"
        topics.add_argument(get_topic_flag(name), metavar="TOPIC", help=f"The {type_names} topic{disabling_help}.")


def run_command(arguments: argparse.Namespace) -> int:
    """Survey the bag and write the output directory. Return 1 if an object is missing from the GeoJSON, otherwise 0.

    Raises:
        UserError: An argument is invalid, no frame can be located, or the bag fails before its end.
        KeyboardInterrupt: A signal stopped the survey, and nothing was written.
    """
    # These need the `survey` extra.
    from edgeyolo_core.streams.rosbag.image_source import open_bag_source
    from edgeyolo_core.streams.rosbag.reader import Bag
    from edgeyolo_core.survey.bag_inputs import format_tf_hint, iterate_input_messages, select_input_topics
    from edgeyolo_core.survey.bag_survey import BagSurvey, detect_in_frames, limit_frame_rate
    from edgeyolo_core.survey.flight_plot import write_flight_plot

    if not 0.1 <= arguments.max_rate <= 1000:
        raise UserError(f"--max-rate is {arguments.max_rate:g}, but must be from 0.1 to 1000.")
    parameters = _collect_parameters(arguments.params, arguments.settings)
    max_objects = MapSettings(max_objects=parameters.pop("max_objects", MapSettings.max_objects)).max_objects
    if not BOOLEAN.accepts(rectified := parameters.pop("rectified", False)):
        raise UserError(f"rectified is {rectified!r}, but must be {BOOLEAN.description}.")
    settings = GroundSettings(**{**parameters, "pose_source": "pose"})
    arguments.bag.stat()
    bag = Bag(arguments.bag)
    requested_topics = {name: getattr(arguments, f"{name}_topic") for name in INPUT_TYPES}
    topics = select_input_topics(bag, arguments.topic, requested_topics)
    if "gimbal" not in topics and "mount_pitch_deg" not in parameters:
        raise UserError(
            f"{bag.path} has no gimbal topic, so the camera's angle is unknown. Add mount_pitch_deg=90 for a camera "
            f"that points straight down, or its angle below the horizon.{format_tf_hint(bag)}"
        )
    log.info("Topics: %s", ", ".join(f"{name} {topic}" for name, topic in topics.items()))
    source = open_bag_source(arguments.bag, topics["image"])
    stop = threading.Event()
    bag_errors: list[UserError] = []
    with create_directory_atomically(arguments.out) as directory:
        with ExitStack() as stack:
            detector = stack.enter_context(Detector(arguments.model, stop=stop, **get_detector_settings(arguments)))
            stack.enter_context(set_event_on_signals(stop))
            messages = stack.enter_context(closing(_stop_at_error(iterate_input_messages(bag, topics), bag_errors)))
            frames = stack.enter_context(closing(_stop_at_error(source.iterate_frames(), bag_errors)))
            survey = BagSurvey(settings, topics, messages, max_objects, rectified)
            progress = stack.enter_context(ProgressBar(frames, unit=" frames", disable=None, leave=False))
            detected_frames = detect_in_frames(limit_frame_rate(progress, arguments.max_rate), detector, stop)
            for frame in stack.enter_context(closing(detected_frames)):
                survey.add_frame(frame)
        if stop.is_set():
            raise KeyboardInterrupt
        if not survey.camera_positions:
            causes = [*map(str, bag_errors), *(message for _, message in survey.location_failures.list_failures())]
            raise UserError(f"No frame of {bag.path} has a position. {causes[0] if causes else 'None is readable.'}")
        survey.object_map.end_tracklets()
        objects = survey.object_map.objects
        with translate_write_errors(arguments.out):
            directory.mkdir()
        with closing(_stop_at_error(source.iterate_frames(), bag_errors)) as frames:
            crop_paths = write_crops(directory, objects, frames)
        MapFile(directory / "objects.geojson").write_objects(objects, crop_paths)
        write_csv(directory / "objects.csv", objects, crop_paths)
        write_flight_plot(directory / "flight.png", objects, np.array(survey.camera_positions), _format_title(survey))
    is_complete = _report_result(survey, arguments.out)
    if bag_errors:
        raise bag_errors[0]
    return 0 if is_complete else 1


def _collect_parameters(params_path: Path | None, assignments: Iterable[str]) -> dict[str, Any]:
    """Return the `_SETTING_KEYS` that the parameter file sets for the locator, overridden by KEY=VALUE assignments."""
    parameters = _read_locator_parameters(params_path) if params_path else {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator or key not in _SETTING_KEYS:
            hint = format_suggestion(key, _SETTING_KEYS)
            raise UserError(f"{assignment!r} is not KEY=VALUE with a parameter of the locator's ground mode.{hint}")
        try:
            parameters[key] = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise UserError(f"{key} is {text!r}, but must be a number, a word or a list such as [a, b].") from error
    return parameters


def _read_locator_parameters(path: Path) -> dict[str, Any]:
    sections = read_sections(path)
    names = sorted({f"/{name.lstrip('/')}" for name in sections if name.endswith("locator") and "*" not in name})
    if len(names) > 1:
        raise UserError(f"{path} has sections for {' and '.join(names)}. Give a file with one locator.")
    parameters = select_parameters(sections, names[0] if names else "/locator", get_ros_distro())
    # The file may configure other nodes too, so only a likely misspelling is reported.
    for name in parameters.keys() - {*_SETTING_KEYS, *MapSettings.get_field_names()}:
        if hint := format_suggestion(name, _SETTING_KEYS):
            log.warning("%s: ignoring the parameter %r.%s", path, name, hint)
    if not (selected := {name: parameters[name] for name in _SETTING_KEYS if name in parameters}):
        raise UserError(f"{path} sets no parameter of the locator's ground mode. Put them under `/**` or `locator`.")
    return selected


def _stop_at_error(items: Iterator[Any], errors: list[UserError]) -> Generator[Any, None, None]:
    """Yield `items` until they raise a `UserError`, and append that to `errors`. A crash truncates its bag."""
    try:
        yield from items
    except UserError as error:
        errors.append(error)


def _format_title(survey: BagSurvey) -> str:
    title = f"{len(survey.object_map.objects)} objects, with their 95% error ellipses"
    if not survey.georeference:
        return title
    latitude, longitude, _ = survey.georeference.convert_to_geodetic(np.zeros((1, 3)))[0]
    return f"{title}. The origin is at latitude {latitude:.6f}, longitude {longitude:.6f}."


def _report_result(survey: BagSurvey, output_directory: Path) -> bool:
    """Log the failures, and print the object counts. Return whether the GeoJSON has every object."""
    for count, message in survey.location_failures.list_failures():
        log.warning("%d frame(s) have no positions: %s", count, message)
    for count, message in survey.georeference_failures.list_failures():
        log.warning("%d frame(s) have no geographic positions: %s", count, message)
    objects = survey.object_map.objects
    if local_count := np.count_nonzero(objects["geodetic_weight"] == 0):
        log.warning("%d object(s) have no geographic position, so objects.geojson omits them.", local_count)
    if survey.object_map.is_full:
        log.warning("The map is full, so later objects are missing. Increase max_objects.")
    class_counts = ", ".join(f"{count} {name}" for name, count in Counter(objects["class_name"]).most_common())
    print(escape_control_characters(f"{len(survey.camera_positions)} frames: {class_counts or 'no objects'}"))
    print(f"Wrote objects.geojson, objects.csv, flight.png and the crops to {output_directory}")
    return not (local_count or survey.object_map.is_full)
