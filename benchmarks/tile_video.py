"""Speed, recall and detection delay of tile skipping on video: tile_video.py MODEL DIRECTORY [--tile 416].

There is one clip for each VisDrone image. It is used if the convex hull of the people and cars covers less than
--max-coverage, both of the image and of the clip's frames on average. The subjects alternate on each clip, through
`Pipeline` at the default confidence threshold. A clip's first frame, which runs every tile, is included.
"""

import time
from functools import partial
from itertools import islice

import numpy as np

from edgeyolo_core import Pipeline
from edgeyolo_core.common.settings import parse_size
from tile_clips import ENTRY_TYPES, compute_coverage, create_clip, get_objects
from tiles import CLASSES, create_parser, create_tiled_detectors, load_people_and_cars, match_detections


def find_detected_objects(clip, frame_detections):
    """Return the (frames, objects) mask of the clip's objects that a detection of their class matches."""
    return np.array(
        [
            np.isin(np.arange(len(xyxy)), match_detections(detections, xyxy, clip.class_ids))
            for xyxy, detections in zip(clip.boxes, frame_detections)
        ]
    )


def compute_delays(is_detected, is_detected_with_all_tiles):
    """Return the frames by which each object is first detected later than with all tiles; infinity if it never is."""
    first_indices = np.where(is_detected.any(0), is_detected.argmax(0), np.inf)
    return (first_indices - is_detected_with_all_tiles.argmax(0))[is_detected_with_all_tiles.any(0)].tolist()


def compare_subjects(subjects, clips):
    """Print the results of `subjects`, which create a `Pipeline` from a callback. The last two differ in skipping."""
    durations_s = dict.fromkeys(subjects, 0.0)
    detected_counts = dict.fromkeys(subjects, 0)
    frame_count = object_count = 0
    delays = []
    for clip in clips:
        masks = []
        clip_durations_s = []
        for name, create_pipeline in subjects.items():
            results = []
            start_time = time.perf_counter()
            with create_pipeline(results.append) as pipeline:
                for frame in clip.frames:
                    pipeline.submit(frame)
            clip_durations_s.append(time.perf_counter() - start_time)
            durations_s[name] += clip_durations_s[-1]
            masks.append(find_detected_objects(clip, [result.detections for result in results]))
            detected_counts[name] += masks[-1].sum()
        frame_count += len(clip.frames)
        object_count += sum((xyxy[:, 2:] > xyxy[:, :2]).all(1).sum() for xyxy in clip.boxes)
        delays += compute_delays(*(mask[:, -clip.new_object_count :] for mask in (masks[-1], masks[-2])))
        skipped_fraction = pipeline.statistics.skipped_tiles / pipeline.statistics.tiles
        print(f"{skipped_fraction:.0%} of tiles skipped, {clip_durations_s[0] / clip_durations_s[-1]:.2f}x")
    for name, duration_s in durations_s.items():
        print(
            f"{name}: {1000 * duration_s / frame_count:.1f} ms, {next(iter(durations_s.values())) / duration_s:.2f}x, "
            f"recall {detected_counts[name] / object_count:.2%} ({detected_counts[name]} of {object_count})"
        )
    print(f"Delay of each new object that all tiles detect, in frames: {sorted(delays)}")


def parse_arguments():
    parser = create_parser(__doc__)
    parser.add_argument("--camera", type=parse_size, default=(1920, 1080), metavar="WxH")
    parser.add_argument("--frames", type=int, default=30, help="Frames per clip.")
    parser.add_argument("--clips", type=int, help="The maximum number of clips.")
    parser.add_argument("--max-coverage", type=float, default=0.2)
    parser.add_argument("--new-objects", type=int, default=1, help="Objects that enter each clip.")
    parser.add_argument("--classes", nargs="*", default=CLASSES, help="Give no name to detect all classes.")
    return parser.parse_args()


def generate_clips(arguments):
    _, split = load_people_and_cars(arguments.directory, arguments.split)
    for index in range(len(split)):
        if compute_coverage(get_objects(split, index)[0], split.get_size_wh(index)) >= arguments.max_coverage:
            continue
        entry_types = np.take(ENTRY_TYPES, index + np.arange(arguments.new_objects), mode="wrap")
        clip = create_clip(split, index, arguments.camera, arguments.frames, entry_types)
        coverage = np.mean([compute_coverage(xyxy, arguments.camera) for xyxy in clip.boxes])
        if coverage < arguments.max_coverage:
            print(f"Image {index}, coverage {coverage:.0%}, {' '.join(entry_types)}: ", end="")
            yield clip


def create_subjects(arguments):
    nominal, adapted = create_tiled_detectors(arguments, classes=arguments.classes)
    for detector in (nominal, adapted):
        detector.warm_up([arguments.camera])
    return {
        "nominal tiles": partial(Pipeline, nominal),
        "adapted tiles": partial(Pipeline, adapted),
        "with skipping": partial(Pipeline, adapted, skip_tiles=True),
    }


if __name__ == "__main__":
    arguments = parse_arguments()
    compare_subjects(create_subjects(arguments), islice(generate_clips(arguments), arguments.clips))
