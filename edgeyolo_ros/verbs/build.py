"""`edgeyolo build`: build and cache the TensorRT engine that a detector node will use."""

from __future__ import annotations

import argparse
import logging

from edgeyolo_core.backends.tensorrt.engine_cache import clear_validation_failures
from edgeyolo_core.common.dependencies import is_installed
from edgeyolo_core.common.detector_settings import BackendSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.model_zoo.registry import STARTER
from edgeyolo_ros.common.camera_names import CameraNamespaceSettings
from edgeyolo_ros.common.params_file import read_engine_parameters
from edgeyolo_ros.verbs.flags import add_backend_flags, get_explicit_backend_settings, parse_size_flag

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model, camera size, parameter file and backend flags to `parser`."""
    parser.epilog = "MODEL and the options override the parameter file."
    parser.add_argument("model", metavar="MODEL", nargs="?", help=f"A model file or a model name; default {STARTER}.")
    parser.add_argument("--camera", metavar="WxH", help="The camera's frame size. Not needed if the input size is set.")
    parser.add_argument("--params", metavar="FILE", type=expand_user_path, help="The node's parameter file.")
    parser.add_argument("--node", metavar="NAME", help="The node's full name, if the file configures several nodes.")
    add_backend_flags(parser)


def run_command(arguments: argparse.Namespace) -> int:
    """Build the engines for the node's settings, and return 0. Raise `UserError` if they do not select TensorRT."""
    camera_wh = parse_size_flag("--camera", arguments.camera)
    if arguments.node and not arguments.params:
        raise UserError("--node selects a section of a parameter file. Give the file with --params.")
    file_settings = read_engine_parameters(arguments.params, arguments.node) if arguments.params else {}
    flag_settings = get_explicit_backend_settings(arguments)
    if arguments.model:
        flag_settings["model"] = arguments.model
    overridden_names = [name for name, value in flag_settings.items() if file_settings.get(name) != value]
    if arguments.params and overridden_names:
        log.warning("The node uses this engine only if it is given the same %s too.", " and ".join(overridden_names))
    settings = {**file_settings, **flag_settings}
    model = settings.pop("model", STARTER)
    cameras = CameraNamespaceSettings(settings.pop("cameras", ()))
    backend_settings = BackendSettings(**settings)
    if (backend := backend_settings.backend) not in ("auto", "tensorrt"):
        raise UserError(f"backend is {backend}, which runs the model file itself. Only TensorRT needs an engine.")
    if not is_installed("tensorrt"):
        raise UserError("TensorRT is not installed, and only it needs an engine. Run this on the robot.")

    clear_validation_failures()
    with Detector(model, camera_count=len(cameras.namespaces), **{**settings, "backend": "tensorrt"}) as detector:
        detector.warm_up([camera_wh] if camera_wh else [])
        if not (input_wh := detector.backend.input_wh):
            raise UserError(
                "The engine's input size depends on the camera's frame size. Give that with --camera, such as 1280x720."
            )
    if (batch_size := detector.batcher.batch_size) > 1 and not detector.model.fixed_batch:
        log.info("One engine is for single images, and one for batches of %d.", batch_size)
    print(f"The engine for {detector.model.path.name} at {input_wh[0]}x{input_wh[1]} is in the cache.")
    return 0
