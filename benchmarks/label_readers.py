"""Compares the CVAT, LabelMe, MOT, KITTI and DOTA readers with other libraries, on small and large datasets.

It needs datumaro, globox and labelformat. `labels` is the time to detect the format, parse the labels and find the
images, which corresponds to the peers' work. `validated` adds the checks of every image and box.
"""

import argparse
import json
import logging
import os
import tempfile
import time
from pathlib import Path

import cv2
import datumaro
import numpy as np
from globox import AnnotationSet
from labelformat.formats.kitti import KittiObjectDetectionInput

from edgeyolo_core.common.garbage_collection import suspend_garbage_collection
from edgeyolo_core.datasets.format_detection import read_raw_annotations
from edgeyolo_core.datasets.formats.file_discovery import cache_directory_listings
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.datasets.path_policy import PathPolicy
from edgeyolo_core.datasets.summary import format_table

CLASSES = ("car", "person", "bicycle")
WIDTH, HEIGHT = 640, 480
BOXES_PER_IMAGE = 20
# (image count, trial count)
SIZES = ((20, 9), (5000, 2))
# A slower subject runs only once.
MAX_REPEATED_MS = 2000


def create_labelme_files(frames):
    for index, frame in enumerate(frames, 1):
        shapes = [
            {"label": name, "points": [box[:2], box[2:]], "group_id": None, "shape_type": "rectangle", "flags": {}}
            for name, box in frame
        ]
        content = {"version": "5.8.1", "flags": {}, "shapes": shapes, "imagePath": f"{index:06d}.jpg"}
        content.update(imageData=None, imageHeight=HEIGHT, imageWidth=WIDTH)
        yield f"images/{index:06d}.json", json.dumps(content, indent=2)


def format_cvat_box(attributes, box):
    corners = 'xtl="{:.2f}" ytl="{:.2f}" xbr="{:.2f}" ybr="{:.2f}"'.format(*box)
    return f'    <box {attributes} occluded="0" {corners} z_order="0">\n    </box>\n'


def format_cvat_file(mode, frame_count, elements):
    labels = "".join(f"<label><name>{name}</name><attributes></attributes></label>" for name in CLASSES)
    size = f"<original_size><width>{WIDTH}</width><height>{HEIGHT}</height></original_size>"
    meta = f"<meta><task><size>{frame_count}</size><mode>{mode}</mode><labels>{labels}</labels>{size}</task></meta>"
    return "annotations.xml", f"<annotations>\n<version>1.1</version>\n{meta}\n{''.join(elements)}</annotations>"


def create_cvat_image_files(frames):
    elements = (
        f'  <image id="{index - 1}" name="{index:06d}.jpg" width="{WIDTH}" height="{HEIGHT}">\n'
        + "".join(format_cvat_box(f'label="{name}" source="manual"', box) for name, box in frame)
        + "  </image>\n"
        for index, frame in enumerate(frames, 1)
    )
    yield format_cvat_file("annotation", len(frames), elements)


def create_cvat_video_files(frames):
    elements = (
        f'  <track id="{track_id}" label="{track[0][0]}" source="manual">\n'
        + "".join(
            format_cvat_box(f'frame="{index}" keyframe="1" outside="0"', box) for index, (_, box) in enumerate(track)
        )
        + "  </track>\n"
        for track_id, track in enumerate(zip(*frames))
    )
    yield format_cvat_file("interpolation", len(frames), elements)


def create_mot_files(frames):
    rows = (
        f"{index},{track_id},{left},{top},{right - left:.2f},{bottom - top:.2f},1,{CLASSES.index(name) + 1},1.0\n"
        for index, frame in enumerate(frames, 1)
        for track_id, (name, (left, top, right, bottom)) in enumerate(frame, 1)
    )
    yield "gt/gt.txt", "".join(rows)
    yield "gt/labels.txt", "\n".join(CLASSES)


def create_kitti_files(frames):
    template = "{} 0.00 0 -1.58 {} {} {} {} 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"
    for index, frame in enumerate(frames, 1):
        yield f"train/label_2/{index:06d}.txt", "".join(template.format(name, *box) for name, box in frame)


def create_dota_files(frames):
    template = "{1} {2} {3} {2} {3} {4} {1} {4} {0} 0\n"
    for index, frame in enumerate(frames, 1):
        yield f"train/labelTxt/{index:06d}.txt", "".join(template.format(name, *box) for name, box in frame)


def create_datumaro_reader(format_name):
    return lambda path: sum(len(item.annotations) for item in datumaro.Dataset.import_from(str(path), format_name))


def read_kitti_with_labelformat(path):
    reader = KittiObjectDetectionInput(path / "train/label_2", ",".join(CLASSES), "../image_2")
    return sum(len(labels.objects) for labels in reader.get_labels())


@suspend_garbage_collection()
@cache_directory_listings()
def read_labels(path):
    annotations = read_raw_annotations(path, PathPolicy(path), allow_background=False)
    return sum(len(entry.labels) for entry in annotations.iterate_entries())


OUR_READERS = {"labels": read_labels, "validated": lambda path: len(read_dataset(path).splits["train"].xyxy)}
# For each format: the label writer, the image path for a 1-based and a 0-based index, and the peers.
FORMATS = {
    "LabelMe": (
        create_labelme_files,
        "images/{0:06d}.jpg",
        {"globox": lambda path: AnnotationSet.from_labelme(path / "images").nb_boxes()},
    ),
    "CVAT images": (
        create_cvat_image_files,
        "images/{0:06d}.jpg",
        {
            "globox": lambda path: AnnotationSet.from_cvat(path / "annotations.xml").nb_boxes(),
            "datumaro": create_datumaro_reader("cvat"),
        },
    ),
    "CVAT video": (create_cvat_video_files, "images/frame_{1:06d}.jpg", {"datumaro": create_datumaro_reader("cvat")}),
    "MOT": (create_mot_files, "img1/{0:06d}.jpg", {"datumaro": create_datumaro_reader("mot_seq")}),
    "KITTI": (
        create_kitti_files,
        "train/image_2/{0:06d}.jpg",
        {"labelformat": read_kitti_with_labelformat, "datumaro": create_datumaro_reader("kitti_detection")},
    ),
    "DOTA": (create_dota_files, "train/images/{0:06d}.jpg", {"datumaro": create_datumaro_reader("dota")}),
}


def write_dataset(directory, format_name, image_count):
    create_files, image_template, _ = FORMATS[format_name]
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, HEIGHT - 100, (image_count, BOXES_PER_IMAGE, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(5, 100, corners.shape)], 2).round(2).tolist()
    frames = [[(CLASSES[index % len(CLASSES)], box) for index, box in enumerate(frame)] for frame in boxes]
    for name, text in create_files(frames):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    first_image, *other_images = (directory / image_template.format(index + 1, index) for index in range(image_count))
    first_image.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(first_image), np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    for image in other_images:
        os.link(first_image, image)


def compare_readers(format_name, image_count, trial_count):
    """Return a table row with each subject's best time in alternating trials."""
    peers = FORMATS[format_name][2]
    subjects = {**OUR_READERS, **peers}
    best_ms = dict.fromkeys(subjects, np.inf)
    with tempfile.TemporaryDirectory() as directory:
        write_dataset(Path(directory), format_name, image_count)
        for trial in range(trial_count):
            for name, read_boxes in subjects.items():
                if trial and best_ms[name] > MAX_REPEATED_MS:
                    continue
                start = time.perf_counter()
                box_count = read_boxes(Path(directory))
                best_ms[name] = min(best_ms[name], 1000 * (time.perf_counter() - start))
                if box_count != image_count * BOXES_PER_IMAGE:
                    raise RuntimeError(f"{name} read {box_count} boxes of {format_name}.")
    peer = min(peers, key=best_ms.get)
    times = [f"{best_ms[name]:.1f}" for name in (*OUR_READERS, peer)]
    ratios = [f"{best_ms[peer] / best_ms[name]:.2f}" for name in OUR_READERS]
    return [format_name, image_count * BOXES_PER_IMAGE, peer, *times, *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS), help=f"Any of: {', '.join(FORMATS)}")
    logging.disable(logging.WARNING)
    rows = [compare_readers(name, *size) for name in parser.parse_args().formats for size in SIZES]
    header = ["", "Boxes", "Best peer", "labels, ms", "validated, ms", "peer, ms", "peer / labels", "peer / validated"]
    print(format_table([header, *rows]))


if __name__ == "__main__":
    main()
