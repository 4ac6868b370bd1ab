"""The tracker's CPU time per frame by the number of boxes, which are scattered at a constant density."""

import time

import cv2
import numpy as np

from edgeyolo_core import Detections, Tracker

BOX_COUNTS = (3, 30, 300, 3000)
BOX_SIDE_PIXELS = 20
MEAN_SPACING_PIXELS = 40
FRAME_COUNT = 30
SUBJECTS = {"Without images": None, "Appearance": False, "Appearance and camera motion": True}


def measure_cpu_ms(box_count, camera_motion):
    """Return the median time per frame. If `camera_motion` is None, the tracker gets no images."""
    random = np.random.default_rng(0)
    side = max(round(MEAN_SPACING_PIXELS * box_count**0.5), 640)
    texture = cv2.resize(random.integers(0, 255, (side // 10, side // 10, 3), np.uint8), (side, side))
    corners = random.uniform(0, side - BOX_SIDE_PIXELS, (box_count, 2))
    tracker, samples_s = Tracker(camera_motion=bool(camera_motion)), []
    for frame_index in range(FRAME_COUNT):
        xyxy = np.hstack([corners, corners + BOX_SIDE_PIXELS]) + random.normal(0, 1, (box_count, 4))
        scores, class_ids = np.full(box_count, 0.9, np.float32), np.arange(box_count) % 2
        detections = Detections(xyxy.astype(np.float32), scores, class_ids, ("car", "bus"))
        start_s = time.thread_time()
        tracker(detections, frame_index / 30, None if camera_motion is None else texture)
        samples_s.append(time.thread_time() - start_s)
    return 1000 * np.median(samples_s)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    print("| ms per frame |", " | ".join(f"{count} boxes" for count in BOX_COUNTS), "| Worst ratio |")
    print("|---" * (len(BOX_COUNTS) + 2) + "|")
    for name, camera_motion in SUBJECTS.items():
        times_ms = np.min([[measure_cpu_ms(count, camera_motion) for count in BOX_COUNTS] for _ in range(2)], axis=0)
        cells = " | ".join(f"{time_ms:.2f}" for time_ms in times_ms)
        print(f"| {name} | {cells} | {max(times_ms[1:] / times_ms[:-1]):.1f} |")
