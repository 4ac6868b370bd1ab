"""Writes what `yolo export format=openvino imgsz=384,640` would, from an ONNX export instead of the checkpoint.

ultralytics_openvino.py SOURCE DIRECTORY [CALIBRATION_IMAGES]. The graph keeps Ultralytics' own input and decoding.
With CALIBRATION_IMAGES, NNCF quantizes it with the mixed preset, except for the decoding.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import yaml

from edgeyolo_core.backends.openvino_backend import import_openvino
from edgeyolo_core.export.importers.dynamic_shapes import make_shapes_dynamic
from edgeyolo_core.export.importers.opset_conversion import convert_opset
from edgeyolo_core.export.importers.source_model import SourceModel
from edgeyolo_core.imaging.letterbox import apply_letterbox

WIDTH, HEIGHT = 640, 384
# NNCF's default.
CALIBRATION_IMAGE_COUNT = 300


def read_input(path):
    image = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    apply_letterbox(cv2.imread(str(path)), image)
    return cv2.dnn.blobFromImage(image, 1 / 255, swapRB=True)


def quantize_model(model, image_directory):
    # NNCF sends no telemetry if this import fails.
    sys.modules["openvino_telemetry"] = None
    import nncf

    dataset = nncf.Dataset(sorted(image_directory.glob("*.jpg"))[:CALIBRATION_IMAGE_COUNT], read_input)
    # The head's nodes, other than those of its convolution branches.
    decoding = nncf.Scope(patterns=[r"/model\.23/(Add|Sub|Mul|Div|Sigmoid|dfl).*"])
    return nncf.quantize(model, dataset, preset=nncf.QuantizationPreset.MIXED, ignored_scope=decoding)


if __name__ == "__main__":
    source_path, directory, *image_directories = map(Path, sys.argv[1:])
    source = SourceModel.read(source_path, "Ultralytics YOLO", "")
    network = make_shapes_dynamic(convert_opset(source.model), 1, (640, 640), (8, 16, 32), dynamic_size=True)
    openvino = import_openvino()
    model = openvino.Core().read_model(network.SerializeToString())
    model.reshape([1, 3, HEIGHT, WIDTH])
    if image_directories:
        model = quantize_model(model, *image_directories)
    openvino.save_model(model, directory / "model.xml", compress_to_fp16=False)
    names = dict(enumerate(source.parse_class_names()))
    metadata = {"task": "detect", "stride": 32, "batch": 1, "imgsz": [HEIGHT, WIDTH], "names": names}
    (directory / "metadata.yaml").write_text(yaml.safe_dump(metadata))
