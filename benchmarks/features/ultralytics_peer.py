"""Ultralytics as a peer, in its own process since it patches OpenCV.

`predict MODEL SOURCE` detects in a source and saves the annotated frames. `plot` draws each pickled
(image, rows, class names) from stdin as often as later lines request, and responds to each with a line.
"""

import os
import pickle
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(REPOSITORY / "benchmarks/nodes"), str(REPOSITORY / "test/fakes/for_ultralytics")]

from random_yolo import import_yolo  # noqa: E402


def predict_source(yolo_class, model_path, source):
    results = yolo_class(model_path, task="detect").predict(
        source, stream=True, device="cpu", save=True, project=os.getcwd(), exist_ok=True
    )
    assert sum(len(result.boxes) for result in results)


def serve_plot_requests():
    import torch
    from ultralytics.engine.results import Results

    while sys.stdin.buffer.peek():
        if scene := pickle.load(sys.stdin.buffer):
            image, rows, class_names = scene
            results = Results(image, "", dict(enumerate(class_names)), boxes=torch.from_numpy(rows))
        results.plot()
        print(flush=True)


if __name__ == "__main__":
    working_directory, mode, *arguments = sys.argv[1:]
    os.chdir(working_directory)
    yolo_class = import_yolo()
    predict_source(yolo_class, *arguments) if mode == "predict" else serve_plot_requests()
