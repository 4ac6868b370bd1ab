"""The commands that interruptions.py runs, on the small test models and data, and the digests of their outputs."""

import csv
import hashlib
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

from edgeyolo_core import UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_core.models.checkpoints.native import load_checkpoint
from edgeyolo_ros.cli import main
from fixtures.bags import write_camera_bag
from fixtures.datasets import write_shapes_dataset
from fixtures.paths import FAKES_DIRECTORY, ROOT
from fixtures.spot_model import CLASSES, RED, create_spot_image, write_spot_yolox
from fixtures.tensorboard_events import read_scalars

CHECKPOINT_PATH = STARTER_FILE.with_suffix(".pt")
# The digest of a file that cannot be read.
CORRUPT = "corrupt"


@dataclass(frozen=True)
class Command:
    setup_arguments: list
    """The command that writes the previous output, which an interruption must not destroy."""
    arguments: list
    resume_path: str = ""
    """If this path exists, a retry adds --resume."""

    @property
    def is_resumable(self):
        return bool(self.resume_path)

    def get_retry_arguments(self, root):
        if self.is_resumable and (root / self.resume_path).exists():
            return [*self.arguments, "--resume"]
        return self.arguments


def prepare_commands(root):
    """Write the input models, bags and datasets under `root`, and return the commands by name."""
    output = root / "out"
    spot_model = root / "spot.onnx"
    shapes = write_shapes_dataset(root / "shapes", train=4, val=2)
    convert_model(write_spot_yolox(root / "source.onnx"), spot_model, "yolox", CLASSES)
    noise_frames = np.random.default_rng(0).integers(0, 40, (12, 96, 640, 3), np.uint8)
    frames = [
        np.maximum(create_spot_image((640, 96), [(10 + 5 * index, 5, RED)]), noise)
        for index, noise in enumerate(noise_frames)
    ]
    sqlite_bag = write_camera_bag(root / "sqlite3", frames, "sqlite3")
    mcap_bag = write_camera_bag(root / "mcap", frames, "mcap")
    cpu_options = ["--backend", "onnxruntime", "--threads", "1"]
    label = ["label", spot_model, mcap_bag, *cpu_options, "--out"]
    main([*map(str, label), str(root / "spots")])

    training_options = ["--data", shapes, "size=64x64", "batch=4", "device=cpu", "evaluations=3"]
    train = ["train", "--out", output / "run", *training_options]
    search = ["search", "--out", output / "s", *training_options, "epochs=1", "mosaic=0..1", "--trials", 2]
    export = ["export", "-o", output / "m.onnx"]
    export_spot = [*export, spot_model]
    int8_options = ["--precision", "int8", "--data", root / "spots", "--max-ap-loss", 50]
    coco = ["dataset", "--coco", output / "all.json"]

    def create_detect_command(bag, output_name):
        arguments = ["detect", spot_model, bag, *cpu_options]
        arguments += ["--json", output / "detections.jsonl", "--out", output / output_name]
        is_video = "." in output_name
        bag_options = ["--out-bag", output / "bag"] if is_video else []
        return Command([*arguments, "--classes", "blue"], [*arguments, *bag_options])

    return {
        "train": Command([], [*train, "epochs=2", "--model", "edgeyolo-tiny-coco"], "out/run/last.pt"),
        "train-resume": Command([*train, "epochs=1"], [*train, "epochs=2", "--resume"], "out/run/last.pt"),
        "search": Command([], search, "out/s"),
        "export": Command(export_spot, [*export, "starter", "--precision", "fp16"]),
        "export-checkpoint": Command(export_spot, [*export, CHECKPOINT_PATH]),
        "export-int8": Command(export_spot, [*export_spot, *int8_options]),
        "build": Command(["build", "--camera", "640x160"], ["build", "--camera", "640x96"]),
        "label": Command([*label, output / "older"], [*label, output / "newer"]),
        "download": Command(export_spot, [*export, "edgeyolo-tiny-coco"]),
        "detect-mp4": create_detect_command(sqlite_bag, "annotated.mp4"),
        "detect-avi": create_detect_command(mcap_bag, "annotated.avi"),
        "detect-mkv": create_detect_command(mcap_bag, "annotated.mkv"),
        "detect-directory": create_detect_command(mcap_bag, "annotated"),
        "dataset": Command([*coco, shapes], [*coco, root / "spots", "--preview", output / "samples.jpg"]),
    }


class _SlowCheckpointHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(CHECKPOINT_PATH.stat().st_size))
        self.end_headers()
        with open(CHECKPOINT_PATH, "rb") as file, suppress(ConnectionError):
            while chunk := file.read(1 << 18):
                self.wfile.write(chunk)
                time.sleep(0.01)

    def log_message(self, *_):
        pass


@contextmanager
def run_mirror_server(root):
    """Serve the starter checkpoint slowly at every URL, and yield the environment variables for the commands."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _SlowCheckpointHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            **os.environ,
            "EDGEYOLO_MIRROR": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "127.0.0.1",
            "EDGEYOLO_CACHE": str(root / "cache"),
            "TMPDIR": str(root / "tmp"),
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(FAKES_DIRECTORY / "nvidia")]),
            "FAKE_TENSORRT": "8.5.2.2",
            "OMP_NUM_THREADS": "1",
        }
        server.shutdown()


def compute_file_digests(root, directory_name):
    """Return a digest of each visible file in a subdirectory of `root`, ignoring nondeterministic content."""
    digests = {}
    for path in sorted((root / directory_name).rglob("*")):
        relative_path = path.relative_to(root)
        # The TensorRT timing cache is not an output.
        if any(part.startswith(".") for part in relative_path.parts) or path.suffix == ".timings":
            continue
        if path.name == "events":
            digests[str(relative_path)] = _compute_digest(repr(read_scalars(path)).encode())
        elif path.is_file() and path.parent.name != "events":
            read_content = _READERS_BY_SUFFIX.get(path.suffix, Path.read_bytes)
            try:
                digests[str(relative_path)] = _compute_digest(read_content(path))
            except (UserError, ValueError):
                digests[str(relative_path)] = CORRUPT
    return digests


def _compute_digest(content):
    return hashlib.sha256(content).hexdigest()


def _read_checkpoint_weights(path):
    return b"".join(tensor.numpy().tobytes() for tensor in load_checkpoint(path).network.state_dict().values())


def _read_csv_without_durations(path):
    text = path.read_text()
    if not text.endswith("\n"):
        raise ValueError(f"{path} is truncated")
    return repr([{**row, "minutes": 0} for row in csv.DictReader(text.splitlines())]).encode()


def _read_complete_image(path):
    content = path.read_bytes()
    if not content.endswith((b"\xff\xd9", b"IEND\xaeB`\x82")):
        raise ValueError(f"{path} is truncated")
    return content


def _read_video_frames(path):
    """Return the decoded frames and the file size, because a Matroska file contains random identifiers."""
    video = cv2.VideoCapture(str(path))
    frames = []
    while (frame := video.read()[1]) is not None:
        frames.append(frame.tobytes())
    return b"".join([*frames, str(path.stat().st_size).encode()])


_READERS_BY_SUFFIX = {
    ".pt": _read_checkpoint_weights,
    ".onnx": lambda path: ModelFile.read(path).content,
    ".csv": _read_csv_without_durations,
    ".jpg": _read_complete_image,
    ".png": _read_complete_image,
    ".mkv": _read_video_frames,
}
