"""The command-line entry point: `edgeyolo VERB`, or `ros2 run edgeyolo_ros VERB`."""

from __future__ import annotations

import argparse
import io
import logging
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn, Sequence

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.dependencies import EXTRAS, format_install_hint
from edgeyolo_core.common.errors import Cancelled, UserError, format_suggestion
from edgeyolo_ros.nodes.registry import NODES, import_node_module
from edgeyolo_ros.system.install_hints import get_install_hint
from edgeyolo_ros.system.jetson import BoardInfo
from edgeyolo_ros.verbs.unknown_flags import parse_arguments

if TYPE_CHECKING:
    # A verb's module is imported only when it runs. This declares those imports to import-linter.
    from edgeyolo_ros.verbs import (  # noqa: F401
        bench,
        build,
        dataset,
        demo,
        detect,
        doctor,
        eval,
        export,
        label,
        models,
        search,
        survey,
        train,
        tune,
    )

VERBS = {
    "demo": "Run a camera node, the detector node and a subscriber, and save the annotated output.",
    "detect": "Detect objects in an image, directory, video, bag, camera or stream.",
    "survey": "Map the objects in a recorded flight, as GeoJSON, a table, crops and a plot.",
    "label": "Select diverse frames from a bag or video, and auto-label them with a model.",
    "dataset": "Validate and summarize a dataset.",
    "train": "Train a model on a dataset, and export it for the node.",
    "search": "Search for training hyperparameters, by evolving them over many short runs.",
    "eval": "Evaluate a model on a dataset, with the COCO metrics (mAP).",
    "export": "Convert a checkpoint, a model name or another project's model to a model file, or quantize one.",
    "tune": "Find the settings with the best mAP at a required frame rate, and write the node's parameter file.",
    "build": "Build and validate the TensorRT engine that a node will use.",
    "models": "List the pretrained models, and the networks that can be trained.",
    "bench": "Benchmark models, or compare the detector node with other implementations.",
    "doctor": "Check the installed libraries and the hardware, and run one detection.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the verb or node that `argv` names, and return the exit status. `argv` defaults to `sys.argv[1:]`.

    The status is 1 for a user error, 130 for an interrupt and 141 for a closed standard output. argparse exits with
    status 2 on a usage error.
    """
    verb, *verb_argv = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in ("-h", "--help"):
        verb_help = "".join(f"\n  {name:<10}{description}" for name, description in {**VERBS, **NODES}.items())
        print(f"usage: edgeyolo VERB [--help] ...\n{verb_help}")
        return 0
    try:
        return _run_verb(verb, verb_argv)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Without this redirection, the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KeyboardInterrupt, Cancelled):
        return 130
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if not (hint := _find_install_hint(verb, module)):
            raise
        message = f"{module} is not installed. {hint}"
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except UserError as error:
        message = str(error)
    print(_redact_arguments(f"edgeyolo {verb}: {message}", [verb, *verb_argv]), file=sys.stderr)
    return 1


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_credentials(message))


def _redact_arguments(message: str, argv: Sequence[str]) -> str:
    """Remove the credentials of `argv` from `message`, which quotes a URL that was given as a model or an output."""
    for argument in argv:
        redacted = redact_credentials(argument)
        if redacted != argument:
            for format_argument in (str, repr, os.path.normpath):
                message = message.replace(format_argument(argument), format_argument(redacted))
    return message


def _find_install_hint(verb: str, module: str) -> str:
    # For a verb with its own extra, suggest all of it. For other verbs, suggest the smallest extra with the module.
    own_extras = {"train": ["train"], "search": ["train"], "survey": ["survey"]}.get(verb, [])
    for extra in (*own_extras, *(extra for extra in EXTRAS if extra != "survey")):
        if module in EXTRAS[extra]:
            return format_install_hint(extra)
    return get_install_hint(module, BoardInfo.from_system())


def _run_verb(verb: str, argv: list[str]) -> int:
    if verb in NODES:
        from edgeyolo_ros.nodes.common.runner import run_node

        return run_node(verb, NODES[verb], argv, import_node_module)
    if verb not in VERBS:
        raise UserError(f"Unknown verb.{format_suggestion(verb, [*VERBS, *NODES])} See `edgeyolo --help`.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class or file name must not raise an error on a terminal that cannot encode it.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    for package in ("edgeyolo_core", "edgeyolo_ros"):
        logging.getLogger(package).setLevel(logging.INFO)
    module = import_module(f"edgeyolo_ros.verbs.{verb}")
    parser = _ArgumentParser(prog=f"edgeyolo {verb}", description=VERBS[verb])
    module.add_arguments(parser)
    return module.run_command(parse_arguments(parser, argv))
