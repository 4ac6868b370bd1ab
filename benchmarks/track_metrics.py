"""Identity metrics of multi-object tracking. Ground truth and predictions are lists with one {ID: xyxy} per frame."""

from collections import Counter

import networkx
import numpy as np

from edgeyolo_core.structures.boxes import compute_pairwise_iou

MIN_IOU = 0.5


def list_overlaps(objects, tracks):
    """Return the (object ID, track ID) pairs of one frame that reach `MIN_IOU`, in descending order of IoU."""
    iou = compute_pairwise_iou(*(np.reshape(list(boxes.values()), (-1, 4)) for boxes in (objects, tracks)))
    pairs = np.argwhere(iou >= MIN_IOU)
    object_ids, track_ids = list(objects), list(tracks)
    return [(object_ids[row], track_ids[column]) for row, column in pairs[np.argsort(-iou[iou >= MIN_IOU])]]


def match_boxes(objects, tracks):
    """Return {track ID: object ID} for one frame, matched one to one in descending order of IoU."""
    matches = {}
    for object_id, track_id in list_overlaps(objects, tracks):
        if track_id not in matches and object_id not in matches.values():
            matches[track_id] = object_id
    return matches


def remove_distractors(ground_truth, distractors, predictions):
    """Return `predictions` without the boxes that match `distractors`, a list of xyxy for each frame."""
    remaining = []
    for objects, boxes, tracks in zip(ground_truth, distractors, predictions):
        ignored = {("distractor", index): xyxy for index, xyxy in enumerate(boxes)}
        matches = match_boxes({**objects, **ignored}, tracks) if ignored else {}
        remaining.append({key: xyxy for key, xyxy in tracks.items() if matches.get(key) not in ignored})
    return remaining


def remove_boxes_in_region(frames, region_xyxy):
    """Return `frames`, a list of {ID: xyxy}, without the boxes that are entirely inside `region_xyxy`."""
    start, stop = np.reshape(region_xyxy, (2, 2))
    return [
        {key: xyxy for key, xyxy in boxes.items() if (xyxy[:2] < start).any() or (xyxy[2:] > stop).any()}
        for boxes in frames
    ]


def compute_idf1(ground_truth, predictions):
    """Return IDF1 (Ristani et al. 2016) in percent."""
    match_counts = Counter(pair for frame in zip(ground_truth, predictions) for pair in list_overlaps(*frame))
    graph = networkx.Graph()
    for (object_id, track_id), count in match_counts.items():
        graph.add_edge(("object", object_id), ("track", track_id), weight=count)
    true_positive_count = sum(graph.edges[edge]["weight"] for edge in networkx.max_weight_matching(graph))
    return 200 * true_positive_count / (sum(map(len, ground_truth)) + sum(map(len, predictions)))


def compute_id_transfer_rate(ground_truth, predictions):
    """Return the percentage of true-positive boxes whose track ID last belonged to another object."""
    last_object_ids, is_transfer = {}, []
    for objects, tracks in zip(ground_truth, predictions):
        for track_id, object_id in match_boxes(objects, tracks).items():
            is_transfer.append(last_object_ids.get(track_id, object_id) != object_id)
            last_object_ids[track_id] = object_id
    return 100 * sum(is_transfer) / max(len(is_transfer), 1)
