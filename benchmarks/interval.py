"""Frame rate and IDF1 of tracking with a detection interval, against the network on every frame.

Frames are read from disk as `detect` reads them. IDF1 depends on which frames are keyframes, so the sequence is run
from each of its first N frames, and the mean is reported.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import numpy as np

from edgeyolo_core import Detector, Pipeline, Tracker
from edgeyolo_core.streams.prefetch import prefetch_images
from edgeyolo_core.streams.sources import open_source
from track_metrics import compute_idf1, remove_distractors
from track_sequences import read_mot_sequence


def run_sequence(detector, sequence, directory, interval, frame_indices):
    """Return the frames per second and the IDF1 of the frames in the range `frame_indices`."""
    predictions = []

    def record_tracks(result):
        # The sequence's boxes may be at half the size of its files.
        scale = sequence.images[0].shape[1] / result.lazy_image.size_wh[0]
        predictions.append(dict(zip(result.detections.track_id.tolist(), result.detections.xyxy * scale)))

    frames = islice(open_source(str(directory / "img1")).iterate_frames(), frame_indices.start, frame_indices.stop)
    start_s = time.perf_counter()
    with Pipeline(detector, record_tracks, detect_interval=interval, trackers=[Tracker()]) as pipeline:
        for index, frame in enumerate(prefetch_images(frames)):
            pipeline.submit(frame.read_image(), time_s=index / sequence.rate_hz)
    rate_hz = len(predictions) / (time.perf_counter() - start_s)
    ground_truth = [sequence.ground_truth[index] for index in frame_indices]
    distractors = [sequence.distractors[index] for index in frame_indices]
    return rate_hz, compute_idf1(ground_truth, remove_distractors(ground_truth, distractors, predictions))


def compare_intervals(detector, directory, interval, max_frame_count):
    """Print one row for the sequence in `directory`."""
    sequence = read_mot_sequence(directory)
    frame_count = min(len(sequence.images), max_frame_count)
    detector.warm_up([sequence.images[0].shape[1::-1]])
    # The baseline runs in the middle, so that a drift of the machine's speed affects both subjects alike.
    trials = [(interval, start_index) for start_index in range(interval)]
    trials.insert(interval // 2, (1, 0))
    results = [run_sequence(detector, sequence, directory, step, range(start, frame_count)) for step, start in trials]
    base_rate_hz, base_idf1 = results.pop(interval // 2)
    rates_hz, idf1s = np.transpose(results)
    print(
        f"| {sequence.name}, {frame_count} frames at {sequence.rate_hz:g} Hz | {base_rate_hz:.1f} "
        f"| {np.median(rates_hz):.1f} | {np.median(rates_hz) / base_rate_hz:.2f}x | {base_idf1:.1f} "
        f"| {idf1s.mean():.1f} ({', '.join(f'{idf1:.1f}' for idf1 in idf1s)}) |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A model with the class person.")
    parser.add_argument("directories", nargs="+", type=Path, help="MOTChallenge sequences, with img1/ and gt/gt.txt.")
    parser.add_argument("--interval", type=int, default=3)
    parser.add_argument("--frames", type=int, default=210, help="The maximum number of frames of each sequence.")
    parser.add_argument("--threads", type=int, default=0)
    arguments = parser.parse_args()
    with Detector(arguments.model, classes=["person"], threads=arguments.threads) as detector:
        interval = arguments.interval
        print(detector.backend.description)
        print(f"| Sequence | Frames/s | With interval {interval} | Ratio | IDF1 | With interval {interval} |")
        print("|---|---|---|---|---|---|")
        for directory in arguments.directories:
            compare_intervals(detector, directory, interval, arguments.frames)
