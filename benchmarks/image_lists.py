"""The time per image of one `Detector` call with a list, against a loop of single calls.

The loop is timed twice, and the ratio of those two medians shows the noise of each row.
"""

import argparse
from itertools import cycle, islice

import cv2

from edgeyolo_core import Detector
from edgeyolo_core.common.timing import measure_median_ms
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH

# The name, the image sizes, the list length and the detector's settings.
CASES = [
    ("128x96 at that input size", [(128, 96)], 64, {"input_size": "128x96"}),
    ("640x480", [(640, 480)], 8, {}),
    ("640x480, 2 images", [(640, 480)], 2, {}),
    ("3840x2160", [(3840, 2160)], 8, {}),
    ("5 mixed sizes", [(640, 480), (480, 640), (1280, 720), (500, 500), (1200, 400)], 10, {}),
    ("1280x720 in tiles", [(1280, 720)], 3, {"tile": 640}),
]


def compare_calls(detector, images, duration_s):
    """Return the median milliseconds per image of the loop, of the list, and of the loop again."""
    operations = {"loop": lambda: [detector(image) for image in images], "list": lambda: detector(images)}
    operations["control"] = operations["loop"]
    for operation in operations.values():
        operation()
    return [duration_ms / len(images) for duration_ms in measure_median_ms(operations, duration_s).values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--backends", nargs="+", default=["onnxruntime", "openvino"])
    parser.add_argument("--seconds", type=float, default=4, help="The duration of each row.")
    arguments = parser.parse_args()
    sample = cv2.imread(str(SAMPLE_IMAGE_PATH))
    print("| Images | Backend | Loop, ms per image | List, ms per image | Speedup | Loop against itself |")
    print("|---|---|---|---|---|---|")
    for backend in arguments.backends:
        for name, sizes_wh, count, settings in CASES:
            images = [cv2.resize(sample, size_wh) for size_wh in islice(cycle(sizes_wh), count)]
            with Detector(arguments.model, backend=backend, **settings) as detector:
                loop_ms, list_ms, control_ms = compare_calls(detector, images, arguments.seconds)
            ratios = f"{loop_ms / list_ms:.2f}x | {loop_ms / control_ms:.2f}x"
            print(f"| {name} | {backend} | {loop_ms:.2f} | {list_ms:.2f} | {ratios} |", flush=True)
