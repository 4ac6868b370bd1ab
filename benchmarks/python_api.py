"""Times drawing, iteration and indexing beside supervision's, as a Markdown table. Needs `pip install supervision`."""

import itertools

import numpy as np
import supervision as sv

from edgeyolo_core import Detections, annotate
from edgeyolo_core.common.timing import measure_median_ms
from edgeyolo_core.model_file.class_names import COCO_CLASSES

SIZES_WH = {"720p": (1280, 720), "4K": (3840, 2160)}
BOX_COUNTS = (5, 300)
# Each call draws another frame's boxes and scores, as in a video.
FRAME_COUNT = 50
# The sequence operations are too short to time singly.
REPEAT_COUNT = 100


def create_frame_results(random, size_wh, box_count):
    """Return the same tracked boxes, which cover about half of the image, in both libraries' types."""
    box_sizes = random.uniform(0.2, 1.2, (box_count, 2)) * size_wh / box_count**0.5
    top_left = random.random((box_count, 2)) * (size_wh - box_sizes)
    xyxy = np.float32(np.hstack([top_left, top_left + box_sizes]))
    score = np.float32(np.sort(random.uniform(0.3, 0.95, box_count))[::-1])
    track_id = random.permutation(box_count)
    ours = Detections(xyxy, score, track_id % 8, COCO_CLASSES, track_id)
    data = {"class_name": np.array(ours.names)}
    return ours, sv.Detections(xyxy, confidence=score, class_id=ours.class_id, tracker_id=track_id, data=data)


def print_row(name, ours, theirs, duration_s, call_count=1):
    ours_ms, theirs_ms = measure_median_ms({"ours": ours, "theirs": theirs}, duration_s).values()
    ours_us, theirs_us = (float(f"{1000 * time_ms / call_count:.3g}") for time_ms in (ours_ms, theirs_ms))
    print(f"| {name} | {ours_us:,g} | {theirs_us:,g} | {theirs_ms / ours_ms:.1f} |", flush=True)


def compare_drawing(random, size_name, box_count):
    width, height = size_wh = SIZES_WH[size_name]
    image = random.integers(0, 256, (height, width, 3), np.uint8)
    results = [create_frame_results(random, size_wh, box_count) for _ in range(FRAME_COUNT)]
    ours, theirs = map(itertools.cycle, zip(*results))
    # The line width and text size that `annotate` uses.
    scale = width / 900
    box_annotator = sv.BoxAnnotator(thickness=round(2 * scale))
    label_annotator = sv.LabelAnnotator(text_scale=0.45 * scale, text_thickness=round(scale), text_padding=round(scale))

    def draw_theirs():
        detections = next(theirs)
        rows = zip(detections["class_name"], detections.tracker_id, detections.confidence)
        labels = [f"{name} #{track_id} {score:.2f}" for name, track_id, score in rows]
        return label_annotator.annotate(box_annotator.annotate(image.copy(), detections), detections, labels)

    print_row(f"`annotate`, {size_name}, {box_count} boxes", lambda: annotate(image, next(ours)), draw_theirs, 3)
    if box_count == min(BOX_COUNTS):
        print_row(f"Only copying the {size_name} image", image.copy, draw_theirs, 1)


def compare_sequence_operations(random, box_count):
    ours, theirs = create_frame_results(random, SIZES_WH["720p"], box_count)
    operations = {
        "Iteration": (lambda: [row.score for row in ours], lambda: [row[2] for row in theirs]),
        "Integer index": (lambda: ours[2], lambda: theirs[2]),
        "Slice": (lambda: ours[1:4], lambda: theirs[1:4]),
        "Index list": (lambda: ours[[0, 2]], lambda: theirs[[0, 2]]),
        "Filter by score": (lambda: ours[ours.score > 0.5], lambda: theirs[theirs.confidence > 0.5]),
        "Filter by name": (lambda: ours[ours.names == "car"], lambda: theirs[theirs["class_name"] == "car"]),
    }
    for name, pair in operations.items():
        repeated = [lambda operation=operation: [operation() for _ in range(REPEAT_COUNT)] for operation in pair]
        print_row(f"{name}, {box_count} boxes", *repeated, 0.5, REPEAT_COUNT)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    print(f"| Operation | µs | supervision {sv.__version__}, µs | Speedup |\n|---|---|---|---|")
    for name, count in itertools.product(SIZES_WH, BOX_COUNTS):
        compare_drawing(generator, name, count)
    for count in BOX_COUNTS:
        compare_sequence_operations(generator, count)
