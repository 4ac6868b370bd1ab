"""A conventionally written detector node, as a baseline.

One callback does the decoding, a 640x640 letterbox, eager PyTorch inference and NMS, and builds the message field by
field. The baseline is fair: the network is fused, gradients are disabled, and the queue depth is 1.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any, Callable

import cv2
import numpy as np
from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose

import baseline_node
from edgeyolo_core.model_file.class_names import COCO_CLASSES
from simulated_backend import INPUT_SIDE, SimulatedAccelerator

# Maps a float NCHW batch to the box (center and size), score and class ID of each cell.
InferenceFunction = Callable[[np.ndarray], "tuple[np.ndarray, np.ndarray, np.ndarray]"]


def load_torch_network(checkpoint_path: Path) -> tuple[InferenceFunction, tuple[str, ...]]:
    import torch

    from edgeyolo_core.models.checkpoints.native import load_checkpoint

    checkpoint = load_checkpoint(checkpoint_path)
    network = checkpoint.network.fuse()

    @torch.inference_mode()
    def run_inference(batch: np.ndarray) -> Any:
        cells = network.predict(torch.from_numpy(batch))[0]
        probabilities, class_ids = cells[:, 5:].max(1)
        return cells[:, :4].numpy(), (probabilities * cells[:, 4]).numpy(), class_ids.numpy()

    return run_inference, checkpoint.classes or ()


def create_simulated_network(network_ms: float, object_count: int) -> tuple[InferenceFunction, tuple[str, ...]]:
    accelerator = SimulatedAccelerator(network_ms, object_count)

    def run_inference(batch: np.ndarray) -> Any:
        top_left, bottom_right, scores, class_ids = np.split(accelerator(batch)[0], [2, 4, 5], 1)
        boxes = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])
        return boxes, scores[:, 0], class_ids[:, 0].astype(int)

    return run_inference, COCO_CLASSES


# These two functions do what cv_bridge does for the benchmark's bgr8 frames. cv_bridge does not work with OpenCV 5.
def decode_raw_image(message: Any) -> np.ndarray:
    return np.frombuffer(message.data, np.uint8).reshape(message.height, message.width, 3)


def decode_jpeg(message: Any) -> Any:
    return cv2.imdecode(np.frombuffer(message.data, np.uint8), cv2.IMREAD_ANYCOLOR)


class ConventionalDetector:
    def __init__(
        self, run_inference: InferenceFunction, class_names: tuple[str, ...], arguments: argparse.Namespace
    ) -> None:
        self.run_inference = run_inference
        self.class_names = class_names
        self.score_threshold = arguments.score_threshold
        self.is_rectangular = arguments.rectangular
        self.decode_image = decode_jpeg if arguments.jpeg else decode_raw_image

    def __call__(self, message: Any) -> Detection2DArray:
        image = self.decode_image(message)
        scale = INPUT_SIDE / max(image.shape[:2])
        resized = cv2.resize(image, (int(image.shape[1] * scale), int(image.shape[0] * scale)))
        height = width = INPUT_SIDE
        if self.is_rectangular:
            height, width = (math.ceil(side / 32) * 32 for side in resized.shape[:2])
        canvas = np.full((height, width, 3), 114, np.uint8)
        canvas[: resized.shape[0], : resized.shape[1]] = resized
        boxes, scores, class_ids = self.run_inference(canvas.transpose(2, 0, 1).astype(np.float32, order="C")[None])

        is_confident = scores >= self.score_threshold
        boxes = boxes[is_confident] / scale
        scores = scores[is_confident].tolist()
        class_ids = class_ids[is_confident].tolist()
        xywh = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]])
        array = Detection2DArray()
        array.header = message.header
        for index in cv2.dnn.NMSBoxesBatched(xywh.tolist(), scores, class_ids, self.score_threshold, 0.5):
            detection = Detection2D()
            detection.header = message.header
            detection.bbox.center.position.x = float(boxes[index, 0])
            detection.bbox.center.position.y = float(boxes[index, 1])
            detection.bbox.size_x = float(boxes[index, 2])
            detection.bbox.size_y = float(boxes[index, 3])
            result = ObjectHypothesisWithPose()
            result.hypothesis.class_id = self.class_names[class_ids[index]]
            result.hypothesis.score = scores[index]
            detection.results.append(result)
            array.detections.append(detection)
        return array


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--simulate", nargs=2, type=int, metavar=("MS", "OBJECTS"))
    parser.add_argument("--score-threshold", type=float, default=0.25)
    parser.add_argument("--rectangular", action="store_true", help="Match the input to the camera's aspect ratio.")
    arguments, ros_arguments = baseline_node.parse_arguments(parser)
    if arguments.simulate:
        run_inference, class_names = create_simulated_network(*arguments.simulate)
    else:
        run_inference, class_names = load_torch_network(arguments.checkpoint)
    baseline_node.run_node(ConventionalDetector(run_inference, class_names, arguments), arguments.jpeg, ros_arguments)


if __name__ == "__main__":
    main()
