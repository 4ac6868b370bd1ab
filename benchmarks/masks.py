"""The time that a mask adds to each frame: in post-processing, and in the annotated image."""

import pickle
import time
from functools import partial

import cv2
import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.timing import measure_median_ms
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.masking.mask import load_mask
from edgeyolo_core.inference.nms import select_detections
from edgeyolo_core.visualization.mask_overlay import draw_mask

CANDIDATE_COUNTS = (20, 2000)


def create_candidates(count, size_wh, random):
    """Return `count` candidates in clusters of ten, within the part of `size_wh` that the mask does not exclude."""
    centers = (random.uniform(0.05, 0.7, (count // 10, 2)) * size_wh).repeat(10, 0) + random.normal(0, 1, (count, 2))
    half_sizes = random.uniform(4, 15, (count // 10, 2)).repeat(10, 0)
    columns = [centers - half_sizes, centers + half_sizes, random.uniform(0.3, 1, count), np.zeros(count)]
    return np.column_stack(columns).astype(np.float32)


def measure_frame_size(frame_wh, random):
    """Print one row. No candidate is masked, which is the slowest case, since NMS still gets them all."""
    width, height = frame_wh
    image = np.full((height, width), 255, np.uint8)
    cv2.ellipse(image, (width // 2, height), (width // 2, height // 4), 0, 0, 360, 0, cv2.FILLED)
    letterbox = Letterbox(frame_wh, (640, 640 * height // width))
    start_s = time.perf_counter()
    mask = load_mask(image).scale_to_frame(frame_wh)
    mask.find_masked_boxes(np.zeros((0, 4)))
    cells = [f"{width}x{height}", f"{(time.perf_counter() - start_s) * 1000:.0f}"]
    for count in CANDIDATE_COUNTS:
        candidates = create_candidates(count, letterbox.content_wh, random)
        select = partial(select_detections, candidates, letterbox, PostprocessSettings(), ("person",), 2048)
        unmasked_ms, masked_ms = measure_median_ms({"unmasked": select, "masked": partial(select, mask)}, 2).values()
        cells.append(f"{unmasked_ms:.2f}, {masked_ms:.2f}")
    canvas = np.zeros((height, width, 3), np.uint8)
    # The node's annotator receives a pickled copy with each frame.
    (draw_ms,) = measure_median_ms({"draw": lambda: draw_mask(canvas, pickle.loads(pickle.dumps(mask)))}, 1).values()
    print(f"| {' | '.join(cells)} | {draw_ms:.2f} |", flush=True)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    headings = " | ".join(f"NMS of {count} candidates without and with it, ms" for count in CANDIDATE_COUNTS)
    print(f"| Frame | Loading, ms | {headings} | Drawing, ms |\n|---|---|---|---|---|")
    for size_wh in [(640, 480), (1920, 1080), (3840, 2160)]:
        measure_frame_size(size_wh, np.random.default_rng(0))
