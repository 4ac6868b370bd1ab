"""IDF1 of our tracker and of every tracker of roboflow's `trackers` at its defaults, on the same detections.

Each SEQUENCE is a MOTChallenge directory with img1/ and gt/gt.txt, or a VisDrone image to simulate a flight over. It
runs at its own frame rate, at about 5 Hz and at 1 Hz; a reduced rate is the mean of up to three starting frames.
"Transfers" are the boxes whose ID last belonged to another object.

The ground truth of TUD-Campus omits the people seated behind its window. `--ignore 0 150 640 262` is a model-labelled
region for that window.

The peer is not a dependency. Install it into a directory for PYTHONPATH, without its own NumPy and OpenCV:
    uv pip install --target DIRECTORY --no-deps trackers==2.6.1 supervision scipy pydeprecate defusedxml requests \\
        urllib3 idna certifi charset-normalizer
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from edgeyolo_core import Detector, Tracker
from edgeyolo_core.common.detector_settings import TrackerInputSettings
from track_metrics import compute_id_transfer_rate, compute_idf1, remove_boxes_in_region, remove_distractors
from track_sequences import FLIGHT_FRAME_WH, add_camera_shake, read_mot_sequence, simulate_flight

REDUCED_RATES_HZ = (5, 1)
MAX_PHASE_COUNT = 3
PEER_NAMES = ("SORT", "ByteTrack", "OCSORT", "CBIoU", "BoTSORT", "McByte")
# These take the image, for camera motion compensation.
IMAGE_PEER_NAMES = ("BoTSORT", "McByte")


def detect_objects(model, sequence, **options):
    """Return the detections of `sequence`'s classes in each frame, including the low-confidence ones."""
    score = TrackerInputSettings.association_score
    detector = Detector(model, score_threshold=score, classes=list(sequence.classes), **options)
    return [detector(image) for image in sequence.images]


def run_tracker(frames):
    """Return our {track ID: xyxy} for each (detections, time in seconds, image) of `frames`."""
    tracker = Tracker()
    results = (tracker(*frame) for frame in frames)
    return [dict(zip(result.track_id.tolist(), result.xyxy)) for result in results]


def run_peer(name, frames):
    """Return the same as `run_tracker` for the peer's tracker `name`."""
    import supervision
    import trackers

    tracker, predictions = getattr(trackers, f"{name}Tracker")(), []
    for detections, _, image in frames:
        boxes = supervision.Detections(detections.xyxy, confidence=detections.score, class_id=detections.class_id)
        result = tracker.update(boxes, image if name in IMAGE_PEER_NAMES else None)
        predictions.append({key: xyxy for key, xyxy in zip(result.tracker_id.tolist(), result.xyxy) if key >= 0})
    return predictions


def evaluate_tracker(run, sequence, detections, step=1, ignored_xyxy=None):
    """Return the IDF1 and the transfer rate, in percent, of the function `run` on every `step`th frame.

    The tracker gets all `detections`, but boxes that are entirely inside `ignored_xyxy` are not scored.
    """
    frames = list(zip(detections, np.arange(len(detections)) / sequence.rate_hz, sequence.images))
    metrics = []
    for phase in {index * step // MAX_PHASE_COUNT for index in range(MAX_PHASE_COUNT)}:
        ground_truth = sequence.ground_truth[phase::step]
        predictions = remove_distractors(ground_truth, sequence.distractors[phase::step], run(frames[phase::step]))
        if ignored_xyxy:
            ground_truth = remove_boxes_in_region(ground_truth, ignored_xyxy)
            predictions = remove_boxes_in_region(predictions, ignored_xyxy)
        metrics.append((compute_idf1(ground_truth, predictions), compute_id_transfer_rate(ground_truth, predictions)))
    return np.mean(metrics, axis=0)


def print_comparison(sequence, detections, ignored_xyxy=None):
    """Print a table row for each frame rate of `sequence`."""
    for step in sorted({1, *(max(1, round(sequence.rate_hz / rate_hz)) for rate_hz in REDUCED_RATES_HZ)}):
        arguments = (sequence, detections, step, ignored_xyxy)
        idf1, transfer_rate = evaluate_tracker(run_tracker, *arguments)
        peers = {name: evaluate_tracker(partial(run_peer, name), *arguments) for name in PEER_NAMES}
        best_name = max(peers, key=lambda name: peers[name][0])
        print(
            f"| {sequence.name} | {sequence.rate_hz / step:g} | {idf1:.1f} | {peers[best_name][0]:.1f} | {best_name} "
            f"| {transfer_rate:.1f}% | {peers[best_name][1]:.1f}% |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("paths", metavar="SEQUENCE", type=Path, nargs="+")
    variants = parser.add_mutually_exclusive_group()
    variants.add_argument("--shake", action="store_true", help="add camera shake of 30 px and 2 degrees")
    variants.add_argument(
        "--ignore",
        type=float,
        nargs=4,
        metavar=("X1", "Y1", "X2", "Y2"),
        help="score no box that is entirely inside this region, for any tracker or in the ground truth",
    )
    arguments = parser.parse_args()
    print("| Sequence | Hz | IDF1 | Best peer's | Best peer | Transfers | Best peer's |\n" + "|---" * 7 + "|")
    for path in arguments.paths:
        sequence = read_mot_sequence(path) if path.is_dir() else simulate_flight(path)
        if arguments.shake:
            sequence = add_camera_shake(sequence, seed=0)
        options = {} if path.is_dir() else {"input_size": "{}x{}".format(*FLIGHT_FRAME_WH)}
        print_comparison(sequence, detect_objects(arguments.model, sequence, **options), arguments.ignore)


if __name__ == "__main__":
    main()
