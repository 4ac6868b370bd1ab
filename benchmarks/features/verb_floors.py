"""The floors and peers of verb_rows.py, each in its own process: verb_floors.py FUNCTION ARGUMENT...

Each function imports only what it needs, since imports are part of the measured time.
"""

import json
import os
import sys
from pathlib import Path


def _create_session(model: object) -> object:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(model, options)


def read_yolo_dataset(directory: str) -> None:
    """Parse every label file, and read every image's size."""
    import numpy as np
    from PIL import Image

    sizes, rows = [], []
    for image_path in map(str, Path(directory).glob("*/images/*.jpg")):
        with Image.open(image_path) as image, open(image_path[:-3].replace("/images/", "/labels/") + "txt") as file:
            sizes.append(image.size)
            rows += [list(map(float, line.split()[:5])) for line in file]
    np.array(sizes), np.array(rows)


def read_coco_dataset(annotation_path: str, image_directory: str) -> None:
    """Parse the JSON file, and read every image's size."""
    import numpy as np
    from PIL import Image

    content = json.loads(Path(annotation_path).read_bytes())
    sizes = []
    for record in content["images"]:
        with Image.open(f"{image_directory}/{record['file_name']}") as image:
            sizes.append(image.size)
    np.array(sizes), np.array([record["bbox"] for record in content["annotations"]])


def infer_images(model_path: str, input_side: str, *image_paths: str) -> None:
    """Decode and resize each image, and run the network on it in ONNX Runtime. There is no NMS."""
    import cv2

    session = _create_session(model_path)
    for image_path in image_paths:
        image = cv2.imread(image_path)
        size_wh = [-(-side * int(input_side) // max(image.shape) // 32) * 32 for side in image.shape[1::-1]]
        session.run(None, {"images": cv2.resize(image, size_wh)[None]})


def infer_with_ros(*arguments: str) -> None:
    import rclpy  # noqa: F401
    import vision_msgs.msg  # noqa: F401

    infer_images(*arguments)


def convert_and_verify(source_path: str, model_path: str, input_side: str, output_path: str) -> None:
    """Read the source, write the finished `model_path`, and run it twice in ONNX Runtime: as source and as result."""
    import numpy as np
    import onnx

    Path(source_path).read_bytes()
    content = onnx.load(model_path).SerializeToString()
    for _ in range(2):
        session = _create_session(content)
        session.run(None, {"images": np.zeros((1, int(input_side), int(input_side), 3), np.uint8)})
    Path(output_path).write_bytes(content)


def _import_yolo(work_directory: str) -> type:
    root = Path(__file__).resolve().parents[2]
    sys.path += [str(root / "benchmarks/nodes"), str(root / "test/fakes/for_ultralytics")]
    from random_yolo import import_yolo

    os.chdir(work_directory)
    return import_yolo()


def save_with_ultralytics(work_directory: str, name: str) -> None:
    _import_yolo(work_directory)(f"{name}.yaml").save(f"untrained_{name}.pt")


def export_with_ultralytics(work_directory: str, name: str) -> None:
    _import_yolo(work_directory)(f"untrained_{name}.pt").export(format="onnx")


def evaluate_with_ultralytics(work_directory: str, model_path: str, data_path: str) -> None:
    yolo_class = _import_yolo(work_directory)
    from ultralytics.utils import USER_CONFIG_DIR

    # Without this file, Ultralytics downloads a font for the plots.
    (USER_CONFIG_DIR / "Arial.ttf").touch()
    yolo_class(model_path, task="detect").val(data=data_path, plots=False, device="cpu", project=work_directory)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
